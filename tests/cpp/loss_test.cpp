#include "arcweld/loss.h"

#include <array>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>

#include "backends.h"
#include "core/fast_math.h"

namespace arcweld::testing {
namespace {

constexpr int kRows = 3;
constexpr int kVocab = 20'011;  // Several slices on a GPU, and misaligned rows.
constexpr int kIgnoredRow = 1;
constexpr auto kFloat = DType::kFloat32;

std::vector<float> random_logits(unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, 3);
  std::vector<float> values(std::size_t{kRows} * kVocab);
  for (float& value : values) value = normal(generator);
  return values;
}

std::vector<double> softmax_of(const std::vector<float>& logits, int row) {
  std::vector<double> p(kVocab);
  for (int v = 0; v < kVocab; ++v) p[v] = std::exp(double{logits[row * kVocab + v]});
  const double sum = std::accumulate(p.begin(), p.end(), 0.0);
  for (double& each : p) each /= sum;
  return p;
}

class Loss : public OnBackend {
 protected:
  static Buffer<float> floats(int count, float value = kNaN) { return {device(), std::vector<float>(count, value)}; }

  [[nodiscard]] TargetedLogits inputs() const { return {logits_view(), target.view(DType::kInt32, {kRows})}; }
  [[nodiscard]] TensorView logits_view() const { return logits.view(kFloat, {kRows, kVocab}); }
  [[nodiscard]] MutableTensorView saved_view() const { return saved.view(kFloat, {kRows, ForBackward::kSavedFloats}); }
  [[nodiscard]] MutableTensorView gradient_view() const { return gradient.view(kFloat, {kRows, kVocab}); }
  [[nodiscard]] LossOutputs outputs() const {
    return {loss.view(kFloat, {}), ForBackward{saved_view(), gradient_view()}};
  }

  void backward(float upstream, bool is_from_forward) const {
    const Buffer<float> grad_loss = floats(1, upstream);
    loss_backward({logits_view(), saved_view()}, grad_loss.view(kFloat, {}), {gradient_view(), is_from_forward},
                  context());
    (void)grad_loss.read();  // Waits for the device.
  }

  // The gradient is `factor * (p - q(row, v))`, and 0 in the ignored row.
  template <class Q>
  void expect_gradient(double factor, const Q& q) const {
    const std::vector<float> found = gradient.read();
    for (int row = 0; row < kRows; ++row) {
      const std::vector<double> p = softmax_of(values, row);
      for (int v = 0; v < kVocab; ++v) {
        const double scale = row == kIgnoredRow ? 0 : factor;
        ASSERT_NEAR(found[row * kVocab + v], scale * (p[v] - q(row, v)), 1e-5 * scale * (p[v] + q(row, v)))
            << row << " " << v;
      }
    }
  }

  [[nodiscard]] auto one_hot() const {
    return [this](int row, int v) { return v == targets[row] ? 1.0 : 0.0; };
  }

  void SetUp() override {
    OnBackend::SetUp();
    if (IsSkipped()) return;
    logits = {device(), values};
    target = {device(), targets};
    loss = floats(1);
    saved = floats(kRows * ForBackward::kSavedFloats);
    gradient = floats(kRows * kVocab);
  }

  std::vector<float> values = random_logits(1);
  std::vector<std::int32_t> targets{kVocab - 1, -100, 0};
  Buffer<float> logits{{}, {}};
  Buffer<std::int32_t> target{{}, {}};
  Buffer<float> loss{{}, {}};
  Buffer<float> saved{{}, {}};
  Buffer<float> gradient{{}, {}};
};

TEST_P(Loss, CrossEntropyWritesItsGradientInForward) {
  call(cross_entropy_workspace_bytes, cross_entropy, inputs(), LogitOptions{}, CrossEntropyOptions{},
       ReductionOptions{}, outputs());
  EXPECT_NEAR(loss.read()[0], -std::log(softmax_of(values, 0)[targets[0]] * softmax_of(values, 2)[targets[2]]) / 2,
              1e-5);
  expect_gradient(0.5, one_hot());
}

TEST_P(Loss, BackwardDoesNothingOnlyIfForwardsGradientIsRight) {
  call(cross_entropy_workspace_bytes, cross_entropy, inputs(), LogitOptions{}, CrossEntropyOptions{},
       ReductionOptions{}, outputs());
  const std::vector<float> from_forward = gradient.read();
  backward(3, true);
  expect_gradient(1.5, one_hot());

  const std::vector<float> tripled = gradient.read();
  backward(1, true);
  EXPECT_EQ(gradient.read(), tripled);
  backward(1, false);
  EXPECT_EQ(gradient.read(), from_forward);
}

TEST_P(Loss, ForwardKlMatchesTheFormula) {
  const std::vector<float> teacher_values = random_logits(2);
  const Buffer<float> teacher(device(), teacher_values);
  const Buffer<std::uint8_t> mask(device(), {1, 0, 1});
  call(distill_loss_workspace_bytes, distill_loss, MaskedLogits{logits_view(), mask.view(DType::kUInt8, {kRows})},
       teacher.view(kFloat, {kRows, kVocab}), DistillOptions{}, ReductionOptions{Reduction::kSum}, outputs());

  const std::vector q{softmax_of(teacher_values, 0), {}, softmax_of(teacher_values, 2)};
  double expected = 0;
  for (const int row : {0, 2}) {
    const std::vector<double> p = softmax_of(values, row);
    for (int v = 0; v < kVocab; ++v) expected += q[row][v] * std::log(q[row][v] / p[v]);
  }
  EXPECT_NEAR(loss.read()[0], expected, 2e-5);
  expect_gradient(1, [&](int row, int v) { return row == kIgnoredRow ? 0 : q[row][v]; });
}

TEST_P(Loss, ClassWeightsAlsoDivideTheMean) {
  std::vector<float> weights(kVocab, 1);
  weights[targets[0]] = weights[targets[2]] = 3;
  const Buffer<float> class_weight(device(), weights);
  call(cross_entropy_workspace_bytes, cross_entropy, inputs(), LogitOptions{},
       CrossEntropyOptions{.class_weight = class_weight.view(kFloat, {kVocab})}, ReductionOptions{}, outputs());
  expect_gradient(0.5, one_hot());
  call(cross_entropy_workspace_bytes, cross_entropy, inputs(), LogitOptions{},
       CrossEntropyOptions{.class_weight = class_weight.view(kFloat, {kVocab})}, ReductionOptions{Reduction::kSum},
       outputs());
  expect_gradient(3, one_hot());
}

TEST_P(Loss, AShardedJsdTakesThreeCalls) {
  constexpr double kBeta = 0.25;
  constexpr int kCut = 7'001;
  constexpr int kOwn = kRows * VocabShard::kSummaryFloats;
  const std::vector<float> teacher_values = random_logits(2);
  const Buffer<float> teacher(device(), teacher_values);
  const std::array summaries{floats(2 * kOwn), floats(2 * kOwn)};
  for (const int step : {0, 1, 2}) {
    for (const int rank : {0, 1}) {
      const int start = rank * kCut;
      const auto part = [&](const Buffer<float>& whole) {
        return TensorView(whole.span().data() + start, kFloat, {kRows, rank == 0 ? kCut : kVocab - kCut}, {kVocab, 1},
                          device());
      };
      VocabShard shard{{start, kVocab}};
      if (step > 0) shard.gathered = summaries.at(step - 1).view(kFloat, {2, kRows, VocabShard::kSummaryFloats});
      if (step < 2) {
        shard.own = MutableTensorView(summaries.at(step).span().data() + std::ptrdiff_t{rank} * kOwn, kFloat,
                                      {kRows, VocabShard::kSummaryFloats}, device());
      }
      call(distill_loss_workspace_bytes, distill_loss, MaskedLogits{.logits = part(logits), .shard = shard},
           part(teacher), DistillOptions{.kind = DistillOptions::Kind::kJsd, .beta = kBeta},
           ReductionOptions{Reduction::kSum}, LossOutputs{loss.view(kFloat, {})});
    }
  }

  double expected = 0;
  for (int row = 0; row < kRows; ++row) {
    const std::vector<double> p = softmax_of(values, row);
    const std::vector<double> q = softmax_of(teacher_values, row);
    for (int v = 0; v < kVocab; ++v) {
      const double m = std::lerp(p[v], q[v], kBeta);
      expected += std::lerp(p[v] * std::log(p[v] / m), q[v] * std::log(q[v] / m), kBeta);
    }
  }
  EXPECT_NEAR(loss.read()[0], expected, 1e-5);
}

TEST_P(Loss, ShardsMergeToTheWholeVocabulary) {
  constexpr int kCut = 7'001;
  constexpr int kOwn = kRows * VocabShard::kSummaryFloats;
  const Buffer<float> summaries = floats(2 * kOwn);
  const Buffer<float> logp = floats(kRows);
  const auto run = [&](int rank, bool merges) {
    const int start = rank * kCut;
    const TensorView part(logits.span().data() + start, kFloat, {kRows, rank == 0 ? kCut : kVocab - kCut}, {kVocab, 1},
                          device());
    VocabShard shard{{start, kVocab}};
    if (merges) {
      shard.gathered = summaries.view(kFloat, {2, kRows, VocabShard::kSummaryFloats});
    } else {
      shard.own = MutableTensorView(summaries.span().data() + std::ptrdiff_t{rank} * kOwn, kFloat,
                                    {kRows, VocabShard::kSummaryFloats}, device());
    }
    call(token_stats_workspace_bytes, token_stats, TargetedLogits{part, inputs().target, shard}, LogitOptions{},
         TokenStatsOutputs{{logp.view(kFloat, {kRows})}});
  };
  run(0, false);
  run(1, false);
  EXPECT_TRUE(std::isnan(logp.read()[0]));
  run(1, true);
  for (const int row : {0, 2}) EXPECT_NEAR(logp.read()[row], std::log(softmax_of(values, row)[targets[row]]), 1e-5);
  EXPECT_EQ(logp.read()[kIgnoredRow], 0);
}

TEST_P(Loss, RefusesBadOutputsBeforeItWrites) {
  LossOutputs narrow = outputs();
  narrow.for_backward = ForBackward{saved_view(), gradient.view(kFloat, {kRows, kVocab - 1})};
  EXPECT_THROW(z_loss({logits_view()}, 1, {}, narrow, context()), ValueError);
  EXPECT_THROW(z_loss({logits_view()}, 1, {}, outputs(), context()), ValueError) << "there is no workspace";
  const Buffer<float> logp = floats(kRows);
  EXPECT_THROW(
      token_stats_workspace_bytes(inputs(), {}, {{logp.view(kFloat, {kRows})}, outputs().for_backward}, context()),
      ValueError);
  EXPECT_TRUE(std::isnan(loss.read()[0]));
}

INSTANTIATE_TEST_SUITE_P(Backends, Loss, all_backends(), backend_name);

TEST(FastMath, Log2IsAccurateDownToSubnormals) {
  for (int step = -148'000; step < 127'000; step += 7) {
    const float x = std::exp2(static_cast<float>(step) / 1000);
    const double truth = std::log2(double{x});
    ASSERT_NEAR(fast_log2(x), truth, 3e-7 * std::abs(truth)) << x;
  }
  EXPECT_EQ(fast_log2(0), -kInfinity);
  EXPECT_EQ(fast_log2(kInfinity), kInfinity);
  EXPECT_TRUE(std::isnan(fast_log2(-1)));
  EXPECT_TRUE(std::isnan(fast_log2(kNaN)));
}

}  // namespace
}  // namespace arcweld::testing
