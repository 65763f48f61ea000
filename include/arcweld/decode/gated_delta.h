// The gated delta rule's recurrent step. For each token and value head, in fp32, with a state S of shape K x V:
//
//   if l2norm:  q /= sqrt(sum q^2 + 1e-6), and k likewise
//   S *= exp(log_decay);   S += k (x) beta * (v - S^T k);   out = scale * S^T q
//
// Value head j uses query and key head j / (HV / H). Every tensor may have any strides, though one that is written
// can't have a stride of 0. K is at most 256, V at most 1024, B and T at most 2^30, and N * HV at most 2^24.
//
// T tokens in one call give the bits of T calls, and a sequence's bits don't depend on the others in the call.
#pragma once

#include <cstdint>
#include <optional>

#include "arcweld/context.h"
#include "arcweld/export.h"
#include "arcweld/tensor.h"

namespace arcweld {

/// The order of a state's last two dimensions. K = V hides a mix-up, so there is no default.
enum class StateLayout : std::uint8_t { kKeyValue, kValueKey };

/// q, k and v may each be bfloat16, float16 or float32. Indices are int32 or int64.
struct DeltaRuleInputs {
  TensorView q;  ///< [B, T, H, K].
  TensorView k;  ///< [B, T, H, K].
  TensorView v;  ///< [B, T, HV, V].
  /// [N]: each sequence's slot in the pool. By default sequence n has slot n. Live sequences must not share one.
  std::optional<TensorView> slots{};
  /// [N + 1]. With it B is 1, and sequence n is tokens [cu_seqlens[n], cu_seqlens[n + 1]). Without it N is B.
  std::optional<TensorView> cu_seqlens{};
};

/// Gates that the caller has worked out. Each may be of any of the three float types.
struct DeltaRuleGates {
  TensorView log_decay;  ///< [B, T, HV].
  TensorView beta;       ///< [B, T, HV].
};

/// log_decay = -exp(A_log) * softplus(a + dt_bias), and beta = sigmoid(b). Each may be of any of the three float types.
struct GdnGates {
  TensorView a;                      ///< [B, T, HV].
  TensorView b;                      ///< [B, T, HV].
  TensorView a_log;                  ///< [HV].
  TensorView dt_bias;                ///< [HV].
  double softplus_beta = 1.0;        ///< Positive. softplus(x) = log(1 + exp(softplus_beta * x)) / softplus_beta,
  double softplus_threshold = 20.0;  ///< or x where softplus_beta * x is above this.
};

struct DeltaRuleOptions {
  std::optional<double> scale{};  ///< By default K^-1/2.
  bool l2norm = true;
  /// A sequence with this slot, or a negative one, is padding: its output is 0, and no state is touched.
  std::int64_t pad_slot = -1;
  /// False leaves the pool as it is.
  bool update_state = true;
};

struct DeltaRuleOutputs {
  MutableTensorView out;  ///< [B, T, HV, V], of v's type. A token that is in no sequence gets 0.
  /// The pool, read and updated in place: [slots, HV, K, V] or [slots, HV, V, K]. It is float32, or of 16 bits and
  /// then rounded after each token.
  MutableTensorView state;
  /// [N, steps, HV, ...], in the pool's type and layout: the state after each of a sequence's first `steps` tokens.
  /// Entries for which there is no such token are left as they are.
  std::optional<MutableTensorView> step_states{};
};

/// Advances each sequence's state by its tokens.
///
/// On the CPU, a slot past the pool's end, a shared slot, or cu_seqlens that fall or leave [0, T] throw IndexError. On
/// a GPU, a sequence whose slot or bounds are out of range gets NaN and touches no state.
ARCWELD_API void gated_delta_rule(const DeltaRuleInputs& inputs, const DeltaRuleGates& gates, StateLayout state_layout,
                                  const DeltaRuleOptions& options, const DeltaRuleOutputs& outputs,
                                  const Context& context);

/// `gated_delta_rule` with the gates of Qwen3-Next and Qwen3.5 worked out in the same launch.
ARCWELD_API void gdn_decode(const DeltaRuleInputs& inputs, const GdnGates& gates, StateLayout state_layout,
                            const DeltaRuleOptions& options, const DeltaRuleOutputs& outputs, const Context& context);

}  // namespace arcweld
