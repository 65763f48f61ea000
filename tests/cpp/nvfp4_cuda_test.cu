// What needs CUDA's headers: its own conversions as the oracle, which run on the host, and a kernel to launch behind.
#include <algorithm>
#include <cmath>
#include <cstdint>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp4.h>
#include <cuda_fp8.h>

#include "arcweld/decode/nvfp4.h"
#include "backends.h"
#include "slow_producer.cuh"

namespace arcweld::testing {
namespace {

using Bits = std::uint16_t;
using Bytes = std::vector<std::uint8_t>;

constexpr int kPatterns = 1 << 16;
constexpr int kCols = 16;

float widen(Bits bits, DType dtype) {
  return dtype == DType::kFloat16 ? __half2float(__half_raw{bits}) : __bfloat162float(__nv_bfloat16_raw{bits});
}

Bits narrow(float value, DType dtype) {
  return dtype == DType::kFloat16 ? __half_raw(__float2half(value)).x : __nv_bfloat16_raw(__float2bfloat16(value)).x;
}

struct Quantized {
  Bytes packed;
  Bytes scales;
};

// For rows of one block each.
Quantized quantize_with_cuda_headers(const std::vector<Bits>& x, DType dtype, float global_scale) {
  const size_t rows = x.size() / kCols;
  Quantized result{Bytes(x.size() / 2), Bytes((rows + 127) / 128 * 512)};
  for (size_t row = 0; row < rows; ++row) {
    float values[kCols];
    float amax = 0;
    for (int col = 0; col < kCols; ++col) {
      values[col] = widen(x[row * kCols + col], dtype);
      if (std::isnan(values[col]) || std::abs(values[col]) > amax) amax = std::abs(values[col]);
    }
    const __nv_fp8_e4m3 scale(global_scale * (amax / 6));
    result.scales[512 * (row / 128) + 16 * (row % 32) + 4 * (row % 128 / 32)] = scale.__x;
    if (std::isnan(amax)) continue;
    const float multiplier = scale.__x == 0 ? 0 : global_scale / static_cast<float>(scale);
    for (int col = 0; col < kCols; col += 2) {
      const float2 pair{values[col] * multiplier, values[col + 1] * multiplier};
      result.packed[(row * kCols + col) / 2] = __nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest);
    }
  }
  return result;
}

class Nvfp4AgainstCuda : public OnBackend {
 protected:
  static void expect_same_bytes(const std::vector<Bits>& values, DType dtype, float global_scale) {
    const Quantized expected = quantize_with_cuda_headers(values, dtype, global_scale);
    const Buffer x(device(), values);
    const Buffer global(device(), std::vector{global_scale});
    const Buffer packed(device(), Bytes(expected.packed.size(), 0xAA));
    const Buffer scales(device(), Bytes(expected.scales.size(), 0xAA));
    const auto rows = static_cast<std::int64_t>(values.size() / kCols);
    nvfp4_quantize(
        x.view(dtype, {rows, kCols}), {.global_scale = global.view(DType::kFloat32, {})},
        {packed.view(DType::kUInt8, {rows, kCols / 2}), scales.view(DType::kUInt8, {nvfp4_scale_bytes(rows, kCols)})},
        context());
    EXPECT_EQ(scales.read(), expected.scales) << to_string(dtype) << ", G = " << global_scale;
    EXPECT_EQ(packed.read(), expected.packed) << to_string(dtype) << ", G = " << global_scale;
  }
};

TEST_P(Nvfp4AgainstCuda, EveryInputAsTheLargestOfItsBlock) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    std::vector<Bits> values;
    for (int bits = 0; bits < kPatterns; ++bits) {
      for (int col = 0; col < kCols; ++col) {
        const int sixteenths = (bits + col) % kCols + 1;
        values.push_back(narrow(widen(bits, dtype) * (static_cast<float>(sixteenths) / kCols), dtype));
      }
    }
    for (const float global_scale : {1.0F, 0.37F, 2688.0F, 1e-30F, 1e30F})
      expect_same_bytes(values, dtype, global_scale);
  }
}

TEST_P(Nvfp4AgainstCuda, EveryInputUnderEveryScale) {
  for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
    std::vector<Bits> values;
    for (int byte = 0; byte < 0x7F; ++byte) {
      const float amax = 6 * __half2float(__nv_cvt_fp8_to_halfraw(byte, __NV_E4M3));
      for (int bits = 0; bits < kPatterns; ++bits) {
        // A larger value would change the scale, unless that has saturated.
        if (byte < 0x7E && !(std::abs(widen(bits, dtype)) <= amax)) continue;
        if (values.size() % kCols == 0) values.push_back(narrow(amax, dtype));
        values.push_back(bits);
      }
      values.resize((values.size() + kCols - 1) / kCols * kCols);
    }
    expect_same_bytes(values, dtype, 1);
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, Nvfp4AgainstCuda, all_backends(), backend_name);

class Nvfp4BehindSlowProducer : public OnBackend {};

// All arguments share one buffer, which the producer overwrites: an early read sees zeros, and an early write is lost.
TEST_P(Nvfp4BehindSlowProducer, NeitherReadsNorWritesEarly) {
  constexpr int kSlot = 1024;
  constexpr int kBytes = 6 * kSlot;
  const Buffer produced(device(), std::vector<Bits>(kBytes / 2, narrow(1.75F, DType::kBFloat16)));
  const Buffer memory(device(), std::vector<Bits>(kBytes / 2));
  const auto slot = [&](std::ptrdiff_t index, DType dtype, const Dims& shape) {
    return MutableTensorView(memory.span().data() + index * kSlot / 2, dtype, shape, device());
  };
  const TensorView global_scale = slot(0, DType::kFloat32, {});
  const MutableTensorView gate = slot(1, DType::kBFloat16, {3, 48});
  const Nvfp4Outputs outputs{slot(3, DType::kUInt8, {3, 24}), slot(4, DType::kUInt8, {512})};

  const auto expect_it_waits = [&](const auto& op) {
    const auto run = [&](bool overlaps) {
      EXPECT_EQ(cudaMemset(memory.span().data(), 0, kBytes), cudaSuccess);
      copy_late(produced, memory);
      if (!overlaps) EXPECT_EQ(cudaDeviceSynchronize(), cudaSuccess);
      op();
      return memory.read();
    };
    const std::vector<Bits> expected = run(false);
    EXPECT_EQ(run(true), expected);
  };
  expect_it_waits(
      [&] { silu_mul_nvfp4(gate, slot(2, DType::kBFloat16, {3, 48}), {global_scale}, outputs, context()); });
  expect_it_waits([&] { nvfp4_quantize(gate, {.rounding = Nvfp4Rounding::kFlashRt}, outputs, context()); });
  expect_it_waits([&] { nvfp4_dequantize(outputs.packed, outputs.scales, global_scale, gate, context()); });
}

INSTANTIATE_TEST_SUITE_P(Backends, Nvfp4BehindSlowProducer, ::testing::Values(Backend::kPortable, Backend::kHopper),
                         backend_name);

}  // namespace
}  // namespace arcweld::testing
