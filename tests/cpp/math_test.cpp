// The arithmetic that the CPU and the GPU share.
#include "softmax/math.h"

#include <cmath>
#include <vector>

#include <gtest/gtest.h>

#include "core/half.h"
#include "loss/policy_math.h"
#include "loss/softmax_math.h"

namespace arcweld::softmax {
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
  EXPECT_EQ(fast_exp2(-126), std::numeric_limits<float>::min());
  EXPECT_EQ(fast_exp2(-126.01F), 0);
  EXPECT_LT(fast_exp2(std::nextafter(128.0F, 0.0F)), kInfinity);
  for (const uint32_t nan : {0x7FC00000U, 0x7FFFFFFFU, 0xFFC00101U}) {
    EXPECT_TRUE(std::isnan(fast_exp2(std::bit_cast<float>(nan)))) << nan;
  }
}

TEST(FastMath, ThePolicysExponentialsAreWithinTwoUnitsInTheLastPlace) {
  for (int step = -20'000; step < 3'200; ++step) {
    const float size = std::exp2(static_cast<float>(step) / 500);
    for (const float x : {size, -size}) {
      ASSERT_NEAR(policy::exponential(x) / std::exp(double{x}), 1, 2.4e-7) << x;
      ASSERT_NEAR(policy::exponential_less_one(x) / std::expm1(double{x}), 1, 2.4e-7) << x;
    }
  }
  EXPECT_EQ(policy::exponential(-kInfinity), 0);
  EXPECT_EQ(policy::exponential_less_one(kInfinity), kInfinity);
  EXPECT_TRUE(std::isnan(policy::exponential_less_one(kNaN)));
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

TEST(FastMath, TanhKeepsItsLastBitInBothTails) {
  for (int step = 3'000; step < 10'000; ++step) {
    const float x = static_cast<float>(step) / 1000;
    ASSERT_NEAR(fast_tanh(x), std::tanh(double{x}), 0x1p-24) << x;
    ASSERT_EQ(fast_tanh(-x), -fast_tanh(x)) << x;
  }
}

// Merges the tokens one by one.
WholeRow conclude(std::initializer_list<float> scores, int target) {
  Summary others;
  for (int token = 0; const float score : scores) {
    if (token == target) {
      others.target_score = score;
    } else if (score != -kInfinity) {
      others.merge({.max = score, .sum = 1, .argmax = token, .total = score, .allowed = 1}, kPlain);
    }
    ++token;
  }
  return WholeRow::of(others, target, kPlain);
}

TEST(Summaries, MergeToTheLogOfTheSum) {
  const WholeRow row = conclude({1.0F, -kInfinity, 3.0F, 2.0F}, 3);
  EXPECT_NEAR(row.stats.logp, -std::log(std::exp(-1) + 1 + std::exp(1)), 1e-6);
}

TEST(Summaries, MergeToTheEntropyTheMeanAndTheFirstMaximumWhateverTheTarget) {
  for (int target = 0; target < 5; ++target) {
    const WholeRow row = conclude({-kInfinity, 0.0F, std::log(3.0F), 0.0F, std::log(3.0F)}, target);
    EXPECT_NEAR(row.stats.entropy, 0.25 * std::log(8) + 0.75 * std::log(8.0 / 3), 1e-6);
    EXPECT_NEAR(row.stats.mean_logp, (std::log(1.0 / 8) + std::log(3.0 / 8)) / 2, 1e-6);
    EXPECT_EQ(row.argmax, 2);
  }
}

TEST(Summaries, ARowOfBannedTokensHasNoNaN) {
  const WholeRow row = conclude({-kInfinity, -kInfinity}, 1);
  const Normalizer& normalizer = row.distribution.normalizer;
  const Slopes slopes = Slopes::of({.logp = 1, .lse = 1, .entropy = 1, .mean_logp = 1}, row.distribution);
  EXPECT_TRUE(row.is_banned);
  EXPECT_EQ(row.stats.logp, -kInfinity);
  EXPECT_EQ(slopes.at(-kInfinity, normalizer, kPlain), 0);
  EXPECT_EQ(slopes.at_target(-kInfinity, normalizer, {.cap_slope = 1, .log2_factor = 1}), 0);
}

TEST(Summaries, KeepWhatALikelyTargetLacksOfCertainty) {
  for (int lead = 1; lead < 80; ++lead) {
    const auto score = static_cast<float>(lead);
    const double odds = 2 * std::exp(-lead);
    const WholeRow row = conclude({0.0F, score, 0.0F}, 1);
    const Slopes slopes = Slopes::of({.logp = 1}, row.distribution);
    EXPECT_NEAR(row.stats.logp / -std::log1p(odds), 1, 1e-5) << lead;
    EXPECT_NEAR(slopes.at_target(score, row.distribution.normalizer, kPlain) * (1 + odds) / odds, 1, 1e-5) << lead;
  }
}

TEST(Slopes, ALikelyTargetsScoreMayBeOffInItsLastBit) {
  const Distribution row = conclude({0.0F, 20.0F}, 1).distribution;
  const Slopes slopes = Slopes::of({.logp = 1}, row);
  EXPECT_EQ(slopes.at_target(std::nextafter(20.0F, 21.0F), row.normalizer, kPlain),
            slopes.at_target(20, row.normalizer, kPlain));
}

std::vector<float> finite_16_bit_values() {
  std::vector<float> values;
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    values.push_back(std::bit_cast<float>(bits << 16U));
    values.push_back(static_cast<float>(std::bit_cast<cpu::Half>(static_cast<std::uint16_t>(bits))));
  }
  std::erase_if(values, [](float value) { return !std::isfinite(value); });
  return values;
}

// Of a row whose largest score is 1.
loss::SoftmaxGradient capped_gradient(float cap) {
  return {.slopes = {.on_target = -1},
          .normalizer = {.max = 1, .log2_sum = 3},
          .map = {.cap_slope = 1 / cap, .log2_factor = cap * kLog2E}};
}

TEST(CoarseCap, HoldsForEvery16BitLogit) {
  for (const float cap : {0.5F, 5.0F, 15.0F, 30.0F, 55.0F}) {
    const auto gradient = capped_gradient(cap);
    const ScoreMap& map = gradient.map;
    for (const float raw : finite_16_bit_values()) {
      const double score = std::tanh(double{raw} * map.cap_slope);
      ASSERT_NEAR(loss::coarse_cap(raw, map), score, 2e-7) << raw << " under " << cap;
      ASSERT_NEAR(loss::polynomial_cap(raw, map), score, 2e-7) << raw << " under " << cap;

      const double probability = std::exp2((score - 1) * map.log2_factor - 3);
      const double dz = probability * (1 - score * score);
      ASSERT_NEAR(gradient.coarse_dz(raw), dz, 2e-5 * dz + 2e-7 * probability + 2e-38) << raw << " under " << cap;
    }
  }
}

TEST(CoarseCap, GivesAnInfiniteLogitNoGradient) {
  const auto gradient = capped_gradient(5);
  EXPECT_EQ(gradient.coarse_dz(-kInfinity), 0);
  EXPECT_EQ(gradient.coarse_dz(kInfinity), 0);
  EXPECT_TRUE(std::isnan(gradient.coarse_dz(kNaN)));
}

}  // namespace
}  // namespace arcweld::softmax
