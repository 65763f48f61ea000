#include "arcweld/head.h"

#include <tvm/ffi/string.h>

#include "arcweld/detail/binding.h"
#include "convert.h"
#include "reduction.h"
#include "softmax.h"

namespace arcweld::binding {
namespace {

using std::int64_t;
using tvm::ffi::String;

// What all four functions start with, as `_head/calls.py` passes it.
#define ARCWELD_HEAD_PARAMETERS                                                                                    \
  OptionalTensor workspace, int threads, bool force_portable, Tensor hidden, Tensor weight, Tensor target,         \
      OptionalTensor bias, OptionalTensor temperatures, double temperature, double logit_scale,                    \
      std::optional<double> softcap, int64_t ignore_index, int64_t vocab_start, std::optional<int64_t> vocab_size, \
      Tensor saved, OptionalTensor kept_logits, OptionalTensor kept_notes, OptionalTensor own, OptionalTensor gathered

#define ARCWELD_HEAD_ARGUMENTS(args)                                                                        \
  Head {                                                                                                    \
    .inputs = {(args).view("hidden", hidden), (args).view("weight", weight), (args).view("target", target), \
               (args).view("bias", bias)},                                                                  \
    .options = {temperature, logit_scale, softcap, ignore_index, (args).view("temperature", temperatures)}, \
    .state = {(args).view("saved", saved), to_kept(args, kept_logits, kept_notes),                          \
              to_shard(args, to_range(vocab_start, vocab_size), own, gathered)},                            \
    .context = make_context((args).view("hidden", hidden).device(), threads, force_portable)                \
  }

struct Head {
  HeadInputs inputs;
  LogitOptions options;
  HeadState state;
  Context context;
};

std::optional<KeptLogits> to_kept(const Arguments& args, const OptionalTensor& logits, const OptionalTensor& notes) {
  if (!logits || !notes) return std::nullopt;
  return KeptLogits{args.view("kept_logits", *logits), args.view("kept_notes", *notes)};
}

HeadGradients to_gradients(const Arguments& args, const OptionalTensor& hidden, const OptionalTensor& weight,
                           const OptionalTensor& bias) {
  return {args.view("grad_hidden", hidden), args.view("grad_weight", weight), args.view("grad_bias", bias)};
}

int64_t linear_token_stats(ARCWELD_HEAD_PARAMETERS, const String& op, Tensor logp, OptionalTensor lse,
                           OptionalTensor entropy, OptionalTensor argmax) {
  const std::string_view name(op.data(), op.size());
  const Arguments args(name);
  const Head head = ARCWELD_HEAD_ARGUMENTS(args);
  return measure_or_run(workspace, head.context, detail::linear_token_stats_workspace_bytes, detail::linear_token_stats,
                        name, head.inputs, head.options, head.state,
                        TokenStats{args.view("logp", logp), args.view("lse", lse), args.view("entropy", entropy),
                                   args.view("argmax", argmax)});
}

int64_t linear_token_stats_backward(ARCWELD_HEAD_PARAMETERS, OptionalTensor grad_logp, OptionalTensor grad_lse,
                                    OptionalTensor grad_entropy, OptionalTensor grad_hidden, OptionalTensor grad_weight,
                                    OptionalTensor grad_bias) {
  const Arguments args("linear_token_stats_backward");
  const Head head = ARCWELD_HEAD_ARGUMENTS(args);
  return measure_or_run(workspace, head.context, linear_token_stats_backward_workspace_bytes,
                        arcweld::linear_token_stats_backward, head.inputs, head.options, head.state,
                        TokenStatsGradients{args.view("grad_logp", grad_logp), args.view("grad_lse", grad_lse),
                                            args.view("grad_entropy", grad_entropy)},
                        to_gradients(args, grad_hidden, grad_weight, grad_bias));
}

int64_t linear_cross_entropy(ARCWELD_HEAD_PARAMETERS, double label_smoothing, double z_loss, const String& reduction,
                             std::optional<double> divisor, OptionalTensor divisor_tensor, Tensor loss) {
  const Arguments args("linear_cross_entropy");
  const Head head = ARCWELD_HEAD_ARGUMENTS(args);
  const LinearCrossEntropyOptions options{
      head.options, {label_smoothing, z_loss}, to_reduction(args, reduction, divisor, divisor_tensor)};
  return measure_or_run(workspace, head.context, linear_cross_entropy_workspace_bytes, arcweld::linear_cross_entropy,
                        head.inputs, options, head.state, args.view("loss", loss));
}

int64_t linear_cross_entropy_backward(ARCWELD_HEAD_PARAMETERS, double label_smoothing, double z_loss,
                                      const String& reduction, std::optional<double> divisor,
                                      OptionalTensor divisor_tensor, Tensor grad_loss, OptionalTensor grad_hidden,
                                      OptionalTensor grad_weight, OptionalTensor grad_bias) {
  const Arguments args("linear_cross_entropy_backward");
  const Head head = ARCWELD_HEAD_ARGUMENTS(args);
  const LinearCrossEntropyOptions options{
      head.options, {label_smoothing, z_loss}, to_reduction(args, reduction, divisor, divisor_tensor)};
  return measure_or_run(workspace, head.context, linear_cross_entropy_backward_workspace_bytes,
                        arcweld::linear_cross_entropy_backward, head.inputs, options, head.state,
                        args.view("grad_loss", grad_loss), to_gradients(args, grad_hidden, grad_weight, grad_bias));
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(linear_token_stats)
ARCWELD_BIND(linear_token_stats_backward)
ARCWELD_BIND(linear_cross_entropy)
ARCWELD_BIND(linear_cross_entropy_backward)
