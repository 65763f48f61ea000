#include "head/arguments.h"

#include <tuple>

#include "head/operand_checks.h"
#include "softmax/options.h"

namespace arcweld::head {
namespace {

Problem check_problem(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state) {
  auto [operands, span] = check_operands(check, inputs.hidden, inputs.weight, inputs.bias, state.shard);
  operands.allows_tf32 = inputs.allow_tf32;
  return {operands, softmax::check_tokens(check, inputs.target, options, span.vocab)};
}

SavedRows check_saved(Checks& check, const HeadState& state, Saved saved) {
  const int floats = static_cast<int>(saved);
  if (state.saved) {
    const std::string_view name = saved == Saved::kNormalizer ? "normalizer" : "state.saved";
    check.tensor(name, *state.saved).dtype({DType::kFloat32}).shape({"...", floats}).contiguous();
  }
  return {data_or_null<float>(state.saved), floats};
}

Kept check_kept(Checks& check, const HeadState& state, const Problem& problem) {
  if (!state.kept) return {};
  if (!state.saved) check.fail("state.kept needs state.saved, which was left out");
  const auto& [logits, notes] = *state.kept;
  const bool is_on_gpu = problem.device.is_cuda();
  const auto groups = static_cast<int>(ceil_div(problem.weight.count, Kept::kGroup));
  Checks::Argument argument = check.tensor("state.kept.logits", logits);
  if (is_on_gpu && problem.hidden.dtype == DType::kBFloat16) {
    argument.dtype({DType::kFloat16, DType::kBFloat16});
  } else {
    argument.dtype({is_on_gpu ? problem.hidden.dtype : DType::kFloat32});
  }
  argument.shape({problem.tokens, groups * Kept::kGroup}).contiguous().aligned(16);
  check.tensor("state.kept.notes", notes)
      .dtype({DType::kFloat32})
      .shape({problem.tokens, groups + KeptLogits::kExtraNotes})
      .contiguous();
  if (problem.tokens == 0 || problem.vocab == 0) return {};

  using enum Kept::Form;
  const Kept::Form gpu_form = logits.dtype() == DType::kBFloat16 ? kExponentials : kLogs;
  auto* planes = static_cast<float*>(notes.mutable_data());
  const int64_t plane = problem.tokens;
  return {.form = is_on_gpu ? gpu_form : kScores,
          .data = logits.mutable_data(),
          .row_of_token = reinterpret_cast<int*>(planes),
          .target_scores = planes + plane,
          .notes = {planes + 2 * plane, problem.tokens, groups, groups}};
}

// Exponentials are dz already, so they can't serve a gradient that forward didn't foresee.
void refuse_beside_exponentials(const Checks& check, const Kept& kept, bool is_asked, std::string_view what) {
  if (kept.form == Kept::Form::kExponentials && is_asked) {
    check.fail("state.kept.logits must be float16 for ", what, ", but is bfloat16");
  }
}

// All but the results and the exchange.
Forward start_forward(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                      Saved saved) {
  const Problem problem = check_problem(check, inputs, options, state);
  return {.problem = problem,
          .results = {.saved = check_saved(check, state, saved)},
          .exchange = {},
          .kept = check_kept(check, state, problem)};
}

// All but the arriving gradients.
Backward start_backward(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                        Saved saved, const HeadGradients& grads) {
  const Problem problem = check_problem(check, inputs, options, state);
  if (!state.saved) check.fail("state.saved must be what forward wrote, but was left out");
  const Backward pass{.problem = problem,
                      .upstream = {.saved = check_saved(check, state, saved)},
                      .kept = check_kept(check, state, problem),
                      .gradients = check_gradients(check, inputs.weight, inputs.bias, grads)};
  refuse_beside_exponentials(check, pass.kept, grads.bias.has_value(), "the bias's gradient");
  return pass;
}

Rows check_upstream(Checks& check, std::string_view name, const std::optional<TensorView>& gradient) {
  if (!gradient) return {};
  check.tensor(name, *gradient).dtype({DType::kFloat32}).shape({"..."});
  return Rows::of_scalars(*gradient);
}

// What both passes of the cross-entropy take.
std::pair<CrossEntropy, softmax::Reducer> check_objective(Checks& check, const LinearCrossEntropyOptions& options,
                                                          const softmax::Tokens& asked, const Kept& kept) {
  const CrossEntropy objective{softmax::check_cross_entropy_options(check, options.loss),
                               softmax::check_class_weight(check, options.loss.class_weight, asked.vocab)};
  refuse_beside_exponentials(check, kept, objective.is_smoothed(), "label smoothing");
  softmax::Reducer reducer = softmax::check_reduction(check, options.reduction,
                                                      softmax::LiveRows::of_targets(asked.target, asked.ignore_index));
  reducer.class_weights = objective.class_weights;
  return {objective, reducer};
}

}  // namespace

Forward check_token_stats(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                          Saved saved, const TokenStats& outputs) {
  Forward pass = start_forward(check, inputs, options, state, saved);
  pass.results.logp = check_result<float>(check, "logp", outputs.logp, DType::kFloat32);
  pass.results.lse = check_result<float>(check, "lse", outputs.lse, DType::kFloat32);
  pass.results.entropy = check_result<float>(check, "entropy", outputs.entropy, DType::kFloat32);
  pass.results.argmax = check_result<int64_t>(check, "argmax", outputs.argmax, DType::kInt64);
  return pass;
}

Backward check_token_stats(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                           Saved saved, const TokenStatsGradients& upstream, const HeadGradients& gradients) {
  Backward pass = start_backward(check, inputs, options, state, saved, gradients);
  pass.upstream.logp = check_upstream(check, "grad_logp", upstream.logp);
  pass.upstream.lse = check_upstream(check, "grad_lse", upstream.lse);
  pass.upstream.entropy = check_upstream(check, "grad_entropy", upstream.entropy);
  refuse_beside_exponentials(check, pass.kept, upstream.lse || upstream.entropy, "any gradient but grad_logp");
  return pass;
}

Forward check_forward(std::string_view op, const HeadInputs& inputs, const LogitOptions& options,
                      const HeadState& state, Saved saved, const TokenStats& outputs) {
  Checks check(op);
  Forward pass = check_token_stats(check, inputs, options, state, saved, outputs);
  pass.exchange = softmax::check_exchange(check, state.shard, pass.problem.tokens);
  return pass;
}

Backward check_backward(std::string_view op, const HeadInputs& inputs, const LogitOptions& options,
                        const HeadState& state, Saved saved, const TokenStatsGradients& upstream,
                        const HeadGradients& gradients) {
  Checks check(op);
  return check_token_stats(check, inputs, options, state, saved, upstream, gradients);
}

Forward check_forward(std::string_view op, const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                      const HeadState& state, const MutableTensorView& loss) {
  Checks check(op);
  Forward pass = start_forward(check, inputs, options.logits, state, Saved::kDistribution);
  pass.exchange = softmax::check_exchange(check, state.shard, pass.problem.tokens);
  std::tie(pass.results.objective, pass.sum.reducer) = check_objective(check, options, pass.problem.asked, pass.kept);
  softmax::check_loss(check, "loss", loss, pass.sum.reducer).contiguous();
  (pass.sum.reducer.reduces() ? pass.sum.result : pass.results.loss) = static_cast<float*>(loss.mutable_data());
  return pass;
}

Backward check_backward(std::string_view op, const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                        const HeadState& state, const TensorView& grad_loss, const HeadGradients& gradients) {
  Checks check(op);
  Backward pass = start_backward(check, inputs, options.logits, state, Saved::kDistribution, gradients);
  std::tie(pass.upstream.objective, pass.sum.reducer) = check_objective(check, options, pass.problem.asked, pass.kept);
  softmax::check_loss(check, "grad_loss", grad_loss, pass.sum.reducer);
  // With no strides, every token reads the one scalar.
  pass.upstream.loss = pass.sum.reducer.reduces() ? Rows{.data = grad_loss.data()} : Rows::of_scalars(grad_loss);
  return pass;
}

}  // namespace arcweld::head
