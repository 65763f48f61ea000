// The arguments that the head's ops with a target share.
#pragma once

#include "shared.h"

namespace arcweld::binding {

inline HeadInputs head_inputs(const Call& call) {
  return {.hidden = call.tensor("hidden"),
          .weight = call.tensor("weight"),
          .target = call.tensor("target"),
          .bias = call.optional_tensor("bias"),
          .allow_tf32 = call.flag("allow_tf32")};
}

inline HeadState head_state(const Call& call, const std::optional<VocabShard>& shard) {
  HeadState state{.saved = call.tensor("saved"), .shard = shard};
  if (call.has("kept_logits")) state.kept = {.logits = call.tensor("kept_logits"), .notes = call.tensor("kept_notes")};
  return state;
}

inline HeadState head_backward_state(const Call& call) {
  const std::optional<VocabRange> range = vocab_range(call);
  return head_state(call, range ? std::optional(VocabShard{.range = *range}) : std::nullopt);
}

}  // namespace arcweld::binding
