// The losses on logits: argument checks, and the choice of back end.
#include <numbers>

#include "arcweld/loss.h"
#include "loss/passes.h"
#include "softmax/options.h"

namespace arcweld {
namespace {

using loss::Backward;
using loss::DistillObjective;
using loss::Forward;
using loss::Inputs;
using loss::JsdObjective;
using loss::SoftmaxObjective;
using softmax::LiveRows;
using Kind = SoftmaxObjective::Kind;

static_assert(sizeof(loss::SoftmaxGradient) == ForBackward::kSavedFloats * sizeof(float));
static_assert(sizeof(loss::DistillGradient) == ForBackward::kSavedFloats * sizeof(float));

Inputs check_inputs(Checks& check, const TensorView& logits, const std::optional<TensorView>& teacher = {}) {
  // A GPU's grid counts the slices of all the rows in 31 bits.
  constexpr int64_t kMaxSize = int64_t{1} << 30;
  constexpr int64_t kMaxElements = int64_t{1} << 40;
  check.tensor("logits", logits).floating().shape({"...", "V"});
  if (teacher) check.tensor("teacher", *teacher).floating().shape({"...", "V"});
  const Rows rows = Rows::of_vectors(logits);
  check.at_most("the number of rows in logits", rows.count, kMaxSize);
  check.at_most("the vocabulary V", rows.width, kMaxSize);
  check.at_most("the number of logits", rows.count * rows.width, kMaxElements);
  return {logits.device(), rows, teacher ? Rows::of_vectors(*teacher) : Rows{}};
}

softmax::Span check_span(const Checks& check, const Inputs& inputs, const std::optional<VocabShard>& shard) {
  return softmax::check_span(check, shard ? std::optional(shard->range) : std::nullopt, inputs.width());
}

void check_saved(Checks& check, const TensorView& saved) {
  check.tensor("saved", saved)
      .dtype({DType::kFloat32})
      .shape({"...", ForBackward::kSavedFloats})
      .contiguous()
      .aligned(16);
}

void* check_gradient(Checks& check, const MutableTensorView& gradient, const Inputs& inputs) {
  check.tensor("gradient", gradient).dtype({inputs.logits.dtype}).shape({"...", "V"}).contiguous();
  return gradient.mutable_data();
}

template <class T>
T* check_per_token(Checks& check, std::string_view name, const std::optional<MutableTensorView>& tensor) {
  if (!tensor) return nullptr;
  check.tensor(name, *tensor)
      .dtype({std::is_same_v<T, float> ? DType::kFloat32 : DType::kInt64})
      .shape({"..."})
      .contiguous();
  return static_cast<T*>(tensor->mutable_data());
}

template <class Objective>
void run_passes(const Site& site, const Forward<Objective>& pass, Arena& arena) {
  site.run(pass, arena);
}

// A first pass finds the normalizers. Under a shard, the second call ends that pass and starts the other, and leaves
// the normalizers behind its summaries for the third.
void run_passes(const Site& site, Forward<JsdObjective> pass, Arena& arena) {
  using loss::Normalizers;
  constexpr int kStride = Forward<JsdObjective>::kRoom;
  static_assert(kStride == 2 && sizeof(Normalizers) == sizeof(loss::JsdSummary));
  const softmax::Exchange exchange = pass.exchange;
  JsdObjective& objective = pass.objective;
  const auto behind = [&](auto* summaries) { return pass.inputs.rows() == 0 ? summaries : summaries + 1; };
  if (exchange.only_merges() && !exchange.only_summarizes) {
    objective.normalizers = {behind(reinterpret_cast<const Normalizers*>(exchange.gathered)), {kStride}};
    return site.run(pass, arena);
  }

  Forward<DistillObjective> first{.inputs = pass.inputs,
                                  .objective = {objective.span, objective.mask, {objective.sides}, 0},
                                  .exchange = exchange,
                                  .reducer = {Reduction::kNone, objective.mask}};
  if (exchange.only_summarizes && !exchange.only_merges()) return site.run(first, arena);

  Strided<Normalizers>& found = first.objective.normalizers;
  if (exchange.only_summarizes) {
    found = {behind(reinterpret_cast<Normalizers*>(exchange.own)), {kStride}};
    first.exchange = {.gathered = exchange.gathered, .ranks = exchange.ranks};
    pass.exchange = {.only_summarizes = true, .own = exchange.own};
  } else {
    found = {arena.take<Normalizers>(pass.inputs.rows()), {1}};
  }
  objective.normalizers = {found.data, found.strides};
  site.run(first, arena);
  site.run(pass, arena);
}

// Checks a forward pass a part at a time, and then measures or runs it.
template <class Objective>
class CheckedForward {
 public:
  // For a loss with targets.
  CheckedForward(std::string_view op, Kind kind, const TargetedLogits& inputs, const LogitOptions& options)
      : CheckedForward(op, inputs.logits, std::nullopt, inputs.shard) {
    objective().kind = kind;
    objective().tokens = softmax::check_tokens(check, inputs.target, options, objective().span.vocab);
    live_ = LiveRows::of_targets(objective().tokens.target, options.ignore_index);
  }

  // For one with a mask.
  CheckedForward(std::string_view op, const MaskedLogits& inputs, const std::optional<TensorView>& teacher)
      : CheckedForward(op, inputs.logits, teacher, inputs.shard) {
    objective().mask = live_ = softmax::check_mask(check, inputs.mask, pass.inputs.rows());
  }

  Objective& objective() { return pass.objective; }

  void reduce(const ReductionOptions& options) { pass.reducer = softmax::check_reduction(check, options, live_); }

  void output(const std::optional<ForBackward>& for_backward) {
    if (!for_backward) return;
    check_saved(check, for_backward->saved);
    void* const gradient =
        for_backward->gradient ? check_gradient(check, *for_backward->gradient, pass.inputs) : nullptr;
    if (pass.exchange.only_summarizes) return;
    pass.saved = static_cast<Objective::Gradient*>(for_backward->saved.mutable_data());
    pass.gradient = gradient;
  }

  void output(const LossOutputs& outputs) {
    softmax::check_loss(check, "loss", outputs.loss, pass.reducer).contiguous();
    pass.results.loss = static_cast<float*>(outputs.loss.mutable_data());
    output(outputs.for_backward);
  }

  [[nodiscard]] size_t workspace_bytes(const Context& context) const {
    return Arena::measure(on_best_backend(context));
  }

  void run(const Context& context) const {
    if constexpr (std::is_same_v<Objective, SoftmaxObjective>) {
      if (!pass.inputs.device.is_cuda()) pass.objective.tokens.check_values(op_);
    }
    Arena::run(op_, context.workspace, on_best_backend(context));
  }

  Checks check;
  Forward<Objective> pass{};

 private:
  CheckedForward(std::string_view op, const TensorView& logits, const std::optional<TensorView>& teacher,
                 const std::optional<VocabShard>& shard)
      : check(op), op_(op) {
    pass.inputs = check_inputs(check, logits, teacher);
    pass.exchange = softmax::check_exchange(check, shard, pass.inputs.rows(), std::is_same_v<Objective, JsdObjective>);
    objective().span = check_span(check, pass.inputs, shard);
  }

  [[nodiscard]] auto on_best_backend(const Context& context) const {
    return [this, site = Site::of(pass.inputs.device, context)](Arena& arena) { run_passes(site, pass, arena); };
  }

  std::string_view op_;
  LiveRows live_{};
};

auto check_token_stats(const TargetedLogits& inputs, const LogitOptions& options, const TokenStatsOutputs& outputs) {
  CheckedForward<SoftmaxObjective> call("token_stats", Kind::kTokenStats, inputs, options);
  const TokenStats& stats = outputs.stats;
  SoftmaxObjective& objective = call.objective();
  objective.extras = {.entropy = stats.entropy.has_value(), .argmax = stats.argmax.has_value()};
  objective.logp = check_per_token<float>(call.check, "logp", stats.logp);
  objective.lse = check_per_token<float>(call.check, "lse", stats.lse);
  objective.entropy = check_per_token<float>(call.check, "entropy", stats.entropy);
  objective.argmax = check_per_token<int64_t>(call.check, "argmax", stats.argmax);
  if (outputs.for_backward && outputs.for_backward->gradient) {
    call.check.fail("gradient must be left out, since token statistics aren't a loss, but was given");
  }
  call.reduce({.kind = Reduction::kNone});
  call.output(outputs.for_backward);
  return call;
}

auto check_cross_entropy(const TargetedLogits& inputs, const LogitOptions& options, const CrossEntropyOptions& terms,
                         const ReductionOptions& reduction, const LossOutputs& outputs) {
  CheckedForward<SoftmaxObjective> call("cross_entropy", Kind::kCrossEntropy, inputs, options);
  SoftmaxObjective& objective = call.objective();
  objective.cross_entropy = softmax::check_cross_entropy_options(call.check, terms);
  objective.extras.mean = terms.label_smoothing > 0;
  objective.class_weights = softmax::check_class_weight(call.check, terms.class_weight, objective.span.vocab);
  call.pass.inputs.column_weights = objective.class_weights.from(objective.span.first);
  call.reduce(reduction);
  call.pass.reducer.class_weights = objective.class_weights;
  call.output(outputs);
  return call;
}

auto check_z_loss(const MaskedLogits& inputs, double logit_scale, const ReductionOptions& reduction,
                  const LossOutputs& outputs) {
  CheckedForward<SoftmaxObjective> call("z_loss", inputs, std::nullopt);
  call.objective().kind = Kind::kZLoss;
  call.objective().tokens.map = softmax::check_logit_options(call.check, {.logit_scale = logit_scale});
  call.reduce(reduction);
  call.output(outputs);
  return call;
}

auto check_grpo(const TargetedLogits& inputs, const LogitOptions& options, const PolicyInputs& samples,
                const PolicyOptions& objective, const ReductionOptions& reduction, const GrpoOutputs& outputs) {
  CheckedForward<SoftmaxObjective> call("grpo_loss", Kind::kPolicy, inputs, options);
  call.objective().policy = policy::check_policy(call.check, samples, objective);
  call.objective().logp = check_per_token<float>(call.check, "logp", outputs.logp);
  call.reduce(reduction);
  call.pass.results = policy::check_results(call.check, outputs.policy, call.objective().policy, call.pass.reducer);
  call.output(outputs.for_backward);
  return call;
}

template <class Objective>
auto check_distill(const MaskedLogits& inputs, const TensorView& teacher, const DistillOptions& options,
                   const ReductionOptions& reduction, const LossOutputs& outputs) {
  CheckedForward<Objective> call("distill_loss", inputs, teacher);
  const softmax::ScoreMap map = softmax::check_logit_options(call.check, {options.temperature, options.logit_scale});
  const bool has_probabilities = options.teacher_format == DistillOptions::Format::kProbabilities;
  const double teacher_temperature = softmax::check_teacher_temperature(call.check, options.teacher_temperature,
                                                                        has_probabilities ? 1 : options.temperature);
  const float teacher_factor =
      call.check.factor("logit_scale / teacher_temperature", options.logit_scale / teacher_temperature);
  const loss::Distillation sides{
      .student_factor = map.log2_factor,
      .teacher_factor = has_probabilities ? 1 : static_cast<float>(teacher_factor * std::numbers::log2e),
      .is_reverse = options.kind == DistillOptions::Kind::kReverseKl,
      .has_probabilities = has_probabilities};
  if constexpr (std::is_same_v<Objective, JsdObjective>) {
    call.objective().sides = sides;
    call.objective().mixture = softmax::check_beta(call.check, options.beta);
  } else {
    call.objective().fold = {sides, options.kind == DistillOptions::Kind::kCrossEntropy ? 0.0F : 1.0F};
  }
  call.objective().gradient_factor = map.gradient_factor;
  call.reduce(reduction);
  call.output(outputs);
  return call;
}

template <class Gradient>
void run_backward(Checks& check, const Inputs& inputs, const TensorView& saved, const loss::Upstream& upstream,
                  const LogitGradient& gradient, const Context& context) {
  check_saved(check, saved);
  const Backward<Gradient> pass{inputs, static_cast<const Gradient*>(saved.data()), upstream,
                                check_gradient(check, gradient.logits, inputs), gradient.is_from_forward};
  Site::of(inputs.device, context).run(pass);
}

}  // namespace

void token_stats(const TargetedLogits& inputs, const LogitOptions& options, const TokenStatsOutputs& outputs,
                 const Context& context) {
  check_token_stats(inputs, options, outputs).run(context);
}

size_t token_stats_workspace_bytes(const TargetedLogits& inputs, const LogitOptions& options,
                                   const TokenStatsOutputs& outputs, const Context& context) {
  return check_token_stats(inputs, options, outputs).workspace_bytes(context);
}

void cross_entropy(const TargetedLogits& inputs, const LogitOptions& options, const CrossEntropyOptions& terms,
                   const ReductionOptions& reduction, const LossOutputs& outputs, const Context& context) {
  check_cross_entropy(inputs, options, terms, reduction, outputs).run(context);
}

size_t cross_entropy_workspace_bytes(const TargetedLogits& inputs, const LogitOptions& options,
                                     const CrossEntropyOptions& terms, const ReductionOptions& reduction,
                                     const LossOutputs& outputs, const Context& context) {
  return check_cross_entropy(inputs, options, terms, reduction, outputs).workspace_bytes(context);
}

void z_loss(const MaskedLogits& inputs, double logit_scale, const ReductionOptions& reduction,
            const LossOutputs& outputs, const Context& context) {
  check_z_loss(inputs, logit_scale, reduction, outputs).run(context);
}

size_t z_loss_workspace_bytes(const MaskedLogits& inputs, double logit_scale, const ReductionOptions& reduction,
                              const LossOutputs& outputs, const Context& context) {
  return check_z_loss(inputs, logit_scale, reduction, outputs).workspace_bytes(context);
}

void grpo_loss(const TargetedLogits& inputs, const LogitOptions& options, const PolicyInputs& samples,
               const PolicyOptions& objective, const ReductionOptions& reduction, const GrpoOutputs& outputs,
               const Context& context) {
  check_grpo(inputs, options, samples, objective, reduction, outputs).run(context);
}

size_t grpo_loss_workspace_bytes(const TargetedLogits& inputs, const LogitOptions& options, const PolicyInputs& samples,
                                 const PolicyOptions& objective, const ReductionOptions& reduction,
                                 const GrpoOutputs& outputs, const Context& context) {
  return check_grpo(inputs, options, samples, objective, reduction, outputs).workspace_bytes(context);
}

void distill_loss(const MaskedLogits& inputs, const TensorView& teacher, const DistillOptions& options,
                  const ReductionOptions& reduction, const LossOutputs& outputs, const Context& context) {
  if (options.kind == DistillOptions::Kind::kJsd) {
    check_distill<JsdObjective>(inputs, teacher, options, reduction, outputs).run(context);
  } else {
    check_distill<DistillObjective>(inputs, teacher, options, reduction, outputs).run(context);
  }
}

size_t distill_loss_workspace_bytes(const MaskedLogits& inputs, const TensorView& teacher,
                                    const DistillOptions& options, const ReductionOptions& reduction,
                                    const LossOutputs& outputs, const Context& context) {
  if (options.kind == DistillOptions::Kind::kJsd) {
    return check_distill<JsdObjective>(inputs, teacher, options, reduction, outputs).workspace_bytes(context);
  }
  return check_distill<DistillObjective>(inputs, teacher, options, reduction, outputs).workspace_bytes(context);
}

void loss_backward(const SavedLoss& forward, const TensorView& grad_loss, const LogitGradient& gradient,
                   const Context& context) {
  Checks check("loss_backward");
  Inputs inputs = check_inputs(check, forward.logits, forward.teacher);
  const softmax::Span span = softmax::check_span(check, forward.shard, inputs.width());
  inputs.column_weights = softmax::check_class_weight(check, forward.class_weight, span.vocab).from(span.first);
  const bool is_reduced = grad_loss.rank() == 0;
  softmax::check_loss(check, "grad_loss", grad_loss, {is_reduced ? Reduction::kSum : Reduction::kNone, {}});
  const auto run = forward.teacher ? run_backward<loss::DistillGradient> : run_backward<loss::SoftmaxGradient>;
  run(check, inputs, forward.saved, {.loss = Rows::of_scalars(grad_loss)},
      {gradient.logits, gradient.is_from_forward && is_reduced}, context);
}

void token_stats_backward(const TensorView& logits, const TensorView& saved, const TokenStatsGradients& upstream,
                          const MutableTensorView& gradient, const Context& context) {
  Checks check("token_stats_backward");
  const Inputs inputs = check_inputs(check, logits);
  const auto per_token = [&](std::string_view name, const std::optional<TensorView>& tensor) {
    if (!tensor) return Rows{};
    check.tensor(name, *tensor).dtype({DType::kFloat32}).shape({"..."});
    return Rows::of_scalars(*tensor);
  };
  run_backward<loss::SoftmaxGradient>(check, inputs, saved,
                                      {.is_for_stats = true,
                                       .logp = per_token("upstream.logp", upstream.logp),
                                       .lse = per_token("upstream.lse", upstream.lse),
                                       .entropy = per_token("upstream.entropy", upstream.entropy)},
                                      {gradient}, context);
}

}  // namespace arcweld
