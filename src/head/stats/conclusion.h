// From the ranks' records of a token to its results, for every back end. Every rank merges in the same order.
#pragma once

#include "head/stats/stats.h"

namespace arcweld::head {

// For a team.
class Conclusion {
 public:
  ARCWELD_INLINE Conclusion(const FullForward& pass, int token)
      : pass_(pass),
        lists_(pass.lists),
        token_(token),
        asked_(pass.dense.problem.asked[token]),
        scores_(pass.saved.scores(token)) {}

  ARCWELD_INLINE void write() {
    merge_ranks();
    if (is_first_member()) pass_.dense.results.write(token_, asked_, summary_);
    if (asked_.target < 0) return write_blanks();

    find_normalizers();
    if (lists_.has_support) normalize_support();
    write_ids();
    write_top();
    if (!is_first_member()) return;
    if (!lists_.has_support) scores_[lists_.target_slot()] = summary_.target_score;
    if (pass_.collision != nullptr) pass_.collision[token_] = fmaf(-2 * kLn2, leader_.log2_sum, logf(tail_.squares));
    pass_.saved.header(token_) = {support_.max, support_.log2_sum, leader_.log2_sum};
  }

 private:
  ARCWELD_INLINE static bool is_first_member() { return team::member() == 0; }

  ARCWELD_INLINE void merge_ranks() {
    const Records& records = pass_.records;
    summary_ = records.summaries()[token_];
    tail_ = records.tails()[token_];
    for (int rank = 1; rank < records.ranks; ++rank) {
      summary_.merge(records.of_rank(rank).summaries()[token_], asked_.map);
      tail_.merge(records.of_rank(rank).tails()[token_], asked_.map);
    }
    team::for_each(lists_.slots(), [&](int slot) {
      float score = -kInfinity;
      for (int rank = 0; rank < records.ranks && slot < lists_.scored_slots() && score == -kInfinity; ++rank) {
        score = records.of_rank(rank).scores(token_)[slot];
      }
      scores_[slot] = score;
    });
    team::sync();
  }

  ARCWELD_INLINE void write_blanks() const {
    const float blank = asked_.target == softmax::Token::kBad ? kNaN : 0;
    team::for_each(ids(), [&](int index) { pass_.ids_logp[int64_t{token_} * ids() + index] = blank; });
    team::for_each(lists_.top_k(), [&](int place) { write_top_entry(place, kPadding, blank); });
    if (!is_first_member()) return;
    if (pass_.support_logp != nullptr) pass_.support_logp[token_] = blank;
    if (pass_.support_lse != nullptr) pass_.support_lse[token_] = blank;
    if (pass_.collision != nullptr) pass_.collision[token_] = blank;
    pass_.saved.header(token_) = {};
  }

  // A leading target has its accuracy already. Any other token that has most of the probability gets it from the tail.
  ARCWELD_INLINE void find_normalizers() {
    leader_ = whole_ = softmax::WholeRow::of(summary_, asked_.target, asked_.map).distribution.normalizer;
    tail_.merge(Tail::of(summary_.target_score), asked_.map);
    const bool has_leader = pass_.inspects() && tail_.rest >= 0 && tail_.rest < 0.5F && !std::isnan(whole_.log2_sum);
    if (has_leader && summary_.target_score != whole_.max) leader_.log2_sum = log1pf(tail_.rest) * kLog2E;
  }

  [[nodiscard]] ARCWELD_INLINE float whole_logp(float score) const {
    const Normalizer normalizer = score == whole_.max ? leader_ : whole_;
    return normalizer.log_probability(score, asked_.map);
  }

  // The maximum's own 1 stays out of the sum, so that a nearly certain token keeps its relative accuracy.
  ARCWELD_INLINE void normalize_support() {
    const SortedList support = pass_.sorted[token_];
    float max = kLowest;
    team::for_each(support.size, [&](int index) { max = fmaxf(max, scores_[support.entries[index].slot]); });
    max = team::max(max);
    double below = 0;
    double ties = 0;
    team::for_each(support.size, [&](int index) {
      if (!support.is_first_of_its_id(index)) return;
      const float score = scores_[support.entries[index].slot];
      ties += score == max ? 1 : 0;
      below += score == max ? 0 : asked_.map.exp_below(score, max);
    });
    const auto rest = static_cast<float>(team::sum(below) + fmax(team::sum(ties) - 1, 0.0));
    support_ = {max, log1pf(rest) * kLog2E};

    if (!is_first_member()) return;
    const float score = scores_[lists_.target_slot()] = score_in_support(asked_.target);
    pass_.support_logp[token_] = support_.log_probability(score, asked_.map);
    if (pass_.support_lse != nullptr) pass_.support_lse[token_] = Distribution{support_}.lse(asked_.map);
  }

  [[nodiscard]] ARCWELD_INLINE float score_in_support(int id) const {
    const SortedList support = pass_.sorted[token_];
    const int index = support.lower_bound(id);
    return index < support.size && support.entries[index].id == id ? scores_[support.entries[index].slot] : -kInfinity;
  }

  [[nodiscard]] ARCWELD_INLINE int ids() const { return static_cast<int>(lists_.ids.width); }

  ARCWELD_INLINE void write_ids() const {
    team::for_each(ids(), [&](int index) {
      const int slot = lists_.ids_slot() + index;
      const auto id = static_cast<int>(lists_.id(token_, asked_.target, slot));
      if (lists_.has_support) scores_[slot] = score_in_support(id);
      const float score = scores_[slot];
      const float logp = lists_.has_support ? support_.log_probability(score, asked_.map) : whole_logp(score);
      pass_.ids_logp[int64_t{token_} * ids() + index] = id == kPadding ? 0 : logp;
    });
  }

  // A key's place is the number of keys above it, on all ranks. A row with a NaN has no order.
  ARCWELD_INLINE void write_top() const {
    const Records& records = pass_.records;
    const int k = lists_.top_k();
    team::for_each(k, [&](int place) { write_top_entry(place, kPadding, kNaN); });
    team::sync();
    if (std::isnan(whole_.log2_sum)) return;
    team::for_each(records.ranks * k, [&](int index) {
      const topk::Key key = records.of_rank(index / k).top(token_)[index % k];
      int place = index % k;
      for (int rank = 0; rank < records.ranks; ++rank) {
        if (rank != index / k) place += count_above(records.of_rank(rank).top(token_), k, key);
      }
      if (key == 0 || place >= k) return;
      const float score = scores_[lists_.top_slot() + place] = topk::to_score(topk::level_of(key));
      write_top_entry(place, topk::id_of(key), whole_logp(score));
    });
  }

  ARCWELD_INLINE static int count_above(const topk::Key* descending, int size, topk::Key key) {
    return partition_point(size, [&](int index) { return descending[index] > key; });
  }

  ARCWELD_INLINE void write_top_entry(int place, int id, float logp) const {
    const int64_t at = int64_t{token_} * lists_.top_k() + place;
    pass_.top_ids[at] = id;
    pass_.top_logp[at] = logp;
  }

  const FullForward& pass_;
  const IdLists& lists_;
  int token_;
  softmax::Token asked_;
  float* scores_;
  Summary summary_;
  Tail tail_;
  Normalizer whole_;
  Normalizer leader_;
  Normalizer support_;
};

}  // namespace arcweld::head
