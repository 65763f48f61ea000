#include <bit>
#include <cmath>
#include <cstdint>

#include "arcweld/dense.h"
#include "backends.h"

namespace arcweld::testing {
namespace {

using Byte = std::uint8_t;
using Bits = std::uint16_t;

// Two tiles each way, of which the second is ragged.
constexpr int kRows = 130;
constexpr int kPadded = 144;
constexpr int kCols = 144;

// The largest magnitude of any 16 adjacent values in a row or a column is 448, and E4M3 holds each exactly.
float code(int row, int col) {
  const int index = (row + 3 * col) % 16;
  return index == 0 ? -448.0F : static_cast<float>(index - 1);
}

float power(int index) { return std::ldexp(1.0F, index % 5 - 2); }

float decode(Byte byte) {
  const int exponent = byte / 8 % 16;
  const auto fraction = static_cast<float>(byte & 7U);
  const float magnitude = exponent == 0 ? std::ldexp(fraction, -9) : std::ldexp(8 + fraction, exponent - 10);
  return (byte & 128U) != 0 ? -magnitude : magnitude;
}

template <class Value>
std::vector<float> table(int rows, int cols, const Value& value) {
  std::vector<float> values;
  for (int line = 0; line < rows; ++line) {
    for (int index = 0; index < cols; ++index) values.push_back(value(line, index));
  }
  return values;
}

std::vector<Bits> to_bits(const std::vector<float>& values) {
  std::vector<Bits> bits;
  bits.reserve(values.size());
  for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value) >> 16U);
  return bits;
}

// Of values that bfloat16 holds exactly.
struct Input {
  template <class Value>
  Input(Device device, int rows, int cols, const Value& value)
      : buffer(device, to_bits(table(rows, cols, value))), view(buffer.view(DType::kBFloat16, {rows, cols})) {}

  Buffer<Bits> buffer;
  MutableTensorView view;
};

struct Scales {
  template <class Value>
  Scales(Device device, int size, const Value& value)
      : buffer(device, table(size, 1, [&](int row, int /*col*/) { return value(row); })),
        view(buffer.view(DType::kFloat32, {size})) {}

  Buffer<float> buffer;
  MutableTensorView view;
};

// It starts as NaN.
struct Output {
  Output(Device device, int rows, int cols)
      : rows(rows),
        cols(cols),
        values(device, std::vector<Byte>(int64_t{rows} * cols, 0xFF)),
        scales(device, rows, [](int /*row*/) { return NAN; }) {}

  [[nodiscard]] Fp8Matrix view() const { return {values.view(DType::kUInt8, {rows, cols}), scales.view}; }

  template <class Value>
  void expect_values(const Value& value) const {
    std::vector<float> decoded;
    for (const Byte byte : values.read()) decoded.push_back(decode(byte));
    EXPECT_EQ(decoded, table(rows, cols, value));
  }

  template <class Scale>
  void expect_scales(const Scale& scale) const {
    const std::vector<float> read = scales.buffer.read();
    for (int row = 0; row < rows; ++row) ASSERT_FLOAT_EQ(read[row], scale(row)) << "in row " << row;
  }

  int rows;
  int cols;
  Buffer<Byte> values;
  Scales scales;
};

float transposed_code(int col, int row) { return row < kRows ? code(row, col) : 0; }
float scaled_code(int row, int col) { return code(row, col) * power(row); }
float inverse_power(int row) { return 1 / power(row); }
float one(int /*row*/) { return 1; }

class Fp8 : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, Fp8, ::testing::Values(Backend::kHopper), backend_name);

TEST_P(Fp8, EachRowHasItsOwnScaleAndTheTransposeHasTheSameValues) {
  const Input x(device(), kRows, kCols, scaled_code);
  const Output out(device(), kRows, kCols);
  fp8_quantize(x.view, out.view(), context());
  out.expect_values(code);
  out.expect_scales(power);
  for (const MutableTensorView& source : {x.view, out.view().values}) {
    const Output transposed(device(), kCols, kPadded);
    fp8_transpose(source, out.scales.view, transposed.view().values, context());
    transposed.expect_values(transposed_code);
  }
}

TEST_P(Fp8, OnlyTheColumnsTakeTheFactors) {
  const Input top(device(), 80, kCols, scaled_code);
  const Input bottom(device(), kRows - 80, kCols, [](int row, int col) { return scaled_code(80 + row, col); });
  const Scales factors(device(), kRows, inverse_power);
  const Output columns(device(), kCols, kPadded);
  const Output upright(device(), kRows, kCols);
  call(fp8_quantize_columns_workspace_bytes, fp8_quantize_columns, std::vector<TensorView>{top.view, bottom.view},
       std::optional<TensorView>(factors.view), Fp8Layouts{columns.view(), upright.view()});
  columns.expect_values(transposed_code);
  columns.expect_scales(one);
  upright.expect_values(code);
  upright.expect_scales(power);
}

TEST_P(Fp8, TheNormOfRowsWithOneMagnitudeIsItsWeight) {
  const auto sign = [](int row, int col) { return (row + col) % 3 == 0 ? -1.0F : 1.0F; };
  const auto expected = [&](int row, int col) { return sign(row, col) * code(0, col); };
  const Input x(device(), kRows, kCols, [&](int row, int col) { return sign(row, col) * power(row); });
  const Scales weight(device(), kCols, [](int col) { return code(0, col) - 1; });
  const Input normed(device(), kRows, kCols, code);
  for (const auto& wanted : {std::optional<MutableTensorView>(), std::optional(normed.view)}) {
    const Output out(device(), kRows, kCols);
    fp8_quantize_normed(x.view, {.weight = weight.view, .eps = 0, .zero_centered = true}, out.view(), wanted,
                        context());
    out.expect_values(expected);
    out.expect_scales(one);
  }
  EXPECT_EQ(normed.buffer.read(), to_bits(table(kRows, kCols, expected)));
}

// Without an activation, the gate's gradient is the up times the upstream, and the up's is the gate times it.
TEST_P(Fp8, AGatesBackwardGivesAllThreeOperands) {
  const Input grad(device(), kRows, kCols, [](int row, int /*col*/) { return power(row); });
  const Input gate_up(device(), kRows, 2 * kCols, [](int row, int col) { return col < kCols ? 448 : code(row, col); });
  const Scales factors(device(), kRows, inverse_power);
  const Scales activated_scales(device(), kRows, [](int /*row*/) { return 448.0F; });
  const Output columns(device(), 2 * kCols, kPadded);
  const Output upright(device(), kRows, 2 * kCols);
  const Output activated(device(), kCols, kPadded);
  call(fp8_gate_backward_workspace_bytes, fp8_gate_backward,
       Fp8GateUpstream{grad.view, gate_up.view, factors.view, activated_scales.view}, GateKind(Activation::kIdentity),
       Fp8GateGradients{{columns.view(), upright.view()}, activated.view().values});
  const auto gradient = [](int row, int col) { return col < kCols ? code(row, col) : 448; };
  upright.expect_values(gradient);
  upright.expect_scales(power);
  columns.expect_values([&](int col, int row) { return row < kRows ? gradient(row, col) : 0; });
  columns.expect_scales(one);
  activated.expect_values(transposed_code);
}

TEST_P(Fp8, AProductTakesTheScalesOfBothOperands) {
  const auto picks = [](int row, int col) { return col == kCols - 1 - row ? 448 * power(row + 1) : 0; };
  const Input x(device(), kRows, kCols, scaled_code);
  const Input weight(device(), kCols, kCols, picks);
  const Input out(device(), kRows, kCols, code);
  const Output x8(device(), kRows, kCols);
  const Output weight8(device(), kCols, kCols);
  fp8_quantize(x.view, x8.view(), context());
  fp8_quantize(weight.view, weight8.view(), context());
  const DenseInputs inputs{.x = x8.view().values,
                           .layers = {{weight8.view().values}},
                           .fp8 = Fp8Scales{x8.scales.view, weight8.scales.view, DType::kBFloat16}};
  call(linear_workspace_bytes, linear, inputs, std::optional<TensorView>(), out.view);
  EXPECT_EQ(out.buffer.read(), to_bits(table(kRows, kCols, [](int row, int col) {
              return scaled_code(row, kCols - 1 - col) * 448 * power(col + 1);
            })));
}

TEST(Fp8Arguments, EachKindOfMistakeHasItsException) {
  const Device cpu = Device::cpu();
  const Input x(cpu, kRows, kCols, code);
  const Input both(cpu, kRows, 2 * kCols, code);
  const Output out(cpu, kRows, kCols);
  const Output transposed(cpu, kCols, kPadded);
  EXPECT_THROW(fp8_quantize(x.view, out.view(), {}), DeviceError);
  EXPECT_THROW(fp8_quantize(out.view().values, out.view(), {}), TypeError);
  EXPECT_THROW(fp8_quantize(both.view, out.view(), {}), ValueError);
  EXPECT_THROW(fp8_transpose(x.view, out.scales.view, Output(cpu, kCols, 128).view().values, {}), ValueError);
  EXPECT_THROW(fp8_quantize_columns({x.view, x.view}, {}, {transposed.view()}, {}), ValueError);
  EXPECT_THROW(fp8_quantize_normed(x.view, {}, out.view(), {}, {}), DeviceError);
  EXPECT_THROW(fp8_quantize_normed(x.view, {.eps = -1}, out.view(), {}, {}), ValueError);
  EXPECT_THROW(fp8_quantize_normed(x.view, {.dtype = DType::kFloat32}, out.view(), {}, {}), TypeError);

  const Output columns(cpu, 2 * kCols, kPadded);
  const auto backward = [&](const TensorView& gate_up, const Output& activated) {
    fp8_gate_backward({x.view, gate_up, out.scales.view, out.scales.view}, Activation::kSilu,
                      {{columns.view()}, activated.view().values}, {});
  };
  EXPECT_THROW(backward(both.view, transposed), DeviceError);
  EXPECT_THROW(backward(x.view, transposed), ValueError);
  EXPECT_THROW(backward(both.view, columns), ValueError);
}

}  // namespace
}  // namespace arcweld::testing
