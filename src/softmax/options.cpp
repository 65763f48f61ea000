#include "softmax/options.h"

#include <algorithm>
#include <numbers>

#include "arcweld/detail/binding.h"

namespace arcweld {
namespace softmax {

ScoreMap check_logit_options(const Checks& check, const LogitOptions& options) {
  check.positive("temperature", options.temperature);
  check.positive("logit_scale", options.logit_scale);
  if (options.softcap) check.positive("softcap", *options.softcap);

  const float linear_factor = check.factor("logit_scale / temperature", options.logit_scale / options.temperature);
  const float factor =
      options.softcap ? check.factor("softcap / temperature", *options.softcap / options.temperature) : linear_factor;
  return {
      .cap_slope = options.softcap ? check.factor("logit_scale / softcap", options.logit_scale / *options.softcap) : 0,
      .log2_factor = static_cast<float>(factor * std::numbers::log2e),
      .gradient_factor = linear_factor};
}

CrossEntropy check_cross_entropy_options(const Checks& check, const CrossEntropyOptions& options) {
  const CrossEntropy loss{static_cast<float>(options.label_smoothing), static_cast<float>(options.z_loss)};
  if (std::isnan(loss.smoothing) || options.label_smoothing < 0 || options.label_smoothing > 1) {
    check.fail("label_smoothing must be in [0, 1], but is ", options.label_smoothing);
  }
  if (!std::isfinite(loss.z_loss) || options.z_loss < 0) {
    check.fail("z_loss must be finite and not negative, but is ", options.z_loss);
  }
  return loss;
}

ClassWeights check_class_weight(Checks& check, const std::optional<TensorView>& class_weight, int vocab) {
  if (!class_weight) return {};
  check.tensor("class_weight", *class_weight).dtype({DType::kFloat32}).shape({vocab});
  return {static_cast<const float*>(class_weight->data()), class_weight->strides()[0], vocab, true};
}

double check_teacher_temperature(const Checks& check, std::optional<double> teacher_temperature, double temperature) {
  // Libraries differ on whether one temperature softens the teacher too, so neither is assumed.
  if (temperature != 1 && !teacher_temperature) {
    check.fail("teacher_temperature must be given when temperature isn't 1: pass ", temperature,
               " to soften the teacher alike, or 1 to leave it");
  }
  check.positive("teacher_temperature", teacher_temperature.value_or(1));
  return teacher_temperature.value_or(1);
}

Mixture check_beta(const Checks& check, double beta) {
  if (std::isnan(beta) || beta <= 0 || beta >= 1) check.fail("beta must be in (0, 1), but is ", beta);
  return Mixture::of(beta);
}

Span check_span(const Checks& check, const std::optional<VocabRange>& shard, int64_t columns) {
  constexpr int64_t kMaxVocab = int64_t{1} << 30;
  const auto [start, vocab] = shard.value_or(VocabRange{0, columns});
  check.at_most("the vocabulary V", std::max(vocab, columns), kMaxVocab);
  if (start < 0 || vocab < 0)
    check.fail("a shard's start and vocab_size can't be negative, but are ", start, " and ", vocab);
  const int64_t first = std::min(start, vocab);
  return {static_cast<int>(first), static_cast<int>(std::min(columns, vocab - first)), static_cast<int>(vocab)};
}

Exchange check_exchange(Checks& check, const std::optional<VocabShard>& shard, int64_t tokens, bool gathers_twice,
                        int floats) {
  static_assert(sizeof(Summary) == VocabShard::kSummaryFloats * sizeof(float));
  if (!shard) return {};
  if (shard->own.has_value() == shard->gathered.has_value() && !(gathers_twice && shard->own)) {
    check.fail("a shard must have one of own and gathered, but has ", shard->own ? "both" : "neither");
  }
  const auto check_summaries = [&](std::string_view name, const TensorView& tensor, std::initializer_list<Dim> shape) {
    check.tensor(name, tensor).dtype({DType::kFloat32}).shape(shape).contiguous().aligned(alignof(Summary));
  };
  const Dim rows(static_cast<int>(tokens));
  Exchange exchange;
  if (shard->own) {
    check_summaries("shard.own", *shard->own, {rows, floats});
    exchange.only_summarizes = true;
    exchange.own = static_cast<Summary*>(shard->own->mutable_data());
  }
  if (shard->gathered) {
    check_summaries("shard.gathered", *shard->gathered, {"ranks", rows, floats});
    exchange.gathered = static_cast<const Summary*>(shard->gathered->data());
    exchange.ranks = static_cast<int>(shard->gathered->shape()[0]);
    if (exchange.ranks == 0) check.fail("shard.gathered must hold at least one rank, but holds none");
  }
  return exchange;
}

Tokens check_tokens(Checks& check, const TensorView& target, const LogitOptions& options, int64_t vocab) {
  check.tensor("target", target).index().shape({"..."});
  const std::optional<TensorView>& temperatures = options.temperatures;
  if (temperatures) check.tensor("temperature", *temperatures).dtype({DType::kFloat32}).shape({"..."});
  return {.target = Rows::of_scalars(target),
          .temperature = temperatures ? Rows::of_scalars(*temperatures) : Rows{},
          .ignore_index = options.ignore_index,
          .vocab = static_cast<int>(vocab),
          .map = check_logit_options(check, options)};
}

void Tokens::check_values(std::string_view op) const {
  const Checks check(op);
  for (int64_t token = 0; token < target.count; ++token) {
    if ((*this)[token].target != Token::kBad) continue;
    if (const int64_t id = target.integer(token); id < 0 || id >= vocab || temperature.data == nullptr) {
      check.fail<IndexError>("target must be in [0, ", vocab, ") or equal ignore_index (", ignore_index, "), but is ",
                             id, " for token ", token);
    }
    check.fail("temperature must be positive and leave the logits' factor in fp32's range, but is ",
               *temperature.row<float>(token), " for token ", token);
  }
}

}  // namespace softmax

void detail::check_tokens(std::string_view op, const TensorView& target, const LogitOptions& options, int64_t vocab) {
  Checks check(op);
  softmax::check_tokens(check, target, options, vocab).check_values(op);
}

}  // namespace arcweld
