#include "arcweld/loss.h"

#include <string>

#include "policy.h"
#include "reduction.h"
#include "softmax.h"

namespace arcweld::binding {
namespace {

using std::int64_t;
using tvm::ffi::String;

std::optional<ForBackward> to_for_backward(const Arguments& args, const OptionalTensor& saved,
                                           const OptionalTensor& gradient) {
  if (!saved) return std::nullopt;
  return ForBackward{args.view("saved", *saved), args.view("gradient", gradient)};
}

// Every forward pass starts and ends with the same arguments, as `_loss/launch.py` passes them.
#define ARCWELD_LOSS_PARAMETERS(...)                                                                            \
  OptionalTensor workspace, int threads, bool force_portable, Tensor logits, __VA_ARGS__, OptionalTensor saved, \
      OptionalTensor gradient, int64_t start, std::optional<int64_t> vocab_size, OptionalTensor own,            \
      OptionalTensor gathered

int64_t token_stats(ARCWELD_LOSS_PARAMETERS(Tensor target, OptionalTensor temperatures, int64_t ignore_index,
                                            double temperature, double logit_scale, std::optional<double> softcap,
                                            Tensor logp, Tensor lse, OptionalTensor entropy, OptionalTensor argmax)) {
  const Arguments args("token_stats");
  const TargetedLogits inputs{args.view("logits", logits), args.view("target", target),
                              to_shard(args, to_range(start, vocab_size), own, gathered)};
  const TokenStats stats{args.view("logp", logp), args.view("lse", lse), args.view("entropy", entropy),
                         args.view("argmax", argmax)};
  return measure_or_run(
      workspace, make_context(inputs.logits.device(), threads, force_portable), token_stats_workspace_bytes,
      arcweld::token_stats, inputs,
      LogitOptions{temperature, logit_scale, softcap, ignore_index, args.view("temperature", temperatures)},
      TokenStatsOutputs{stats, to_for_backward(args, saved, gradient)});
}

int64_t cross_entropy(ARCWELD_LOSS_PARAMETERS(Tensor target, int64_t ignore_index, double logit_scale,
                                              std::optional<double> softcap, double label_smoothing, double z_loss,
                                              const String& reduction, std::optional<double> divisor,
                                              OptionalTensor divisor_tensor, Tensor loss)) {
  const Arguments args("cross_entropy");
  const TargetedLogits inputs{args.view("logits", logits), args.view("target", target),
                              to_shard(args, to_range(start, vocab_size), own, gathered)};
  return measure_or_run(
      workspace, make_context(inputs.logits.device(), threads, force_portable), cross_entropy_workspace_bytes,
      arcweld::cross_entropy, inputs, LogitOptions{1, logit_scale, softcap, ignore_index},
      CrossEntropyOptions{label_smoothing, z_loss}, to_reduction(args, reduction, divisor, divisor_tensor),
      LossOutputs{args.view("loss", loss), to_for_backward(args, saved, gradient)});
}

int64_t z_loss(ARCWELD_LOSS_PARAMETERS(OptionalTensor mask, double logit_scale, const String& reduction,
                                       std::optional<double> divisor, OptionalTensor divisor_tensor, Tensor loss)) {
  const Arguments args("z_loss");
  const MaskedLogits inputs{args.view("logits", logits), args.view("mask", mask),
                            to_shard(args, to_range(start, vocab_size), own, gathered)};
  return measure_or_run(workspace, make_context(inputs.logits.device(), threads, force_portable),
                        z_loss_workspace_bytes, arcweld::z_loss, inputs, logit_scale,
                        to_reduction(args, reduction, divisor, divisor_tensor),
                        LossOutputs{args.view("loss", loss), to_for_backward(args, saved, gradient)});
}

int64_t grpo_loss(ARCWELD_LOSS_PARAMETERS(Tensor target, OptionalTensor temperatures, int64_t ignore_index,
                                          double temperature, double logit_scale, Tensor old_logp, Tensor advantages,
                                          OptionalTensor ref_logp, OptionalTensor weights, double eps_low,
                                          double eps_high, double kl_coef, const String& reduction,
                                          std::optional<double> divisor, OptionalTensor divisor_tensor, Tensor loss,
                                          Tensor logp, Tensor clip_fraction, OptionalTensor kl)) {
  const Arguments args("grpo_loss");
  const TargetedLogits inputs{args.view("logits", logits), args.view("target", target),
                              to_shard(args, to_range(start, vocab_size), own, gathered)};
  return measure_or_run(
      workspace, make_context(inputs.logits.device(), threads, force_portable), grpo_loss_workspace_bytes,
      arcweld::grpo_loss, inputs,
      LogitOptions{temperature, logit_scale, std::nullopt, ignore_index, args.view("temperature", temperatures)},
      to_policy_inputs(args, old_logp, advantages, ref_logp, weights), PolicyOptions{eps_low, eps_high, kl_coef},
      to_reduction(args, reduction, divisor, divisor_tensor),
      GrpoOutputs{to_policy_outputs(args, loss, clip_fraction, kl), args.view("logp", logp),
                  to_for_backward(args, saved, gradient)});
}

DistillOptions::Kind to_kind(const String& kind) {
  if (kind == "cross_entropy") return DistillOptions::Kind::kCrossEntropy;
  if (kind == "forward_kl") return DistillOptions::Kind::kForwardKl;
  if (kind == "reverse_kl") return DistillOptions::Kind::kReverseKl;
  throw ValueError("distill_loss: kind must be 'cross_entropy', 'forward_kl' or 'reverse_kl', but is '" +
                   std::string(kind) + "'");
}

DistillOptions::Format to_format(const String& format) {
  if (format == "logits") return DistillOptions::Format::kLogits;
  if (format == "probabilities") return DistillOptions::Format::kProbabilities;
  throw ValueError("distill_loss: teacher_format must be 'logits' or 'probabilities', but is '" + std::string(format) +
                   "'");
}

int64_t distill_loss(ARCWELD_LOSS_PARAMETERS(Tensor teacher, OptionalTensor mask, const String& kind,
                                             const String& teacher_format, double temperature,
                                             double teacher_temperature, double logit_scale, const String& reduction,
                                             std::optional<double> divisor, OptionalTensor divisor_tensor,
                                             Tensor loss)) {
  const Arguments args("distill_loss");
  const MaskedLogits inputs{args.view("logits", logits), args.view("mask", mask),
                            to_shard(args, to_range(start, vocab_size), own, gathered)};
  return measure_or_run(
      workspace, make_context(inputs.logits.device(), threads, force_portable), distill_loss_workspace_bytes,
      arcweld::distill_loss, inputs, args.view("teacher", teacher),
      DistillOptions{to_kind(kind), to_format(teacher_format), temperature, teacher_temperature, logit_scale},
      to_reduction(args, reduction, divisor, divisor_tensor),
      LossOutputs{args.view("loss", loss), to_for_backward(args, saved, gradient)});
}

#undef ARCWELD_LOSS_PARAMETERS

void loss_backward(int threads, bool force_portable, Tensor logits, OptionalTensor teacher, Tensor saved,
                   Tensor grad_loss, Tensor gradient, bool is_from_forward) {
  const Arguments args("loss_backward");
  const SavedLoss forward{args.view("logits", logits), args.view("saved", saved), args.view("teacher", teacher)};
  arcweld::loss_backward(forward, args.view("grad_loss", grad_loss), {args.view("gradient", gradient), is_from_forward},
                         make_context(forward.logits.device(), threads, force_portable));
}

void token_stats_backward(int threads, bool force_portable, Tensor logits, Tensor saved, OptionalTensor grad_logp,
                          OptionalTensor grad_lse, OptionalTensor grad_entropy, Tensor gradient) {
  const Arguments args("token_stats_backward");
  const TensorView view = args.view("logits", logits);
  arcweld::token_stats_backward(
      view, args.view("saved", saved),
      {args.view("grad_logp", grad_logp), args.view("grad_lse", grad_lse), args.view("grad_entropy", grad_entropy)},
      args.view("gradient", gradient), make_context(view.device(), threads, force_portable));
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(token_stats)
ARCWELD_BIND(cross_entropy)
ARCWELD_BIND(z_loss)
ARCWELD_BIND(grpo_loss)
ARCWELD_BIND(distill_loss)
ARCWELD_BIND(loss_backward)
ARCWELD_BIND(token_stats_backward)
