#include "arcweld/dense.h"

#include <bit>
#include <cstdint>
#include <thread>

#include "backends.h"
#include "gemm/dense_tiles.h"

namespace arcweld::testing {
namespace {

using Bits = std::uint16_t;

// Small integers, which bfloat16 and every sum here hold exactly.
struct Integers {
  Integers(Device device, int rows, int cols, int seed) : rows(rows), cols(cols), seed(seed), buffer(device, bits()) {}

  [[nodiscard]] int at(int row, int col) const { return (row * (seed + 3) + col * seed + row * col / 5) % 3 - 1; }
  [[nodiscard]] MutableTensorView view() const { return buffer.view(DType::kBFloat16, {rows, cols}); }
  [[nodiscard]] std::vector<Bits> bits() const {
    return tabulate(rows, cols, [&](int row, int col) { return at(row, col); });
  }

  template <class Value>
  static std::vector<Bits> tabulate(int rows, int cols, const Value& value) {
    std::vector<Bits> bits;
    for (int row = 0; row < rows; ++row) {
      for (int col = 0; col < cols; ++col) {
        bits.push_back(std::bit_cast<std::uint32_t>(static_cast<float>(value(row, col))) >> 16U);
      }
    }
    return bits;
  }

  int rows;
  int cols;
  int seed;
  Buffer<Bits> buffer;
};

constexpr int kRows = 70;
constexpr int kDepth = 72;
constexpr int kFirst = 24;
constexpr int kSecond = 40;

struct TwoLayers {
  explicit TwoLayers(Device device)
      : x(device, kRows, kDepth, 1),
        first(device, kFirst, kDepth, 2),
        second(device, kSecond, kDepth, 4),
        out(device, kRows, kFirst + kSecond, 5) {}

  [[nodiscard]] int weight(int row, int col) const {
    return row < kFirst ? first.at(row, col) : second.at(row - kFirst, col);
  }
  [[nodiscard]] DenseInputs inputs() const { return {x.view(), {{first.view()}, {second.view()}}}; }

  Integers x;
  Integers first;
  Integers second;
  Integers out;
};

class Dense : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, Dense, ::testing::Values(Backend::kHopper), backend_name);

TEST_P(Dense, LayersLieSideBySide) {
  const TwoLayers t(device());
  call(linear_workspace_bytes, linear, t.inputs(), std::optional<TensorView>(), t.out.view());
  EXPECT_EQ(t.out.buffer.read(), Integers::tabulate(kRows, kFirst + kSecond, [&](int row, int col) {
              int sum = 0;
              for (int k = 0; k < kDepth; ++k) sum += t.x.at(row, k) * t.weight(col, k);
              return sum;
            }));
}

TEST_P(Dense, BackwardSumsTheLayersOnAThreadThatHasNoContextYet) {
  const TwoLayers t(device());
  const DenseUpstream upstream{t.out.view(), {t.first.view(), t.second.view()}};
  const Buffer workspace(device(), std::vector<std::byte>(linear_backward_workspace_bytes(upstream, t.x.view(), {})));
  std::thread([&] { EXPECT_NO_THROW(linear_backward(upstream, t.x.view(), {.workspace = workspace.span()})); }).join();
  EXPECT_EQ(t.x.buffer.read(), Integers::tabulate(kRows, kDepth, [&](int row, int col) {
              int sum = 0;
              for (int n = 0; n < kFirst + kSecond; ++n) sum += t.out.at(row, n) * t.weight(n, col);
              return sum;
            }));
}

TEST(DenseArguments, EachKindOfMistakeHasItsException) {
  const TwoLayers t(Device::cpu());
  const auto forward = [&](const DenseInputs& inputs) { linear_workspace_bytes(inputs, {}, t.out.view(), {}); };
  const auto with_first = [&](const TensorView& weight) {
    return DenseInputs{t.x.view(), {{weight}, {t.second.view()}}};
  };
  EXPECT_THROW(forward(t.inputs()), DeviceError);
  EXPECT_THROW(forward({t.x.view(), {}}), ValueError);
  EXPECT_THROW(forward(with_first(t.first.buffer.view(DType::kFloat16, {kFirst, kDepth}))), TypeError);
  EXPECT_THROW(forward(with_first(t.first.buffer.view(DType::kBFloat16, {kFirst, kDepth - 8}))), ValueError);
  EXPECT_THROW(forward(with_first({t.first.view().data(), DType::kBFloat16, {kFirst, kDepth}, {1, kFirst}, {}})),
               ValueError);
}

gemm::TileShape tile_on_an_h100(int rows, int width, size_t tile_count = gemm::kTiles.size()) {
  gemm::Parts parts;
  parts.add(width);
  return gemm::choose_tile(std::span(gemm::kTiles).first(tile_count), rows, parts, 132);
}

TEST(DenseTiles, TheChoiceIsTheFastestThatWasMeasured) {
  EXPECT_EQ(tile_on_an_h100(64, 2048), (gemm::TileShape{64, 32, 1}));
  EXPECT_EQ(tile_on_an_h100(128, 2048), (gemm::TileShape{64, 32, 1}));
  EXPECT_EQ(tile_on_an_h100(256, 2048), (gemm::TileShape{128, 64, 2}));
  EXPECT_EQ(tile_on_an_h100(1024, 2048), (gemm::TileShape{128, 128, 2}));
  EXPECT_EQ(tile_on_an_h100(2048, 2048), gemm::kLargeTile);
  EXPECT_EQ(tile_on_an_h100(64, 12'288), (gemm::TileShape{64, 64, 1}));
  EXPECT_EQ(tile_on_an_h100(256, 12'288), gemm::kLargeTile);
}

// The Python tests count on these.
TEST(DenseTiles, TheTestsShapesReachEveryTile) {
  EXPECT_EQ(tile_on_an_h100(7, 4232), (gemm::TileShape{64, 32, 1}));
  EXPECT_EQ(tile_on_an_h100(129, 2040), (gemm::TileShape{128, 64, 2}));
  EXPECT_EQ(tile_on_an_h100(129, 2 * 4232), (gemm::TileShape{128, 64, 2}));
  for (const size_t count : {gemm::kTiles.size(), gemm::kTilesForAnyMajor}) {
    EXPECT_EQ(tile_on_an_h100(65, 4232, count), (gemm::TileShape{64, 64, 1}));
    EXPECT_EQ(tile_on_an_h100(129, 4232, count), (gemm::TileShape{128, 128, 2}));
    EXPECT_EQ(tile_on_an_h100(760, 4232, count), gemm::kLargeTile);
    EXPECT_EQ(tile_on_an_h100(129, 25'608, count), gemm::kLargeTile);
  }
}

bool fuses_on_an_h100(int rows, int width, int depth) {
  gemm::Parts parts;
  parts.add(width);
  return gemm::fuses_epilogue(gemm::kTiles, rows, parts, depth / 64, 132);
}

TEST(DenseTiles, AnEpilogueIsFusedUnlessASmallerTileSavesMoreThanItsKernel) {
  ASSERT_NE(tile_on_an_h100(1024, 9728), gemm::kLargeTile);
  EXPECT_TRUE(fuses_on_an_h100(1024, 9728, 896));
  EXPECT_FALSE(fuses_on_an_h100(768, 7168, 5120));
  EXPECT_FALSE(fuses_on_an_h100(1024, 1152, 896));
  EXPECT_FALSE(fuses_on_an_h100(16, 9728, 896));
  // The Python tests count on these.
  EXPECT_FALSE(fuses_on_an_h100(129, 2 * 4232, 8));
  EXPECT_TRUE(fuses_on_an_h100(129, 25'608, 8));
}

int rows_before_tail_on_an_h100(int rows, int width, int depth) {
  gemm::Parts parts;
  parts.add(width);
  return gemm::rows_before_tail(gemm::kTiles, rows, parts, depth / 64, 132);
}

TEST(DenseTiles, OnlyANearlyEmptyLastWaveIsATail) {
  EXPECT_EQ(rows_before_tail_on_an_h100(12'000, 1536, 8960), 11'264);
  EXPECT_EQ(rows_before_tail_on_an_h100(12'000, 1536, 256), 12'000);
  EXPECT_EQ(rows_before_tail_on_an_h100(9000, 3072, 3072), 9000);
  EXPECT_EQ(rows_before_tail_on_an_h100(16'384, 2048, 6144), 16'384);
  EXPECT_EQ(rows_before_tail_on_an_h100(512, 2048, 6144), 512);
  // The Python tests count on these.
  EXPECT_EQ(rows_before_tail_on_an_h100(4099, 4232, 4168), 3840);
  EXPECT_EQ(rows_before_tail_on_an_h100(2051, 2048, 1736), 2048);
}

TEST(DenseTiles, EveryColumnIsInOneTile) {
  constexpr int kTile = gemm::kLargeTile.n;
  for (const auto& widths : {std::vector{8}, {256, 264, 8}, {896, 896}, {136, 136}}) {
    gemm::Parts parts;
    for (const int width : widths) parts.add(width);
    parts.is_paired = widths.size() == 2;
    std::vector<int> visits(parts.joined_width());
    for (int col = 0; col < parts.tiles(kTile) * kTile; ++col) {
      const gemm::Column column = parts.locate<kTile>(col / kTile * kTile, col % kTile);
      if (column.is_live) ++visits.at(column.joined);
    }
    EXPECT_EQ(visits, std::vector(visits.size(), 1));
  }
}

}  // namespace
}  // namespace arcweld::testing
