// `linear_logp`: argument checks, and the choice of back end.
#include "head/linear_logp.h"

#include <cmath>
#include <numbers>

#include "arcweld/detail/binding.h"
#include "arcweld/head.h"
#include "core/backend.h"
#include "core/checks.h"

namespace arcweld {
namespace {

using head::Backward;
using head::Forward;
using head::Problem;

constexpr std::string_view kForwardName = "linear_logp";
constexpr std::string_view kBackwardName = "linear_logp_backward";

// Tile coordinates are 32-bit, as TMA's are. Offsets are 64-bit.
constexpr int64_t kMaxSize = int64_t{1} << 30;

head::ScoreMap check_options(const Checks& check, const LogitOptions& options) {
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

Problem check_problem(Checks& check, const HeadInputs& inputs, const LogitOptions& options) {
  check.tensor("hidden", inputs.hidden).floating().shape({"...", "H"});
  check.tensor("weight", inputs.weight).dtype_of("hidden", inputs.hidden).shape({"V", "H"});
  check.tensor("target", inputs.target).index().shape({"..."});
  if (inputs.bias) check.tensor("bias", *inputs.bias).floating().shape({"V"});

  const Rows hidden = Rows::of_vectors(inputs.hidden);
  const Rows weight = Rows::of_vectors(inputs.weight);
  check.at_most("the number of tokens in hidden", hidden.count, kMaxSize);
  check.at_most("hidden's width H", hidden.width, kMaxSize);
  check.at_most("weight's vocabulary V", weight.count, kMaxSize);
  return {.device = inputs.hidden.device(),
          .tokens = static_cast<int>(hidden.count),
          .width = static_cast<int>(hidden.width),
          .vocab = static_cast<int>(weight.count),
          .hidden = hidden,
          .weight = weight,
          .target = Rows::of_scalars(inputs.target),
          .bias = inputs.bias ? Rows::of_scalars(*inputs.bias) : Rows{},
          .ignore_index = options.ignore_index,
          .map = check_options(check, options)};
}

void* data_or_null(const std::optional<MutableTensorView>& tensor) { return tensor ? tensor->mutable_data() : nullptr; }

void check_normalizer(Checks& check, const TensorView& normalizer) {
  check.tensor("normalizer", normalizer).dtype({DType::kFloat32}).shape({"...", 2}).contiguous();
}

Forward check_forward(const HeadInputs& inputs, const LogitOptions& options, const LinearLogpOutputs& outputs) {
  Checks check(kForwardName);
  const Problem problem = check_problem(check, inputs, options);
  check.tensor("logp", outputs.logp).dtype({DType::kFloat32}).shape({"..."}).contiguous();
  if (outputs.normalizer) check_normalizer(check, *outputs.normalizer);
  return {.problem = problem,
          .logp = static_cast<float*>(outputs.logp.mutable_data()),
          .normalizers = static_cast<head::Normalizer*>(data_or_null(outputs.normalizer))};
}

Backward check_backward(const HeadInputs& inputs, const LogitOptions& options, const TensorView& normalizer,
                        const TensorView& grad_logp, const HeadGradients& grads) {
  Checks check(kBackwardName);
  const Problem problem = check_problem(check, inputs, options);
  check_normalizer(check, normalizer);
  check.tensor("grad_logp", grad_logp).dtype({DType::kFloat32}).shape({"..."});
  if (grads.hidden) {
    check.tensor("gradients.hidden", *grads.hidden).dtype_of("hidden", inputs.hidden).shape({"...", "H"}).contiguous();
  }
  if (grads.weight) {
    check.tensor("gradients.weight", *grads.weight).dtype_of("weight", inputs.weight).shape({"V", "H"}).contiguous();
  }
  if (grads.bias) {
    if (!inputs.bias) check.fail("gradients.bias must be left out when there is no bias, but was given");
    check.tensor("gradients.bias", *grads.bias).dtype_of("bias", *inputs.bias).shape({"V"}).contiguous();
  }
  return {.problem = problem,
          .normalizers = static_cast<const head::Normalizer*>(normalizer.data()),
          .grad_logp = Rows::of_scalars(grad_logp),
          .grad_hidden = data_or_null(grads.hidden),
          .grad_weight = data_or_null(grads.weight),
          .grad_bias = data_or_null(grads.bias)};
}

// The weight is never copied, so TMA must be able to address it, and its gradient, where they lie.
bool suits_hopper(const Problem& problem) {
  const Rows& weight = problem.weight;
  const bool is_empty = problem.tokens == 0 || problem.width == 0 || problem.vocab == 0;
  return !is_empty && size_of(weight.dtype) == 2 && problem.width % 8 == 0 && weight.is_vectorizable() &&
         weight.offset(1) >= weight.width;
}
bool suits_hopper(const Forward& pass) { return suits_hopper(pass.problem); }
bool suits_hopper(const Backward& pass) { return suits_hopper(pass.problem) && is_aligned(pass.grad_weight, 16); }

template <class Pass>
auto on_best_backend(const Pass& pass, const Context& context) {
  return [&pass, &context, backend = select_backend(pass.problem.device, context)](Arena& arena) {
    if constexpr (kHasHopper) {
      if (backend == Backend::kHopper && suits_hopper(pass)) return head::run_hopper(pass, arena, context);
    }
    if constexpr (kHasCuda) {
      if (backend != Backend::kCpu) return head::run_portable(pass, arena, context);
    }
    return head::run_cpu(pass, arena, context);
  };
}

template <class Pass>
void run(std::string_view op, const Pass& pass, const TensorView& target, const Context& context) {
  if (!target.device().is_cuda()) detail::check_targets(op, target, pass.problem.vocab, pass.problem.ignore_index);
  Arena::run(op, context.workspace, on_best_backend(pass, context));
}

}  // namespace

void detail::check_targets(std::string_view op, const TensorView& target, int64_t vocab, int64_t ignore_index) {
  Checks check(op);
  check.tensor("target", target).index();
  const Rows targets = Rows::of_scalars(target);
  for (int64_t token = 0; token < targets.count; ++token) {
    const int64_t value = targets.integer(token);
    if (value != ignore_index && (value < 0 || value >= vocab)) {
      check.fail<IndexError>("target must be in [0, ", vocab, ") or equal ignore_index (", ignore_index, "), but is ",
                             value, " for token ", token);
    }
  }
}

void linear_logp(const HeadInputs& inputs, const LogitOptions& options, const LinearLogpOutputs& outputs,
                 const Context& context) {
  run(kForwardName, check_forward(inputs, options, outputs), inputs.target, context);
}

size_t linear_logp_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                   const LinearLogpOutputs& outputs, const Context& context) {
  return Arena::measure(on_best_backend(check_forward(inputs, options, outputs), context));
}

void linear_logp_backward(const HeadInputs& inputs, const LogitOptions& options, const TensorView& normalizer,
                          const TensorView& grad_logp, const HeadGradients& gradients, const Context& context) {
  run(kBackwardName, check_backward(inputs, options, normalizer, grad_logp, gradients), inputs.target, context);
}

size_t linear_logp_backward_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                            const TensorView& normalizer, const TensorView& grad_logp,
                                            const HeadGradients& gradients, const Context& context) {
  return Arena::measure(on_best_backend(check_backward(inputs, options, normalizer, grad_logp, gradients), context));
}

}  // namespace arcweld
