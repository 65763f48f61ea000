// `policy_loss`: argument checks, and the choice of back end.
#include "loss/policy_loss.h"

namespace arcweld {
namespace {

using policy::Backward;
using policy::Batch;
using policy::Forward;

constexpr std::string_view kForwardName = "policy_loss";
constexpr std::string_view kBackwardName = "policy_loss_backward";

policy::Sequences check_sequences(Checks& check, const PolicyProblem& problem) {
  const TensorView& logp = problem.logp;
  const std::optional<TensorView>& offsets = problem.cu_seqlens;
  if (offsets) {
    check.tensor("cu_seqlens", *offsets).index().shape({"sequences + 1"});
    if (offsets->numel() == 0) check.fail("cu_seqlens must have at least one offset, but has shape [0]");
  }
  if (problem.level == PolicyLevel::kToken) return {};
  if (logp.rank() == 0) check.fail("logp must have a dimension for level 'sequence', but has shape []");
  const int64_t tokens = logp.numel();
  if (offsets) {
    const int64_t count = offsets->numel() - 1;
    return {true, count, tokens, 1 + tokens / (count + 1), Rows::of_scalars(*offsets)};
  }
  if (tokens == 0) return {};
  const int64_t length = logp.shape()[logp.rank() - 1];
  return {true, tokens / length, tokens, length};
}

// Throws IndexError for bad offsets, which are in host memory.
void check_offsets(std::string_view op, const Batch& batch) {
  const Checks check(op);
  const policy::Sequences& sequences = batch.sequences;
  int64_t end = 0;
  for (int64_t i = 0; i <= sequences.count; ++i) {
    const int64_t offset = sequences.offsets.integer(i);
    if (offset < end || offset > sequences.tokens) {
      check.fail<IndexError>("cu_seqlens[", i, "] must be in [", end, ", ", sequences.tokens, "], but is ", offset);
    }
    end = offset;
  }
  const int64_t first = sequences.offsets.integer(0);
  for (const auto [from, to] : {std::array{int64_t{0}, first}, std::array{end, sequences.tokens}}) {
    for (int64_t token = from; token < to; ++token) {
      if (!batch.reducer.live[token]) continue;
      check.fail<IndexError>("cu_seqlens must cover every unmasked token, but runs from ", first, " to ", end,
                             " and misses token ", token);
    }
  }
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

template <class Pass>
void run(std::string_view op, const Pass& pass, Device device, const Context& context) {
  if (!device.is_cuda() && pass.batch.sequences.are_packed()) check_offsets(op, pass.batch);
  Arena::run(op, context.workspace, on_backend(pass, device, context));
}

}  // namespace

void policy_loss(const PolicyProblem& problem, const PolicyOutputs& outputs,
                 const std::optional<MutableTensorView>& masked_logp, const Context& context) {
  run(kForwardName, check_forward(problem, outputs, masked_logp), problem.logp.device(), context);
}

size_t policy_loss_workspace_bytes(const PolicyProblem& problem, const PolicyOutputs& outputs,
                                   const std::optional<MutableTensorView>& masked_logp, const Context& context) {
  return Arena::measure(on_backend(check_forward(problem, outputs, masked_logp), problem.logp.device(), context));
}

void policy_loss_backward(const PolicyProblem& problem, const TensorView& grad_loss, const MutableTensorView& grad_logp,
                          const Context& context) {
  run(kBackwardName, check_backward(problem, grad_loss, grad_logp), problem.logp.device(), context);
}

size_t policy_loss_backward_workspace_bytes(const PolicyProblem& problem, const TensorView& grad_loss,
                                            const MutableTensorView& grad_logp, const Context& context) {
  return Arena::measure(on_backend(check_backward(problem, grad_loss, grad_logp), problem.logp.device(), context));
}

}  // namespace arcweld
