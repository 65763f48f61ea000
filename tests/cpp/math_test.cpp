// The arithmetic that the CPU and the GPU share.
#include <cmath>

#include <gtest/gtest.h>

#include "head/linear_logp_math.h"

namespace arcweld::head {
namespace {

constexpr ScoreMap kPlain{.log2_factor = kLog2E, .gradient_factor = 1};

TEST(FastMath, Exp2IsWithinTwoUnitsInTheLastPlace) {
  for (int step = -125'000; step < 128'000; step += 7) {
    const float x = static_cast<float>(step) / 1000;
    ASSERT_NEAR(fast_exp2(x) / std::exp2(double{x}), 1, 2.4e-7) << x;
  }
}

TEST(FastMath, Exp2AtTheEnds) {
  EXPECT_EQ(fast_exp2(0), 1);
  EXPECT_EQ(fast_exp2(-127), 0);
  EXPECT_EQ(fast_exp2(-kInfinity), 0);
  EXPECT_EQ(fast_exp2(128), kInfinity);
  EXPECT_EQ(fast_exp2(kInfinity), kInfinity);
  EXPECT_TRUE(std::isnan(fast_exp2(kNaN)));
}

TEST(FastMath, TanhKeepsItsRelativeAccuracyNearZero) {
  for (int step = -20'000; step < 4'000; ++step) {
    const float x = std::exp2(static_cast<float>(step) / 500);
    ASSERT_NEAR(fast_tanh(x) / std::tanh(double{x}), 1, 1e-6) << x;
    ASSERT_NEAR(fast_tanh(-x) / std::tanh(double{-x}), 1, 1e-6) << x;
  }
  EXPECT_EQ(fast_tanh(kInfinity), 1);
  EXPECT_EQ(fast_tanh(-kInfinity), -1);
  EXPECT_TRUE(std::isnan(fast_tanh(kNaN)));
}

TEST(PartialSums, MergeToTheLogOfTheSum) {
  PartialSum total;
  for (const float score : {1.0F, -kInfinity, 3.0F, 2.0F}) {
    const float max = std::fmax(score, kLowest);
    total.merge({max, kPlain.exp_below(score, max)}, kPlain);
  }
  EXPECT_NEAR(Normalizer::of(total).log_probability(2, kPlain), -std::log(std::exp(-1) + 1 + std::exp(1)), 1e-6);
}

TEST(PartialSums, ARowOfBannedTokensHasNoNaN) {
  PartialSum total;
  total.merge({}, kPlain);
  const Normalizer normalizer = Normalizer::of(total);
  EXPECT_EQ(normalizer.log_probability(-kInfinity, kPlain), -kInfinity);
  EXPECT_EQ(logp_slope<false>(-kInfinity, false, normalizer, kPlain), 0);
  EXPECT_EQ(logp_slope<true>(-kInfinity, true, normalizer, kPlain), 0);
}

}  // namespace
}  // namespace arcweld::head
