// The chunked delta rule: argument checks.
#include "arcweld/linear_attention/delta_rule.h"

#include "core/bounds.h"
#include "core/hopper_site.h"
#include "linear_attention/chunked/problem.h"
#include "linear_attention/delta_checks.h"

namespace arcweld {
namespace {

using chunked::Backward;
using chunked::ByToken;
using chunked::Forward;
using chunked::kHeadSize;

constexpr int64_t kAlignment = 16;

AnyStrided<1> by_head(const TensorView& tensor) { return {tensor.data(), tensor.dtype(), {tensor.strides()[0]}}; }

// A checked pass on its way to the kernels.
template <class Pass>
class Call {
 public:
  Call(std::string_view op, const ChunkedRuleProblem& problem)
      : check(op), op_(op), device_(problem.q.device()), layout_(problem.state_layout) {
    pass.q = vectors("q", problem.q, "H");
    pass.k = vectors("k", problem.k, "H");
    pass.v = vectors("v", problem.v, "HV");
    const Dims& shape = problem.v.shape();
    const int64_t count = problem.cu_seqlens ? check_packing(check, *problem.cu_seqlens, "q", shape[0]) : shape[0];
    pass.group_size = delta::check_groups(check, problem.q.shape()[2], shape[2]);
    if (shape[2] == 0) check.fail("v must have heads");
    check.at_most("q's length T", shape[1], delta::kMaxTokens);
    check.at_most("the number of sequences N", count, delta::kMaxStates);
    check.at_most("the number of states N * HV", count * shape[2], delta::kMaxStates);
    check.at_most("the number of tokens B * T", shape[0] * shape[1], delta::kMaxTokens);

    pass.sequences = {.bounds = problem.cu_seqlens ? Indices::of(*problem.cu_seqlens) : Indices{},
                      .count = static_cast<int>(count),
                      .length = static_cast<int>(shape[1]),
                      .tokens = static_cast<int>(shape[0] * shape[1])};
    pass.key_heads = static_cast<int>(problem.q.shape()[2]);
    pass.value_heads = static_cast<int>(shape[2]);
    pass.scale = delta::check_scale(check, problem.scale, kHeadSize);
    pass.l2norm = problem.l2norm;
    pass.gates = std::visit([this](const auto& given) { return gates(given); }, problem.gates);
    pass.initial_state = states<const float>("initial_state", problem.initial_state);
  }

  ByToken vectors(std::string_view name, const TensorView& tensor, Dim heads) {
    check.tensor(name, tensor).dtype({DType::kBFloat16}).shape({"B", "T", heads, kHeadSize}).aligned(kAlignment);
    if (tensor.numel() == 0) return {};
    ByToken view = by_token(name, tensor);
    // The stride of an axis of size 1 can be anything, and TMA checks it all the same.
    if (tensor.shape()[0] * tensor.shape()[1] == 1) view.strides[0] = kHeadSize;
    if (tensor.shape()[2] == 1) view.strides[1] = kHeadSize;
    const auto is_regular = [&](int64_t stride) { return stride > 0 && stride * view.element_bytes % kAlignment == 0; };
    if (tensor.strides()[3] != 1 || !std::ranges::all_of(view.strides, is_regular)) {
      check.fail(name, " must have contiguous heads, a positive multiple of 16 bytes apart, but has strides ",
                 to_string(tensor.strides()));
    }
    return view;
  }

  ByToken gate_gradient(std::string_view name, const std::optional<MutableTensorView>& gradient) {
    if (!gradient) return {};
    check.tensor(name, *gradient).floating().shape({"B", "T", "HV"});
    delta::require_distinct_elements(check, name, *gradient);
    return by_token(name, *gradient);
  }

  AnyStrided<1> parameter_gradient(std::string_view name, const std::optional<MutableTensorView>& gradient) {
    if (!gradient) return {};
    if (!pass.gates.are_raw()) check.fail(name, " needs GdnGates");
    check.tensor(name, *gradient).floating().shape({"HV"});
    delta::require_distinct_elements(check, name, *gradient);
    return by_head(*gradient);
  }

  template <class T>
  chunked::States<T> states(std::string_view name, const std::optional<TensorView>& tensor) {
    if (!tensor) return {};
    if (!layout_) check.fail("state_layout is required with ", name);
    check.tensor(name, *tensor).dtype({DType::kFloat32}).shape({pass.sequences.count, "HV", kHeadSize, kHeadSize});
    if (!std::is_const_v<T>) delta::require_distinct_elements(check, name, *tensor);
    const Dims& strides = tensor->strides();
    const bool is_kv = layout_ == StateLayout::kKeyValue;
    return {static_cast<T*>(const_cast<void*>(tensor->data())),
            {strides[0], strides[1], strides[is_kv ? 3 : 2], strides[is_kv ? 2 : 3]}};
  }

  [[nodiscard]] size_t measure(const Context& context) const { return Arena::measure(on_hopper(context)); }
  void run(const Context& context) const { Arena::run(op_, context.workspace, on_hopper(context)); }

  Checks check;
  Pass pass{};

 private:
  // Of a tensor whose shape has been checked.
  [[nodiscard]] ByToken by_token(std::string_view name, const TensorView& tensor) const {
    const Dims& strides = tensor.strides();
    const int64_t length = tensor.shape()[1];
    if (tensor.shape()[0] > 1 && length > 1 && strides[0] != length * strides[1]) {
      check.fail(name, "'s axes B and T must merge into one, but its strides are ", to_string(strides));
    }
    return {tensor.data(), tensor.dtype(), {strides[length > 1 ? 1 : 0], strides[2]}};
  }

  chunked::Gates gates(const DeltaRuleGates& given) {
    delta::check_gates(check, given);
    return {.a = by_token("log_decay", given.log_decay), .b = by_token("beta", given.beta)};
  }

  chunked::Gates gates(const GdnGates& raw) {
    const delta::Softplus softplus = delta::check_gates(check, raw);
    return {by_token("a", raw.a), by_token("b", raw.b), by_head(raw.a_log), by_head(raw.dt_bias), softplus};
  }

  [[nodiscard]] auto on_hopper(const Context& context) const {
    return [&pass = pass, site = hopper_site(check, device_, context)]([[maybe_unused]] Arena& arena) {
      if constexpr (kHasHopper) run_sm90(pass, arena, site);
    };
  }

  std::string_view op_;
  Device device_;
  std::optional<StateLayout> layout_;
};

Call<Forward> check_forward(const ChunkedRuleProblem& problem, const ChunkedRuleOutputs& outputs) {
  Call<Forward> call("chunked_delta_rule", problem);
  call.pass.out = call.vectors("out", outputs.out, "HV");
  call.pass.state = call.states<float>("state", outputs.state);
  return call;
}

Call<Backward> check_backward(const ChunkedRuleProblem& problem, const ChunkedRuleUpstream& upstream,
                              const ChunkedRuleGradients& gradients) {
  Call<Backward> call("chunked_delta_rule_backward", problem);
  call.pass.grad_out = call.vectors("grad_out", upstream.out, "HV");
  call.pass.grad_state = call.states<const float>("grad_state", upstream.state);
  call.pass.grad_q = call.vectors("grad_q", gradients.q, "H");
  call.pass.grad_k = call.vectors("grad_k", gradients.k, "H");
  call.pass.grad_v = call.vectors("grad_v", gradients.v, "HV");
  call.pass.grad_a = call.gate_gradient("grad_a", gradients.a);
  call.pass.grad_b = call.gate_gradient("grad_b", gradients.b);
  call.pass.grad_a_log = call.parameter_gradient("grad_A_log", gradients.a_log);
  call.pass.grad_dt_bias = call.parameter_gradient("grad_dt_bias", gradients.dt_bias);
  call.pass.grad_initial_state = call.states<float>("grad_initial_state", gradients.initial_state);
  return call;
}

}  // namespace

void chunked_delta_rule(const ChunkedRuleProblem& problem, const ChunkedRuleOutputs& outputs, const Context& context) {
  check_forward(problem, outputs).run(context);
}

size_t chunked_delta_rule_workspace_bytes(const ChunkedRuleProblem& problem, const ChunkedRuleOutputs& outputs,
                                          const Context& context) {
  return check_forward(problem, outputs).measure(context);
}

void chunked_delta_rule_backward(const ChunkedRuleProblem& problem, const ChunkedRuleUpstream& upstream,
                                 const ChunkedRuleGradients& gradients, const Context& context) {
  check_backward(problem, upstream, gradients).run(context);
}

size_t chunked_delta_rule_backward_workspace_bytes(const ChunkedRuleProblem& problem,
                                                   const ChunkedRuleUpstream& upstream,
                                                   const ChunkedRuleGradients& gradients, const Context& context) {
  return check_backward(problem, upstream, gradients).measure(context);
}

}  // namespace arcweld
