#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>

#include "arcweld/head/distill.h"
#include "backends.h"

namespace arcweld::testing {
namespace {

using Kind = DistillOptions::Kind;

constexpr int kTokens = 70;
constexpr int kVocab = 333;
constexpr double kBeta = 0.25;

// One side's hidden states and weight, in eighths, which bfloat16 holds exactly.
class Side {
 public:
  Side(Device device, int width)
      : width_(width), hidden_(device, bits(kTokens, 0)), weight_(device, bits(kVocab, kTokens)) {}

  [[nodiscard]] LinearDistillInputs::Side inputs(int first = 0, int count = kVocab) const {
    const MutableTensorView hidden = hidden_.view(DType::kBFloat16, {kTokens, width_});
    return {hidden, TensorView(&weight_.span()[std::int64_t{first} * width_], DType::kBFloat16, {count, width_},
                               hidden.device())};
  }

  [[nodiscard]] std::vector<double> probabilities(int token) const {
    std::vector<double> result(kVocab);
    for (int v = 0; v < kVocab; ++v) {
      for (int h = 0; h < width_; ++h) result[v] += value(token, h) * value(kTokens + v, h);
      result[v] = std::exp(result[v]);
    }
    const double sum = std::reduce(result.begin(), result.end());
    for (double& each : result) each /= sum;
    return result;
  }

 private:
  [[nodiscard]] double value(int row, int col) const { return ((row * row + width_) * (col + 3) % 17 - 8) / 8.0; }

  [[nodiscard]] std::vector<std::uint16_t> bits(int rows, int first_row) const {
    std::vector<std::uint16_t> result(static_cast<std::size_t>(rows) * width_);
    for (int i = 0; i < rows * width_; ++i) {
      result[i] = std::bit_cast<std::uint32_t>(static_cast<float>(value(first_row + i / width_, i % width_))) >> 16U;
    }
    return result;
  }

  int width_;
  Buffer<std::uint16_t> hidden_;
  Buffer<std::uint16_t> weight_;
};

class LinearDistill : public OnBackend {
 protected:
  void SetUp() override {
    OnBackend::SetUp();
    if (IsSkipped()) return;
    student_ = std::make_unique<Side>(device(), 16);
    teacher_ = std::make_unique<Side>(device(), 24);
  }

  static Buffer<float> floats(int count, float value = NAN) { return {device(), std::vector<float>(count, value)}; }

  [[nodiscard]] LinearDistillInputs inputs(int first = 0, int count = kVocab) const {
    return {student_->inputs(first, count), teacher_->inputs(first, count)};
  }
  [[nodiscard]] std::vector<double> p(int token) const { return student_->probabilities(token); }
  [[nodiscard]] std::vector<double> q(int token) const { return teacher_->probabilities(token); }

  static double kl(const std::vector<double>& a, const std::vector<double>& b) {
    return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0, std::plus{},
                                 [](double x, double y) { return x * std::log(x / y); });
  }

 private:
  std::unique_ptr<Side> student_;
  std::unique_ptr<Side> teacher_;
};

TEST_P(LinearDistill, GivesTheMeanKlAndTheGradientOfABias) {
  const auto saved = floats(kTokens * LinearDistillState::kSavedFloats);
  const auto [loss, one, bias, gradient] = std::array{floats(1), floats(1, 1), floats(kVocab, 0), floats(kVocab)};
  LinearDistillInputs biased = inputs();
  biased.student.bias = bias.view(DType::kFloat32, {kVocab});
  const LinearDistillState state{saved.view(DType::kFloat32, {kTokens, LinearDistillState::kSavedFloats})};
  const LinearDistillOptions options{.reduction = {Reduction::kMean}};
  call(linear_distill_loss_workspace_bytes, linear_distill_loss, biased, options, state,
       LinearDistillOutputs{loss.view(DType::kFloat32, {})});
  call(linear_distill_loss_backward_workspace_bytes, linear_distill_loss_backward, biased, options, state,
       LinearDistillUpstream{one.view(DType::kFloat32, {})},
       HeadGradients{.bias = gradient.view(DType::kFloat32, {kVocab})});

  double mean = 0;
  std::vector<float> errors = gradient.read();
  for (int token = 0; token < kTokens; ++token) {
    const auto [student, teacher] = std::array{p(token), q(token)};
    mean += kl(teacher, student) / kTokens;
    for (int v = 0; v < kVocab; ++v) errors[v] -= static_cast<float>((student[v] - teacher[v]) / kTokens);
  }
  EXPECT_NEAR(loss.read()[0], mean, 1e-5);
  for (const float error : errors) EXPECT_NEAR(error, 0, 1e-7);
}

TEST_P(LinearDistill, AShardedJsdIsThreeCalls) {
  constexpr int kRanks = 2;
  constexpr int kEdges[] = {0, 200, kVocab};
  constexpr int kFloats = VocabShard::kSummaryFloats;
  const auto saved = floats(kTokens * LinearDistillState::kSavedFloats);
  const auto loss = floats(kTokens);
  const std::array exchanged{floats(kRanks * kTokens * kFloats), floats(kRanks * kTokens * kFloats)};
  const LinearDistillOptions options{.kind = Kind::kJsd, .beta = kBeta, .reduction = {Reduction::kNone}};
  for (int stage = 0; stage < 3; ++stage) {
    for (int rank = 0; rank < kRanks; ++rank) {
      VocabShard shard{{kEdges[rank], kVocab}};
      if (stage > 0) shard.gathered = exchanged[stage - 1].view(DType::kFloat32, {kRanks, kTokens, kFloats});
      if (stage < 2) {
        float* own = &exchanged[stage].span()[std::int64_t{rank} * kTokens * kFloats];
        shard.own = MutableTensorView(own, DType::kFloat32, {kTokens, kFloats}, device());
      }
      const LinearDistillState state{.saved = saved.view(DType::kFloat32, {kTokens, LinearDistillState::kSavedFloats}),
                                     .shard = shard};
      call(linear_distill_loss_workspace_bytes, linear_distill_loss,
           inputs(kEdges[rank], kEdges[rank + 1] - kEdges[rank]), options, state,
           LinearDistillOutputs{loss.view(DType::kFloat32, {kTokens})});
    }
  }

  const std::vector<float> losses = loss.read();
  for (int token = 0; token < kTokens; ++token) {
    const auto [student, teacher] = std::array{p(token), q(token)};
    std::vector<double> mixture(kVocab);
    for (int v = 0; v < kVocab; ++v) mixture[v] = std::lerp(student[v], teacher[v], kBeta);
    EXPECT_NEAR(losses[token], std::lerp(kl(student, mixture), kl(teacher, mixture), kBeta), 2e-4);
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, LinearDistill, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
