// The full form of `linear_token_stats`: with the log-probabilities of listed tokens, a sampler's support, the
// likeliest tokens, the mean logit and the collision probability. All that head.h says holds here, and errors name that
// op.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "arcweld/head.h"

namespace arcweld {

/// Each is [..., K], with a K of its own, and int32 or int64. -1 is padding, anywhere in a row. Any other id outside
/// the vocabulary acts as a bad target does.
struct TokenLists {
  static constexpr int kMaxIds = 1 << 20;

  /// The tokens whose log-probabilities are `ids_logp`. They may repeat, or equal the target.
  std::optional<TensorView> ids{};
  /// The set that `logp`, `lse` and `ids_logp` are normalised over. A token outside it gets -inf and no gradient.
  std::optional<TensorView> support{};
};

/// Each is contiguous. Without a result of the whole vocabulary, a support needs no dense product.
struct FullTokenStats {
  static constexpr int kMaxTopK = 256;

  TokenStats tokens;
  std::optional<MutableTensorView> ids_logp{};  ///< float32, in the shape of `ids` and given with it. 0 for padding.
  /// [..., k], int64, with k up to kMaxTopK and V: the likeliest tokens in descending order, the lower id first on
  /// ties.
  std::optional<MutableTensorView> top_ids{};
  std::optional<MutableTensorView> top_logp{};    ///< [..., k], float32, and given with `top_ids`.
  std::optional<MutableTensorView> mean_logit{};  ///< [...], float32: the mean of z.
  std::optional<MutableTensorView> collision{};   ///< [...], float32: log sum p^2.
};

/// Each is float32 and has its result's shape. One that is left out is 0.
struct FullTokenStatsGradients {
  TokenStatsGradients tokens{};
  std::optional<TensorView> ids_logp{};
  std::optional<TensorView> top_logp{};
  std::optional<TensorView> top_ids{};  ///< Forward's result, if it gave one.
};

/// Below, S and K are the sizes of a token's support and ids, and k that of its `top_ids`. Each is 0 if left out.
struct FullHeadState {
  static constexpr int kExtraScores = 4;
  static constexpr int kExtraShardFloats = 12;

  /// What takes the place of `VocabShard::kSummaryFloats`. `listed` is S with a support, and else K.
  static constexpr std::int64_t shard_floats(std::int64_t listed, std::int64_t k) {
    return kExtraShardFloats + (listed + 2 * k + 3) / 4 * 4;
  }

  HeadState head{};  ///< Its kept logits can't be bfloat16.
  /// [..., S + K + k + kExtraScores], float32, contiguous. Backward needs it beside `head.saved`. Its meaning is
  /// private.
  std::optional<MutableTensorView> scores{};
};

ARCWELD_API void linear_token_stats_full(const HeadInputs& inputs, const TokenLists& lists, const LogitOptions& options,
                                         const FullHeadState& state, const FullTokenStats& outputs,
                                         const Context& context);
ARCWELD_API std::size_t linear_token_stats_full_workspace_bytes(const HeadInputs& inputs, const TokenLists& lists,
                                                                const LogitOptions& options, const FullHeadState& state,
                                                                const FullTokenStats& outputs, const Context& context);

/// With a support, no dense product runs unless `upstream` has the entropy's gradient or `top_logp`'s.
ARCWELD_API void linear_token_stats_full_backward(const HeadInputs& inputs, const TokenLists& lists,
                                                  const LogitOptions& options, const FullHeadState& state,
                                                  const FullTokenStatsGradients& upstream,
                                                  const HeadGradients& gradients, const Context& context);
ARCWELD_API std::size_t linear_token_stats_full_backward_workspace_bytes(
    const HeadInputs& inputs, const TokenLists& lists, const LogitOptions& options, const FullHeadState& state,
    const FullTokenStatsGradients& upstream, const HeadGradients& gradients, const Context& context);

}  // namespace arcweld
