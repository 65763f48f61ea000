#include "policy.h"

#include "reduction.h"

namespace arcweld::binding {
namespace {

using std::int64_t;
using tvm::ffi::String;

PolicyLevel to_level(bool by_sequence) { return by_sequence ? PolicyLevel::kSequence : PolicyLevel::kToken; }

int64_t policy_loss(OptionalTensor workspace, int threads, bool force_portable, Tensor logp, OptionalTensor mask,
                    bool by_sequence, Tensor old_logp, Tensor advantages, OptionalTensor ref_logp,
                    OptionalTensor weights, double eps_low, double eps_high, double kl_coef, const String& reduction,
                    std::optional<double> divisor, OptionalTensor divisor_tensor, Tensor loss, Tensor masked_logp,
                    Tensor clip_fraction, OptionalTensor kl) {
  const Arguments args("policy_loss");
  const PolicyProblem problem{
      args.view("logp", logp),      to_policy_inputs(args, old_logp, advantages, ref_logp, weights),
      args.view("mask", mask),      to_level(by_sequence),
      {eps_low, eps_high, kl_coef}, to_reduction(args, reduction, divisor, divisor_tensor)};
  return measure_or_run(workspace, make_context(problem.logp.device(), threads, force_portable),
                        policy_loss_workspace_bytes, arcweld::policy_loss, problem,
                        to_policy_outputs(args, loss, clip_fraction, kl), args.view("masked_logp", masked_logp));
}

int64_t policy_loss_backward(OptionalTensor workspace, int threads, bool force_portable, Tensor logp,
                             OptionalTensor mask, bool by_sequence, Tensor old_logp, Tensor advantages,
                             OptionalTensor ref_logp, OptionalTensor weights, double eps_low, double eps_high,
                             double kl_coef, const String& reduction, std::optional<double> divisor,
                             OptionalTensor divisor_tensor, Tensor grad_loss, Tensor grad_logp) {
  const Arguments args("policy_loss_backward");
  const PolicyProblem problem{
      args.view("logp", logp),      to_policy_inputs(args, old_logp, advantages, ref_logp, weights),
      args.view("mask", mask),      to_level(by_sequence),
      {eps_low, eps_high, kl_coef}, to_reduction(args, reduction, divisor, divisor_tensor)};
  return measure_or_run(workspace, make_context(problem.logp.device(), threads, force_portable),
                        policy_loss_backward_workspace_bytes, arcweld::policy_loss_backward, problem,
                        args.view("grad_loss", grad_loss), args.view("grad_logp", grad_logp));
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(policy_loss)
ARCWELD_BIND(policy_loss_backward)
