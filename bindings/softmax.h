// The arguments that the head and the losses share.
#pragma once

#include "arcweld/softmax.h"
#include "convert.h"

namespace arcweld::binding {

// `vocab_size` is given only with a shard.
inline std::optional<VocabRange> to_range(std::int64_t start, std::optional<std::int64_t> vocab_size) {
  return vocab_size ? std::optional(VocabRange{start, *vocab_size}) : std::nullopt;
}

inline std::optional<VocabShard> to_shard(const Arguments& args, const std::optional<VocabRange>& range,
                                          const OptionalTensor& own, const OptionalTensor& gathered) {
  if (!range) return std::nullopt;
  return VocabShard{*range, args.view("shard.own", own), args.view("shard.gathered", gathered)};
}

}  // namespace arcweld::binding
