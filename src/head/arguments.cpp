#include "head/arguments.h"

#include "core/checks.h"
#include "softmax/options.h"

namespace arcweld::head {
namespace {

// Tile coordinates are 32-bit, as TMA's are. Offsets are 64-bit.
constexpr int64_t kMaxSize = int64_t{1} << 30;

Problem check_problem(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state) {
  check.tensor("hidden", inputs.hidden).floating().shape({"...", "H"});
  check.tensor("weight", inputs.weight).dtype_of("hidden", inputs.hidden).shape({"V", "H"});
  if (inputs.bias) check.tensor("bias", *inputs.bias).floating().shape({"V"});

  const Rows hidden = Rows::of_vectors(inputs.hidden);
  const Rows weight = Rows::of_vectors(inputs.weight);
  check.at_most("the number of tokens in hidden", hidden.count, kMaxSize);
  check.at_most("hidden's width H", hidden.width, kMaxSize);
  check.at_most("weight's vocabulary V", weight.count, kMaxSize);
  const softmax::Span span =
      softmax::check_span(check, state.shard ? std::optional(state.shard->range) : std::nullopt, weight.count);
  return {.device = inputs.hidden.device(),
          .tokens = static_cast<int>(hidden.count),
          .width = static_cast<int>(hidden.width),
          .vocab = span.count,
          .first_token = span.first,
          .hidden = hidden,
          .weight = weight,
          .bias = inputs.bias ? Rows::of_scalars(*inputs.bias) : Rows{},
          .asked = softmax::check_tokens(check, inputs.target, options, span.vocab)};
}

template <class T>
T* data_or_null(const std::optional<MutableTensorView>& tensor) {
  return tensor ? static_cast<T*>(tensor->mutable_data()) : nullptr;
}

SavedRows check_saved(Checks& check, const HeadState& state, Saved saved) {
  const int floats = static_cast<int>(saved);
  if (state.saved) {
    const std::string_view name = saved == Saved::kNormalizer ? "normalizer" : "state.saved";
    check.tensor(name, *state.saved).dtype({DType::kFloat32}).shape({"...", floats}).contiguous();
  }
  return {data_or_null<float>(state.saved), floats};
}

KeptBuffers check_kept(Checks& check, const std::optional<KeptLogits>& kept, const Problem& problem) {
  if (!kept) return {};
  if (!problem.device.is_cuda() || problem.hidden.dtype == DType::kFloat32) {
    check.fail("state.kept is for 16-bit inputs on a GPU, but hidden is ", to_string(problem.hidden.dtype), " on ",
               to_string(problem.device));
  }
  const auto groups = static_cast<int>(ceil_div(problem.weight.count, KeptLogits::kGroup));
  check.tensor("state.kept.logits", kept->logits)
      .dtype({DType::kFloat16})
      .shape({problem.tokens, groups * KeptLogits::kGroup})
      .contiguous()
      .aligned(16);
  check.tensor("state.kept.notes", kept->notes)
      .dtype({DType::kFloat32})
      .shape({problem.tokens, groups + KeptLogits::kExtraNotes})
      .contiguous();
  return {kept->logits.mutable_data(), static_cast<float*>(kept->notes.mutable_data())};
}

// All but the results.
Forward start_forward(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                      Saved saved) {
  const Problem problem = check_problem(check, inputs, options, state);
  return {.problem = problem,
          .results = {.saved = check_saved(check, state, saved)},
          .exchange = softmax::check_exchange(check, state.shard, problem.tokens),
          .kept = check_kept(check, state.kept, problem)};
}

// All but the arriving gradients.
Backward start_backward(Checks& check, const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                        Saved saved, const HeadGradients& grads) {
  const Problem problem = check_problem(check, inputs, options, state);
  if (!state.saved) check.fail("state.saved must be what forward wrote, but was left out");
  if (grads.hidden) {
    Checks::Argument hidden = check.tensor("gradients.hidden", *grads.hidden);
    if (grads.hidden->dtype() != DType::kFloat32) hidden.dtype_of("hidden", inputs.hidden);
    hidden.shape({"...", "H"}).contiguous();
  }
  if (grads.weight) {
    check.tensor("gradients.weight", *grads.weight).dtype_of("weight", inputs.weight).shape({"V", "H"}).contiguous();
  }
  if (grads.bias) {
    if (!inputs.bias) check.fail("gradients.bias must be left out when there is no bias, but was given");
    check.tensor("gradients.bias", *grads.bias).dtype_of("bias", *inputs.bias).shape({"V"}).contiguous();
  }
  return {.problem = problem,
          .upstream = {.saved = check_saved(check, state, saved)},
          .kept = check_kept(check, state.kept, problem),
          .grad_hidden = data_or_null<void>(grads.hidden),
          .grad_hidden_dtype = grads.hidden ? grads.hidden->dtype() : problem.hidden.dtype,
          .grad_weight = data_or_null<void>(grads.weight),
          .grad_bias = data_or_null<void>(grads.bias)};
}

template <class T>
T* check_result(Checks& check, std::string_view name, const std::optional<MutableTensorView>& result, DType dtype) {
  if (result) check.tensor(name, *result).dtype({dtype}).shape({"..."}).contiguous();
  return data_or_null<T>(result);
}

Rows check_upstream(Checks& check, std::string_view name, const std::optional<TensorView>& gradient) {
  if (!gradient) return {};
  check.tensor(name, *gradient).dtype({DType::kFloat32}).shape({"..."});
  return Rows::of_scalars(*gradient);
}

softmax::Reducer check_reduction(Checks& check, const ReductionOptions& options, const softmax::Tokens& asked) {
  return softmax::check_reduction(check, options, softmax::LiveRows::of_targets(asked.target, asked.ignore_index));
}

}  // namespace

Forward check_forward(std::string_view op, const HeadInputs& inputs, const LogitOptions& options,
                      const HeadState& state, Saved saved, const TokenStats& outputs) {
  Checks check(op);
  Forward pass = start_forward(check, inputs, options, state, saved);
  pass.results.logp = check_result<float>(check, "logp", outputs.logp, DType::kFloat32);
  pass.results.lse = check_result<float>(check, "lse", outputs.lse, DType::kFloat32);
  pass.results.entropy = check_result<float>(check, "entropy", outputs.entropy, DType::kFloat32);
  pass.results.argmax = check_result<int64_t>(check, "argmax", outputs.argmax, DType::kInt64);
  return pass;
}

Backward check_backward(std::string_view op, const HeadInputs& inputs, const LogitOptions& options,
                        const HeadState& state, Saved saved, const TokenStatsGradients& upstream,
                        const HeadGradients& gradients) {
  Checks check(op);
  Backward pass = start_backward(check, inputs, options, state, saved, gradients);
  pass.upstream.logp = check_upstream(check, "grad_logp", upstream.logp);
  pass.upstream.lse = check_upstream(check, "grad_lse", upstream.lse);
  pass.upstream.entropy = check_upstream(check, "grad_entropy", upstream.entropy);
  return pass;
}

Forward check_forward(std::string_view op, const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                      const HeadState& state, const MutableTensorView& loss) {
  Checks check(op);
  Forward pass = start_forward(check, inputs, options.logits, state, Saved::kDistribution);
  pass.results.objective = softmax::check_cross_entropy_options(check, options.loss);
  pass.sum.reducer = check_reduction(check, options.reduction, pass.problem.asked);
  softmax::check_loss(check, "loss", loss, pass.sum.reducer).contiguous();
  (pass.sum.reducer.reduces() ? pass.sum.result : pass.results.loss) = static_cast<float*>(loss.mutable_data());
  return pass;
}

Backward check_backward(std::string_view op, const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                        const HeadState& state, const TensorView& grad_loss, const HeadGradients& gradients) {
  Checks check(op);
  Backward pass = start_backward(check, inputs, options.logits, state, Saved::kDistribution, gradients);
  pass.upstream.objective = softmax::check_cross_entropy_options(check, options.loss);
  pass.sum.reducer = check_reduction(check, options.reduction, pass.problem.asked);
  softmax::check_loss(check, "grad_loss", grad_loss, pass.sum.reducer);
  // With no strides, every token reads the one scalar.
  pass.upstream.loss = pass.sum.reducer.reduces() ? Rows{.data = grad_loss.data()} : Rows::of_scalars(grad_loss);
  return pass;
}

}  // namespace arcweld::head
