// What the full form of `linear_token_stats` hands to its back ends, once the arguments have been checked.
//
// Forward fills each token's record, from the dense product and from a support's rows of the weight, and concludes from
// the ranks' records. Backward works out dz at the listed tokens, and then multiplies.
#pragma once

#include "head/head.h"
#include "head/stats/id_lists.h"
#include "head/stats/records.h"

namespace arcweld::head {

// What backward needs to know of a token's lists.
struct SavedScores {
  struct Header {
    float support_max = 0;
    float support_log2_sum = 0;
    float leader_log2_sum = 0;  // The whole vocabulary's, with the accuracy that its likeliest token needs.
  };
  static constexpr int kHeaderFloats = sizeof(Header) / sizeof(float);
  static_assert(kHeaderFloats + 1 == FullHeadState::kExtraScores);

  [[nodiscard]] ARCWELD_INLINE Header& header(int token) const { return *reinterpret_cast<Header*>(rows.at(token)); }
  // By slot. That of an id or a target outside the support is -inf.
  [[nodiscard]] ARCWELD_INLINE float* scores(int token) const { return rows.at(token, kHeaderFloats); }

  Matrix<float> rows;
};

struct FullForward {
  // Its results are the whole vocabulary's. Its exchange says which call of a shard this is.
  Forward dense;
  IdLists lists{};
  Records records{};  // The back end takes those of an unsharded call, and `saved` if the caller has none.
  SavedScores saved{};
  float* support_logp = nullptr;
  float* support_lse = nullptr;
  float* ids_logp = nullptr;
  int64_t* top_ids = nullptr;
  float* top_logp = nullptr;
  float* collision = nullptr;
  SortedLists sorted{};

  [[nodiscard]] ARCWELD_INLINE bool picks_ids() const { return !lists.has_support && lists.ids.width > 0; }
  // Whether the dense product has more to leave than its summaries.
  [[nodiscard]] ARCWELD_INLINE bool inspects() const {
    return picks_ids() || lists.top_k() > 0 || collision != nullptr;
  }
  [[nodiscard]] bool needs_product() const {
    const Results& results = dense.results;
    return !lists.has_support || inspects() || results.needs_moment() || results.needs_argmax() ||
           results.needs_total();
  }

  // The dense pass that leaves its summaries in the records.
  [[nodiscard]] Forward summarizing() const {
    Forward pass = dense;
    pass.exchange = {.only_summarizes = true, .own = records.summaries()};
    return pass;
  }
};

struct FullBackward {
  Backward dense;  // With a support, its gradients for `logp` and `lse` are the support's.
  IdLists lists;
  SavedScores saved;
  Rows grad_ids_logp;  // Their data is null if they were left out.
  Rows grad_top_logp;
  bool needs_product;
  SortedLists sorted{};
};

void run_cpu(const FullForward& pass, Arena& arena, const Context& context);
void run_cpu(const FullBackward& pass, Arena& arena, const Context& context);

void run_cuda(const FullForward& checked, Arena& arena, const Site& site);
void run_cuda(const FullBackward& checked, Arena& arena, const Site& site);

}  // namespace arcweld::head
