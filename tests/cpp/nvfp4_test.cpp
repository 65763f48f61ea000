#include "arcweld/decode/nvfp4.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "backends.h"
#include "core/silu.h"

namespace arcweld::testing {
namespace {

using Bytes = std::vector<std::uint8_t>;

class Nvfp4 : public OnBackend {};

TEST_P(Nvfp4, QuantizesAndDecodesARowOfTies) {
  std::vector<float> row{6, 0.25F, 0.75F, 1.25F, 1.75F, 2.5F, 3.5F, 5, -0.125F, -0.0F};
  row.resize(16);
  const Buffer x(device(), row);
  const Buffer packed(device(), Bytes(8, 0xFF));
  const Buffer scales(device(), Bytes(513, 0xFF));
  const Nvfp4Outputs outputs{packed.view(DType::kUInt8, {1, 8}), scales.view(DType::kUInt8, {513})};
  nvfp4_quantize(x.view(DType::kFloat32, {1, 16}), {}, outputs, context());

  Bytes expected_scales(513);
  expected_scales.front() = 0x38;
  expected_scales.back() = 0xFF;
  EXPECT_EQ(packed.read(), (Bytes{0x07, 0x22, 0x44, 0x66, 0x88, 0, 0, 0}));
  EXPECT_EQ(scales.read(), expected_scales);

  const Buffer global_scale(device(), std::vector{0.5F});
  nvfp4_dequantize(outputs.packed, outputs.scales, global_scale.view(DType::kFloat32, {}),
                   x.view(DType::kFloat32, {1, 16}), context());
  EXPECT_EQ(x.read(), (std::vector<float>{12, 0, 2, 2, 4, 4, 8, 8, 0, 0, 0, 0, 0, 0, 0, 0}));
}

TEST_P(Nvfp4, TakesTheGateFromTheFirstHalf) {
  // SiLU(32) is 32 in fp32, and SiLU(-3/16) is far from -3/16.
  std::vector<float> row(16, 32);
  row.resize(32, -3.0F / 16);
  const Buffer merged(device(), row);
  const Buffer packed(device(), Bytes(8));
  const Buffer scales(device(), Bytes(512));
  silu_mul_nvfp4(merged.view(DType::kFloat32, {32}), std::nullopt, {},
                 {packed.view(DType::kUInt8, {8}), scales.view(DType::kUInt8, {512})}, context());
  EXPECT_EQ(packed.read(), Bytes(8, 0xFF));
  EXPECT_EQ(scales.read().front(), 0x38);
}

INSTANTIATE_TEST_SUITE_P(Backends, Nvfp4, all_backends(), backend_name);

TEST(Nvfp4ScaleBytes, CountsWholeTiles) {
  EXPECT_EQ(nvfp4_scale_bytes(0, 64), 0);
  EXPECT_EQ(nvfp4_scale_bytes(128, 64), 512);
  EXPECT_EQ(nvfp4_scale_bytes(129, 80), 4 * 512);
  EXPECT_THROW(nvfp4_scale_bytes(-1, 64), ValueError);
  EXPECT_THROW(nvfp4_scale_bytes(1, 24), ValueError);
  EXPECT_THROW(nvfp4_scale_bytes(INT64_MAX, 64), ValueError);
}

TEST(Silu, KeepsItsRelativeAccuracyUntilTheExponentialOverflows) {
  for (int step = -88'700; step < 100'000; step += 3) {
    const float x = static_cast<float>(step) / 1000;
    const double truth = x / (1 + std::exp(double{-x}));
    // The exponent's own rounding error grows with it.
    ASSERT_NEAR(silu(x), truth, std::abs(truth) * 1e-7 * (3 + std::max(-x, 0.0F))) << x;
  }
  EXPECT_EQ(silu(-89), 0);
  EXPECT_EQ(silu(kInfinity), kInfinity);
  EXPECT_TRUE(std::isnan(silu(kNaN)));
}

}  // namespace
}  // namespace arcweld::testing
