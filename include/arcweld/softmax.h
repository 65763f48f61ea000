// What the head and the losses share: how logits become a distribution, and what is asked of it.
//
//   u = logit_scale * logits
//   z = (softcap ? softcap * tanh(u / softcap) : u) / temperature
//   lse = log sum exp z        logp = z[target] - lse        entropy = -sum p log p
//
// A logit of -inf bans its token, under a soft cap too.
#pragma once

#include <cstdint>
#include <optional>

#include "arcweld/tensor.h"

namespace arcweld {

struct LogitOptions {
  double temperature = 1.0;         ///< Positive.
  double logit_scale = 1.0;         ///< Positive.
  std::optional<double> softcap{};  ///< Positive.
  /// A token with this target gives 0 and adds nothing to any gradient, whatever its inputs hold.
  std::int64_t ignore_index = -100;
  /// [...], float32: a further temperature for each token. One that isn't positive throws ValueError on the CPU, and
  /// acts as a bad target does on a GPU.
  std::optional<TensorView> temperatures{};
};

/// Each is [...], and contiguous. One that is left out costs nothing.
struct TokenStats {
  MutableTensorView logp;                      ///< float32.
  std::optional<MutableTensorView> lse{};      ///< float32.
  std::optional<MutableTensorView> entropy{};  ///< float32.
  std::optional<MutableTensorView> argmax{};   ///< int64: the lowest index on ties, and -1 for an ignored token.
};

/// The gradients that arrive for `TokenStats`. Each is [...] and float32, and one that is left out is 0.
struct TokenStatsGradients {
  std::optional<TensorView> logp{};
  std::optional<TensorView> lse{};
  std::optional<TensorView> entropy{};  ///< Only if forward gave the entropy.
};

struct CrossEntropyOptions {
  double label_smoothing = 0;  ///< In [0, 1]. It spreads over the tokens that aren't banned.
  double z_loss = 0;           ///< The weight of lse^2.
  /// [V], float32, and under a shard the whole vocabulary's. It weighs each token's log-prob, and the target's also
  /// weighs lse^2. By default a mean then divides by the sum of the targets' weights.
  std::optional<TensorView> class_weight{};
};

/// Says that an op's V columns are tokens [start, start + V) of a vocabulary that several ranks share. Those from
/// `vocab_size` on are padding, and banned. Targets count from the whole vocabulary's start.
struct VocabRange {
  std::int64_t start;
  std::int64_t vocab_size;
};

/// A sharded forward is two calls, round the caller's all-gather. The first has only `own`, and writes nothing else.
/// The second has only `gathered`, and writes the results. What the floats mean is private.
struct VocabShard {
  static constexpr int kSummaryFloats = 8;

  VocabRange range;
  std::optional<MutableTensorView> own{};  ///< [tokens, kSummaryFloats], float32, contiguous, aligned to 16 bytes.
  std::optional<TensorView> gathered{};    ///< Every rank's `own`: [ranks, tokens, kSummaryFloats], and likewise.
};

}  // namespace arcweld
