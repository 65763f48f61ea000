// The head's ops: the choice of back end.
#include "head/head.h"

#include "arcweld/detail/binding.h"
#include "head/arguments.h"

namespace arcweld {
namespace {

using head::Backward;
using head::Forward;
using head::Saved;

// What a reduced loss needs, whichever back end runs.
void take_sum_buffers(Forward& pass, Arena& arena) {
  pass.sum.partials = softmax::Partials::take(arena);
  pass.results.loss = arena.take<float>(pass.problem.tokens);
}

void take_sum_buffers(Backward& pass, Arena& arena) {
  pass.sum.partials = softmax::Partials::take(arena);
  pass.upstream.loss_weight = pass.sum.result = arena.take<float>(1);
}

// One call, whose arguments have been checked.
template <class Pass>
class Call {
 public:
  template <class... Args>
  Call(std::string_view op, const Context& context, const Args&... args)
      : op_(op), pass_(check(op, args...)), site_(Site::of(pass_.problem.device, context)) {}

  [[nodiscard]] size_t workspace_bytes() const { return Arena::measure(*this); }

  void run() const {
    if (site_.is_cpu()) pass_.problem.asked.check_values(op_);
    Arena::run(op_, site_.context.workspace, *this);
  }

  void operator()(Arena& arena) const {
    Pass pass = pass_;
    if (pass.sum.reducer.reduces()) take_sum_buffers(pass, arena);
    head::run_pass(pass, arena, site_);
  }

 private:
  template <class... Args>
  static Pass check(const Args&... args) {
    if constexpr (std::is_same_v<Pass, Forward>) {
      return head::check_forward(args...);
    } else {
      return head::check_backward(args...);
    }
  }

  std::string_view op_;
  Pass pass_;
  Site site_;
};

Call<Forward> logp_call(const HeadInputs& inputs, const LogitOptions& options, const LinearLogpOutputs& outputs,
                        const Context& context) {
  return {"linear_logp",           context, inputs, options, HeadState{outputs.normalizer}, Saved::kNormalizer,
          TokenStats{outputs.logp}};
}

Call<Backward> logp_call(const HeadInputs& inputs, const LogitOptions& options, const TensorView& normalizer,
                         const TensorView& grad_logp, const HeadGradients& gradients, const Context& context) {
  // Backward only reads its state.
  const HeadState state{MutableTensorView(const_cast<void*>(normalizer.data()), normalizer.dtype(), normalizer.shape(),
                                          normalizer.strides(), normalizer.device())};
  return {"linear_logp_backward",         context,  inputs, options, state, Saved::kNormalizer,
          TokenStatsGradients{grad_logp}, gradients};
}

constexpr std::string_view kStats = "linear_token_stats";
constexpr std::string_view kStatsBackward = "linear_token_stats_backward";
constexpr std::string_view kLoss = "linear_cross_entropy";
constexpr std::string_view kLossBackward = "linear_cross_entropy_backward";

}  // namespace

void linear_logp(const HeadInputs& inputs, const LogitOptions& options, const LinearLogpOutputs& outputs,
                 const Context& context) {
  logp_call(inputs, options, outputs, context).run();
}

size_t linear_logp_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                   const LinearLogpOutputs& outputs, const Context& context) {
  return logp_call(inputs, options, outputs, context).workspace_bytes();
}

void linear_logp_backward(const HeadInputs& inputs, const LogitOptions& options, const TensorView& normalizer,
                          const TensorView& grad_logp, const HeadGradients& gradients, const Context& context) {
  logp_call(inputs, options, normalizer, grad_logp, gradients, context).run();
}

size_t linear_logp_backward_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                            const TensorView& normalizer, const TensorView& grad_logp,
                                            const HeadGradients& gradients, const Context& context) {
  return logp_call(inputs, options, normalizer, grad_logp, gradients, context).workspace_bytes();
}

void detail::linear_token_stats(std::string_view op, const HeadInputs& inputs, const LogitOptions& options,
                                const HeadState& state, const TokenStats& outputs, const Context& context) {
  Call<Forward>(op, context, inputs, options, state, Saved::kDistribution, outputs).run();
}

size_t detail::linear_token_stats_workspace_bytes(std::string_view op, const HeadInputs& inputs,
                                                  const LogitOptions& options, const HeadState& state,
                                                  const TokenStats& outputs, const Context& context) {
  return Call<Forward>(op, context, inputs, options, state, Saved::kDistribution, outputs).workspace_bytes();
}

void linear_token_stats(const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                        const TokenStats& outputs, const Context& context) {
  Call<Forward>(kStats, context, inputs, options, state, Saved::kDistribution, outputs).run();
}

size_t linear_token_stats_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                                          const TokenStats& outputs, const Context& context) {
  return Call<Forward>(kStats, context, inputs, options, state, Saved::kDistribution, outputs).workspace_bytes();
}

void linear_token_stats_backward(const HeadInputs& inputs, const LogitOptions& options, const HeadState& state,
                                 const TokenStatsGradients& upstream, const HeadGradients& gradients,
                                 const Context& context) {
  Call<Backward>(kStatsBackward, context, inputs, options, state, Saved::kDistribution, upstream, gradients).run();
}

size_t linear_token_stats_backward_workspace_bytes(const HeadInputs& inputs, const LogitOptions& options,
                                                   const HeadState& state, const TokenStatsGradients& upstream,
                                                   const HeadGradients& gradients, const Context& context) {
  return Call<Backward>(kStatsBackward, context, inputs, options, state, Saved::kDistribution, upstream, gradients)
      .workspace_bytes();
}

void linear_cross_entropy(const HeadInputs& inputs, const LinearCrossEntropyOptions& options, const HeadState& state,
                          const MutableTensorView& loss, const Context& context) {
  Call<Forward>(kLoss, context, inputs, options, state, loss).run();
}

size_t linear_cross_entropy_workspace_bytes(const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                                            const HeadState& state, const MutableTensorView& loss,
                                            const Context& context) {
  return Call<Forward>(kLoss, context, inputs, options, state, loss).workspace_bytes();
}

void linear_cross_entropy_backward(const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                                   const HeadState& state, const TensorView& grad_loss, const HeadGradients& gradients,
                                   const Context& context) {
  Call<Backward>(kLossBackward, context, inputs, options, state, grad_loss, gradients).run();
}

size_t linear_cross_entropy_backward_workspace_bytes(const HeadInputs& inputs, const LinearCrossEntropyOptions& options,
                                                     const HeadState& state, const TensorView& grad_loss,
                                                     const HeadGradients& gradients, const Context& context) {
  return Call<Backward>(kLossBackward, context, inputs, options, state, grad_loss, gradients).workspace_bytes();
}

}  // namespace arcweld
