// From the gradients that arrive for a token's results to its `ListedDz`, for every back end.
//
// A log-prob with the upstream gradient g adds g * ([is its token] - p) to dz. At a listed token those are gathered
// into
//   own * (1 - p) + (lse's gradient - others) * p,
// where `own` is the sum of that token's g, and `others` of the rest. No part of that cancels as p nears 1. There is
// one such sum for the whole vocabulary's p, and one for the support's.
#pragma once

#include "head/stats/stats.h"

namespace arcweld::head {

// For a team.
class Differentiation {
 public:
  ARCWELD_INLINE Differentiation(const FullBackward& pass, int token)
      : pass_(pass),
        lists_(pass.lists),
        token_(token),
        asked_(pass.dense.problem.asked[token]),
        listed_(pass.sorted[token]),
        scores_(pass.saved.scores(token)),
        header_(pass.saved.header(token)),
        whole_(pass.dense.upstream.saved.load(token).distribution()),
        grad_entropy_(read(pass.dense.upstream.entropy)) {}

  ARCWELD_INLINE void write() {
    const ListedDz& out = pass_.dense.listed;
    ListedDz::Row& row = out.rows[token_];
    const float magnitude = asked_.target < 0 ? 0 : sum_upstream();
    if (magnitude == 0) {
      if (team::member() == 0) row = {};
      return;
    }

    const float factor = asked_.map.gradient_factor;
    int terms = 0;
    for (int first = 0; first < listed_.size; first += team::kSize) {
      const int index = first + team::member();
      const bool leads = index < listed_.size && listed_.is_first_of_its_id(index);
      const Own own = leads ? gather(index) : Own{};
      const int column = leads ? pass_.dense.problem.column_of(own.id) : -1;
      const bool is_target = own.id == asked_.target;
      if (is_target) {
        row.slopes = {column, asked_.map.log2_factor, whole_.normalizer, whole_slopes(own).times(factor)};
      }

      const float of_support = support_dz(own);
      const bool is_term = column >= 0 && (own.of_whole != 0 || of_support != 0);
      const int place = team::append(is_term, terms);
      if (!is_term) continue;
      *out.terms.at(token_, place) = {(whole_dz(own) + of_support) * factor, column};
      if (out.excess.data == nullptr) continue;
      const float of_whole = is_target ? 0 : static_cast<float>(own.of_whole) * asked_.map.derivative(own.whole_score);
      *out.excess.at(token_, place) = (of_whole + of_support) * factor;
    }
    if (team::member() > 0) return;
    row.dz_bound = fmaf(fabsf(grad_entropy_), whole_.entropy, magnitude) * factor;
    row.terms = terms;
    row.is_reached = true;
  }

 private:
  // All the slots that name one token.
  struct Own {
    int id = kPadding;
    double of_whole = 0;
    double of_support = 0;
    float whole_score = -kInfinity;
    float support_score = -kInfinity;
  };

  [[nodiscard]] ARCWELD_INLINE float read(const Rows& gradients, int index = 0) const {
    return gradients.data == nullptr ? 0 : gradients.row<float>(token_)[index * gradients.column_stride];
  }

  [[nodiscard]] ARCWELD_INLINE bool is_of_whole(int slot) const {
    return !lists_.has_support || (slot >= lists_.top_slot() && slot < lists_.target_slot());
  }

  [[nodiscard]] ARCWELD_INLINE float upstream(int slot) const {
    if (slot < lists_.ids_slot() || (!is_of_whole(slot) && scores_[slot] == -kInfinity)) return 0;
    if (slot < lists_.top_slot()) return read(pass_.grad_ids_logp, slot - lists_.ids_slot());
    if (slot < lists_.target_slot()) return read(pass_.grad_top_logp, slot - lists_.top_slot());
    return read(pass_.dense.upstream.logp);
  }

  // Returns the sum of the magnitudes of all that arrives.
  ARCWELD_INLINE float sum_upstream() {
    double of_whole = 0;
    double of_support = 0;
    double magnitude = 0;
    team::for_each(listed_.size, [&](int index) {
      const int slot = listed_.entries[index].slot;
      const float gradient = upstream(slot);
      of_whole += is_of_whole(slot) ? gradient : 0;
      of_support += is_of_whole(slot) ? 0 : gradient;
      magnitude += fabsf(gradient);
    });
    const float grad_lse = read(pass_.dense.upstream.lse);
    on_whole_ = (lists_.has_support ? 0 : grad_lse) - team::sum(of_whole);
    on_support_ = (lists_.has_support ? grad_lse : 0) - team::sum(of_support);
    return static_cast<float>(team::sum(magnitude)) + fabsf(grad_lse) + fabsf(grad_entropy_);
  }

  [[nodiscard]] ARCWELD_INLINE Own gather(int first) const {
    Own own{.id = listed_.entries[first].id};
    // The dense product's score is the one that its sums hold. A support's stands in for it.
    own.whole_score = scores_[listed_.entries[first].slot];
    for (int index = first; index < listed_.size && listed_.entries[index].id == own.id; ++index) {
      const int slot = listed_.entries[index].slot;
      if (is_of_whole(slot)) {
        own.of_whole += upstream(slot);
        own.whole_score = scores_[slot];
      } else {
        own.of_support += upstream(slot);
        own.support_score = scores_[slot];
      }
    }
    return own;
  }

  // The row's slopes, with this token in the target's place.
  [[nodiscard]] ARCWELD_INLINE Slopes whole_slopes(const Own& own) const {
    return Slopes::of({static_cast<float>(own.of_whole), static_cast<float>(on_whole_ + own.of_whole), grad_entropy_},
                      whole_);
  }

  // The entropy's part takes the sum that the entropy was made from, whose rounding then cancels.
  [[nodiscard]] ARCWELD_INLINE float whole_dz(const Own& own) const {
    if (!pass_.needs_product) return 0;
    Slopes shared = whole_slopes(own);
    const Slopes alone{.on_target = shared.on_target};
    shared.on_target = 0;
    const Normalizer leader{whole_.normalizer.max, header_.leader_log2_sum};
    return shared.at_target(own.whole_score, whole_.normalizer, asked_.map) +
           alone.at_target(own.whole_score, leader, asked_.map);
  }

  [[nodiscard]] ARCWELD_INLINE float support_dz(const Own& own) const {
    if (own.support_score == -kInfinity) return 0;
    const Slopes slopes{static_cast<float>(own.of_support), static_cast<float>(on_support_ + own.of_support)};
    return slopes.at_target(own.support_score, {header_.support_max, header_.support_log2_sum}, asked_.map);
  }

  const FullBackward& pass_;
  const IdLists& lists_;
  int token_;
  softmax::Token asked_;
  SortedList listed_;
  const float* scores_;
  SavedScores::Header header_;
  Distribution whole_;
  float grad_entropy_;
  // What multiplies p at a token that no gradient arrives for. In fp64, a token's own share can be taken out again.
  double on_whole_ = 0;
  double on_support_ = 0;
};

}  // namespace arcweld::head
