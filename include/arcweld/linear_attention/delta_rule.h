// The gated delta rule of `arcweld/decode/gated_delta.h` over whole sequences, forward and backward, for Hopper.
//
// q, k and v, the output and their gradients are bfloat16 with K = V = 128, and each head's vector is contiguous and
// starts on 16 bytes. Gates may be of any float type. In every tensor of tokens, B and T must merge into one axis of at
// most 2^30. States are float32, with any strides, and N * HV is at most 2^24.
//
// A sequence's results have the same bits alone or packed. Backward needs nothing from forward but its inputs.
#pragma once

#include <cstddef>
#include <optional>
#include <variant>

#include "arcweld/decode/gated_delta.h"

namespace arcweld {

struct ChunkedRuleProblem {
  TensorView q;  ///< [B, T, H, K].
  TensorView k;  ///< [B, T, H, K].
  TensorView v;  ///< [B, T, HV, V].
  std::variant<DeltaRuleGates, GdnGates> gates;
  /// [N + 1], int32 or int64. With it B is 1, and sequence n is the tokens from entry n up to the next. Tokens in no
  /// sequence give 0. If an entry falls or leaves [0, T], all results are NaN and all gradients 0. Without it N is B.
  std::optional<TensorView> cu_seqlens{};
  std::optional<TensorView> initial_state{};  ///< [N, HV, ...]. By default 0.
  std::optional<StateLayout> state_layout{};  ///< Required when a state goes in or out.
  std::optional<double> scale{};              ///< By default K^-1/2.
  bool l2norm = true;
};

struct ChunkedRuleOutputs {
  MutableTensorView out;                     ///< [B, T, HV, V].
  std::optional<MutableTensorView> state{};  ///< Each sequence's last.
};

/// The gradients that arrive for the outputs.
struct ChunkedRuleUpstream {
  TensorView out;
  std::optional<TensorView> state{};
};

/// Each has the shape of its input.
struct ChunkedRuleGradients {
  MutableTensorView q;
  MutableTensorView k;
  MutableTensorView v;
  std::optional<MutableTensorView> a{};        ///< Or log_decay's.
  std::optional<MutableTensorView> b{};        ///< Or beta's.
  std::optional<MutableTensorView> a_log{};    ///< With `GdnGates` only.
  std::optional<MutableTensorView> dt_bias{};  ///< Likewise.
  std::optional<MutableTensorView> initial_state{};
};

/// Throws DeviceError on any back end but Hopper's, as the others here do.
ARCWELD_API void chunked_delta_rule(const ChunkedRuleProblem& problem, const ChunkedRuleOutputs& outputs,
                                    const Context& context);

/// The parameters' gradients are summed in a fixed order.
ARCWELD_API void chunked_delta_rule_backward(const ChunkedRuleProblem& problem, const ChunkedRuleUpstream& upstream,
                                             const ChunkedRuleGradients& gradients, const Context& context);

/// The workspace that each op needs for the same arguments. Neither reads a tensor's data.
///@{
ARCWELD_API std::size_t chunked_delta_rule_workspace_bytes(const ChunkedRuleProblem& problem,
                                                           const ChunkedRuleOutputs& outputs, const Context& context);
ARCWELD_API std::size_t chunked_delta_rule_backward_workspace_bytes(const ChunkedRuleProblem& problem,
                                                                    const ChunkedRuleUpstream& upstream,
                                                                    const ChunkedRuleGradients& gradients,
                                                                    const Context& context);
///@}

}  // namespace arcweld
