// The checks that the head and the losses share.
#pragma once

#include "arcweld/softmax.h"
#include "core/checks.h"
#include "softmax/class_weights.h"
#include "softmax/jsd.h"
#include "softmax/math.h"
#include "softmax/tokens.h"

namespace arcweld::softmax {

ScoreMap check_logit_options(const Checks& check, const LogitOptions& options);

CrossEntropy check_cross_entropy_options(const Checks& check, const CrossEntropyOptions& options);

ClassWeights check_class_weight(Checks& check, const std::optional<TensorView>& class_weight, int vocab);

// The teacher's temperature, given the student's.
double check_teacher_temperature(const Checks& check, std::optional<double> teacher_temperature, double temperature);

Mixture check_beta(const Checks& check, double beta);

// The part of the vocabulary that `columns` local columns are: all of it, without a shard.
Span check_span(const Checks& check, const std::optional<VocabRange>& shard, int64_t columns);

// An op that `gathers_twice` has a call between the two that both merges and summarizes.
Exchange check_exchange(Checks& check, const std::optional<VocabShard>& shard, int64_t tokens,
                        bool gathers_twice = false, int floats = VocabShard::kSummaryFloats);

// `check` knows the tokens' shape as "...".
Tokens check_tokens(Checks& check, const TensorView& target, const LogitOptions& options, int64_t vocab);

}  // namespace arcweld::softmax
