#include "arcweld/head.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <functional>
#include <random>

#include "backends.h"

namespace arcweld::testing {
namespace {

using Bits = std::uint16_t;

constexpr int kTokens = 150;
constexpr int kWidth = 40;
constexpr int kVocab = 333;
constexpr int kIgnoredToken = 4;
constexpr double kRoundingOfBFloat16 = 1.0 / 256;

double widen(Bits bfloat16) { return std::bit_cast<float>(std::uint32_t{bfloat16} << 16U); }

std::vector<Bits> random_bfloat16(int count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal(0, 0.7F);
  std::vector<Bits> values(count);
  for (Bits& value : values) value = std::bit_cast<std::uint32_t>(normal(generator)) >> 16U;
  return values;
}

double relative_error(const std::vector<Bits>& values, const std::vector<double>& truth) {
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < truth.size(); ++i) {
    error += std::pow(widen(values[i]) - truth[i], 2);
    norm += std::pow(truth[i], 2);
  }
  return std::sqrt(error / norm);
}

// A small head, and its results worked out from the formula in double.
struct Example {
  std::vector<Bits> hidden = random_bfloat16(kTokens * kWidth, 1);
  std::vector<Bits> weight = random_bfloat16(kVocab * kWidth, 2);
  std::vector<std::int32_t> target = std::vector<std::int32_t>(kTokens);
  std::vector<float> upstream = std::vector<float>(kTokens);
  LogitOptions options{.temperature = 0.8};

  std::vector<double> logp = std::vector<double>(kTokens);
  std::vector<double> entropy = std::vector<double>(kTokens);
  std::vector<std::int64_t> argmax = std::vector<std::int64_t>(kTokens, -1);
  std::vector<double> grad_hidden = std::vector<double>(hidden.size());
  std::vector<double> grad_weight = std::vector<double>(weight.size());

  Example() {
    for (int token = 0; token < kTokens; ++token) {
      target[token] = token == kIgnoredToken ? -100 : token * 37 % kVocab;
      upstream[token] = static_cast<float>(token % 5 - 1);
      if (token != kIgnoredToken) work_out(token);
    }
  }

  void work_out(int token) {
    std::vector<double> z(kVocab);
    double sum = 0;
    for (int v = 0; v < kVocab; ++v) {
      for (int h = 0; h < kWidth; ++h) z[v] += widen(hidden[token * kWidth + h]) * widen(weight[v * kWidth + h]);
      z[v] /= options.temperature;
      sum += std::exp(z[v]);
    }
    logp[token] = z[target[token]] - std::log(sum);
    argmax[token] = std::ranges::max_element(z) - z.begin();
    for (int v = 0; v < kVocab; ++v) {
      entropy[token] -= std::exp(z[v]) / sum * (z[v] - std::log(sum));
      const double dz = upstream[token] * ((v == target[token] ? 1 : 0) - std::exp(z[v]) / sum) / options.temperature;
      for (int h = 0; h < kWidth; ++h) {
        grad_hidden[token * kWidth + h] += dz * widen(weight[v * kWidth + h]);
        grad_weight[v * kWidth + h] += dz * widen(hidden[token * kWidth + h]);
      }
    }
  }
};

// The example's tensors on a device. The outputs start out wrong.
struct Tensors {
  explicit Tensors(Device device) : device(device) {}

  Device device;
  Example example;
  Buffer<Bits> hidden{device, example.hidden};
  Buffer<Bits> weight{device, example.weight};
  Buffer<std::int32_t> target{device, example.target};
  Buffer<float> upstream{device, example.upstream};
  Buffer<float> logp{device, std::vector(kTokens, 7.0F)};
  Buffer<float> normalizer{device, std::vector(std::size_t{2} * kTokens, 7.0F)};
  Buffer<Bits> grad_hidden{device, example.hidden};
  Buffer<Bits> grad_weight{device, example.weight};

  HeadInputs inputs{.hidden = hidden.view(DType::kBFloat16, {kTokens, kWidth}),
                    .weight = weight.view(DType::kBFloat16, {kVocab, kWidth}),
                    .target = target.view(DType::kInt32, {kTokens})};
  LinearLogpOutputs outputs{.logp = logp.view(DType::kFloat32, {kTokens})};
};

class Head : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, Head, all_backends(), backend_name);

TEST_P(Head, ForwardFollowsTheFormula) {
  const Tensors t(device());
  call(linear_logp_workspace_bytes, linear_logp, t.inputs, t.example.options, t.outputs);
  const std::vector<float> logp = t.logp.read();
  for (int token = 0; token < kTokens; ++token) EXPECT_NEAR(logp[token], t.example.logp[token], 2e-5) << token;
  EXPECT_EQ(logp[kIgnoredToken], 0);
}

TEST_P(Head, BackwardFollowsTheFormula) {
  const Tensors t(device());
  const MutableTensorView normalizer = t.normalizer.view(DType::kFloat32, {kTokens, 2});
  call(linear_logp_workspace_bytes, linear_logp, t.inputs, t.example.options,
       LinearLogpOutputs{.logp = t.outputs.logp, .normalizer = normalizer});
  call(linear_logp_backward_workspace_bytes, linear_logp_backward, t.inputs, t.example.options, normalizer,
       t.upstream.view(DType::kFloat32, {kTokens}),
       HeadGradients{.hidden = t.grad_hidden.view(DType::kBFloat16, {kTokens, kWidth}),
                     .weight = t.grad_weight.view(DType::kBFloat16, {kVocab, kWidth})});
  EXPECT_LT(relative_error(t.grad_hidden.read(), t.example.grad_hidden), kRoundingOfBFloat16);
  EXPECT_LT(relative_error(t.grad_weight.read(), t.example.grad_weight), kRoundingOfBFloat16);
}

TEST_P(Head, TwoShardsGiveTheWholeVocabularysStatistics) {
  constexpr std::int64_t kSplit = 200;
  constexpr std::int64_t kFloats = VocabShard::kSummaryFloats;
  const Tensors t(device());
  const Buffer<float> summaries(device(), std::vector<float>(kFloats * 2 * kTokens));
  const Buffer<float> entropy(device(), std::vector(kTokens, 7.0F));
  const Buffer<std::int64_t> argmax(device(), std::vector<std::int64_t>(kTokens, 7));
  const TokenStats outputs{.logp = t.outputs.logp,
                           .entropy = entropy.view(DType::kFloat32, {kTokens}),
                           .argmax = argmax.view(DType::kInt64, {kTokens})};
  const auto forward = [&](const VocabShard& shard, std::int64_t size) {
    HeadInputs inputs = t.inputs;
    inputs.weight = {t.weight.span().data() + shard.range.start * kWidth, DType::kBFloat16, {size, kWidth}, device()};
    call(linear_token_stats_workspace_bytes, linear_token_stats, inputs, t.example.options, HeadState{.shard = shard},
         outputs);
  };
  const auto own = [&](std::int64_t rank) {
    return MutableTensorView(summaries.span().data() + rank * kTokens * kFloats, DType::kFloat32, {kTokens, kFloats},
                             device());
  };
  forward({.range = {0, kVocab}, .own = own(0)}, kSplit);
  forward({.range = {kSplit, kVocab}, .own = own(1)}, kVocab - kSplit);
  EXPECT_EQ(t.logp.read(), std::vector(kTokens, 7.0F));
  forward({.range = {0, kVocab}, .gathered = summaries.view(DType::kFloat32, {2, kTokens, kFloats})}, kSplit);

  const std::vector<float> logps = t.logp.read();
  const std::vector<float> entropies = entropy.read();
  for (int token = 0; token < kTokens; ++token) {
    EXPECT_NEAR(logps[token], t.example.logp[token], 2e-5) << token;
    EXPECT_NEAR(entropies[token], t.example.entropy[token], 2e-5) << token;
  }
  EXPECT_EQ(argmax.read(), t.example.argmax);
}

TEST_P(Head, CrossEntropyIsMinusTheLogProbAndAGpuMayKeepItsLogits) {
  constexpr std::int64_t kGroups = (kVocab + KeptLogits::kGroup - 1) / KeptLogits::kGroup;
  const Tensors t(device());
  const Buffer<float> saved(device(), std::vector<float>(std::size_t{4} * kTokens));
  const Buffer<Bits> logits(device(), std::vector<Bits>(kTokens * kGroups * KeptLogits::kGroup, 0xFFFF));
  const Buffer<float> notes(device(), std::vector(kTokens * (kGroups + 2), NAN));
  const LinearCrossEntropyOptions options{.logits = t.example.options, .reduction = {.kind = Reduction::kNone}};
  HeadState state{.saved = saved.view(DType::kFloat32, {kTokens, 4}),
                  .kept = KeptLogits{logits.view(DType::kFloat16, {kTokens, kGroups * KeptLogits::kGroup}),
                                     notes.view(DType::kFloat32, {kTokens, kGroups + 2})}};
  if (!device().is_cuda()) {
    EXPECT_THROW(linear_cross_entropy_workspace_bytes(t.inputs, options, state, t.outputs.logp, {}), TypeError);
    state.kept.reset();
  }
  call(linear_cross_entropy_workspace_bytes, linear_cross_entropy, t.inputs, options, state, t.outputs.logp);
  const std::vector<float> loss = t.logp.read();
  for (int token = 0; token < kTokens; ++token) EXPECT_NEAR(-loss[token], t.example.logp[token], 2e-5) << token;

  std::vector<float> negated = t.example.upstream;
  std::ranges::transform(negated, negated.begin(), std::negate{});
  const Buffer<float> upstream(device(), negated);
  call(linear_cross_entropy_backward_workspace_bytes, linear_cross_entropy_backward, t.inputs, options, state,
       upstream.view(DType::kFloat32, {kTokens}),
       HeadGradients{.weight = t.grad_weight.view(DType::kBFloat16, {kVocab, kWidth})});
  EXPECT_LT(relative_error(t.grad_weight.read(), t.example.grad_weight), kRoundingOfBFloat16);
}

TEST_P(Head, GradientsMayBeSummedInFloat32AndScaledAfterwards) {
  const Tensors t(device());
  const Buffer<float> totals(device(), std::vector(std::size_t{kVocab} * kWidth, NAN));
  const Buffer<float> half(device(), {0.5F});
  const MutableTensorView unit = totals.view(DType::kFloat32, {kVocab, kWidth});
  const MutableTensorView normalizer = t.normalizer.view(DType::kFloat32, {kTokens, 2});
  call(linear_logp_workspace_bytes, linear_logp, t.inputs, t.example.options,
       LinearLogpOutputs{.logp = t.outputs.logp, .normalizer = normalizer});
  for (const bool accumulate : {false, true}) {
    call(linear_logp_backward_workspace_bytes, linear_logp_backward, t.inputs, t.example.options, normalizer,
         t.upstream.view(DType::kFloat32, {kTokens}), HeadGradients{.weight = unit, .accumulate = accumulate});
  }
  scale_gradient(unit, TensorView(half.view(DType::kFloat32, {1}).data(), DType::kFloat32, {kVocab}, {0}, device()),
                 t.grad_weight.view(DType::kBFloat16, {kVocab, kWidth}), context());
  EXPECT_LT(relative_error(t.grad_weight.read(), t.example.grad_weight), kRoundingOfBFloat16);
}

TEST_P(Head, AShortWorkspaceIsRefusedBeforeAnyWrite) {
  const Tensors t(device());
  Context short_of_memory = context();
  const Buffer<std::byte> memory(
      device(), std::vector<std::byte>(linear_logp_workspace_bytes(t.inputs, {}, t.outputs, context()) - 1));
  short_of_memory.workspace = memory.span();
  EXPECT_THROW(linear_logp(t.inputs, {}, t.outputs, short_of_memory), ValueError);
  EXPECT_EQ(t.logp.read(), std::vector(kTokens, 7.0F));
}

TEST_P(Head, WorkspaceDoesNotGrowWithTheVocabulary) {
  Tensors t(device());
  const auto bytes_for = [&](std::int64_t vocab) {
    t.inputs.weight = t.weight.view(DType::kBFloat16, {vocab, kWidth});
    return linear_logp_workspace_bytes(t.inputs, {}, t.outputs, context());
  };
  EXPECT_LE(bytes_for(1 << 28), bytes_for(1 << 18) + std::size_t{1024} * kTokens);
}

TEST(HeadArguments, EachKindOfMistakeHasItsException) {
  const Tensors t(Device::cpu());
  const auto forward = [&](const HeadInputs& inputs, const LinearLogpOutputs& outputs) {
    linear_logp_workspace_bytes(inputs, {}, outputs, {});
  };
  const HeadInputs& in = t.inputs;
  EXPECT_THROW(forward({in.hidden, t.weight.view(DType::kFloat16, {kVocab, kWidth}), in.target}, t.outputs), TypeError);
  EXPECT_THROW(forward({in.hidden, {nullptr, DType::kBFloat16, {kVocab, kWidth}}, in.target}, t.outputs), ValueError);
  EXPECT_THROW(forward(in, {{t.logp.span().data(), DType::kFloat32, {kTokens}, Device::cuda()}}), ValueError);
  EXPECT_THROW(forward(in, {{t.logp.span().data(), DType::kFloat32, {kTokens}, {0}, Device::cpu()}}), ValueError);
  EXPECT_THROW(forward(in, {t.logp.view(DType::kFloat32, {kTokens - 1})}), ValueError);
  EXPECT_THROW(linear_logp_backward_workspace_bytes(in, {}, t.normalizer.view(DType::kFloat32, {kTokens, 2}),
                                                    t.outputs.logp, {.bias = t.outputs.logp}, {}),
               ValueError);
}

TEST(HeadArguments, ATargetOutOfRangeThrowsBeforeAnyWrite) {
  const Tensors t(Device::cpu());
  t.target.span().back() = kVocab;
  std::vector<std::byte> workspace(linear_logp_workspace_bytes(t.inputs, {}, t.outputs, {}));
  EXPECT_THROW(linear_logp(t.inputs, {}, t.outputs, {.workspace = workspace}), IndexError);
  EXPECT_EQ(t.logp.read(), std::vector(kTokens, 7.0F));
}

TEST(HeadArguments, AMissingGpuIsAnError) {
  const Device missing = Device::cuda(99);
  const Tensors t(Device::cpu());
  const auto moved = [&](const TensorView& view) {
    return MutableTensorView(t.logp.span().data(), view.dtype(), view.shape(), missing);
  };
  EXPECT_EQ(backend(missing), std::nullopt);
  std::vector<std::byte> workspace(1U << 20U);
  EXPECT_THROW(linear_logp({moved(t.inputs.hidden), moved(t.inputs.weight), moved(t.inputs.target)}, {},
                           {moved(t.outputs.logp)}, {.workspace = workspace}),
               DeviceError);
}

}  // namespace
}  // namespace arcweld::testing
