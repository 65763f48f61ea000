// `policy_loss`: argument checks, and the choice of back end.
#include "loss/policy_loss.h"

namespace arcweld {
namespace {

using policy::Backward;
using policy::Batch;
using policy::Forward;

constexpr std::string_view kForwardName = "policy_loss";
constexpr std::string_view kBackwardName = "policy_loss_backward";

policy::Sequences check_sequences(const Checks& check, const PolicyProblem& problem) {
  const TensorView& logp = problem.logp;
  if (problem.level == PolicyLevel::kToken) return {};
  if (logp.rank() == 0) check.fail("logp must have a dimension for level 'sequence', but has shape []");
  if (logp.numel() == 0) return {};
  const int64_t length = logp.shape()[logp.rank() - 1];
  return {.count = logp.numel() / length, .length = length};
}

Batch check_batch(Checks& check, const PolicyProblem& problem) {
  check.tensor("logp", problem.logp).dtype({DType::kFloat32}).shape({"..."});
  const softmax::LiveRows live = softmax::check_mask(check, problem.mask, problem.logp.numel());
  return {.policy = policy::check_policy(check, problem.inputs, problem.options),
          .reducer = softmax::check_reduction(check, problem.reduction, live),
          .logp = Rows::of_scalars(problem.logp),
          .sequences = check_sequences(check, problem)};
}

float* check_like_logp(Checks& check, std::string_view name, const MutableTensorView& output) {
  check.tensor(name, output).dtype({DType::kFloat32}).shape({"..."}).contiguous();
  return static_cast<float*>(output.mutable_data());
}

Forward check_forward(const PolicyProblem& problem, const PolicyOutputs& outputs,
                      const std::optional<MutableTensorView>& masked_logp) {
  Checks check(kForwardName);
  const Batch batch = check_batch(check, problem);
  return {.batch = batch,
          .results = policy::check_results(check, outputs, batch.policy, batch.reducer),
          .masked_logp = masked_logp ? check_like_logp(check, "masked_logp", *masked_logp) : nullptr};
}

Backward check_backward(const PolicyProblem& problem, const TensorView& grad_loss, const MutableTensorView& grad_logp) {
  Checks check(kBackwardName);
  const Batch batch = check_batch(check, problem);
  softmax::check_loss(check, "grad_loss", grad_loss, batch.reducer);
  return {.batch = batch,
          .upstream = Rows::of_scalars(grad_loss),
          .grad_logp = check_like_logp(check, "grad_logp", grad_logp)};
}

template <class Pass>
auto on_backend(const Pass& pass, Device device, const Context& context) {
  return [pass, site = Site::of(device, context)](Arena& arena) { site.run(pass, arena); };
}

}  // namespace

void policy_loss(const PolicyProblem& problem, const PolicyOutputs& outputs,
                 const std::optional<MutableTensorView>& masked_logp, const Context& context) {
  const Forward pass = check_forward(problem, outputs, masked_logp);
  Arena::run(kForwardName, context.workspace, on_backend(pass, problem.logp.device(), context));
}

size_t policy_loss_workspace_bytes(const PolicyProblem& problem, const PolicyOutputs& outputs,
                                   const std::optional<MutableTensorView>& masked_logp, const Context& context) {
  return Arena::measure(on_backend(check_forward(problem, outputs, masked_logp), problem.logp.device(), context));
}

void policy_loss_backward(const PolicyProblem& problem, const TensorView& grad_loss, const MutableTensorView& grad_logp,
                          const Context& context) {
  const Backward pass = check_backward(problem, grad_loss, grad_logp);
  Arena::run(kBackwardName, context.workspace, on_backend(pass, problem.logp.device(), context));
}

size_t policy_loss_backward_workspace_bytes(const PolicyProblem& problem, const TensorView& grad_loss,
                                            const MutableTensorView& grad_logp, const Context& context) {
  return Arena::measure(on_backend(check_backward(problem, grad_loss, grad_logp), problem.logp.device(), context));
}

}  // namespace arcweld
