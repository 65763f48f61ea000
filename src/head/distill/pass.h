// What `linear_distill_loss` hands to its back ends, once the arguments have been checked.
#pragma once

#include "arcweld/head/distill.h"
#include "core/matrix.h"
#include "core/site.h"
#include "head/distill/objective.h"
#include "head/operands.h"
#include "softmax/reduction.h"
#include "softmax/tokens.h"

namespace arcweld::head::distill {

struct Problem {
  Operands student;
  Operands teacher;
  Objective objective;
  softmax::Reducer reducer;  // It has the mask.
  bool packs_logits;         // Whether those that are kept have 16 bits a side.

  [[nodiscard]] bool suits_hopper() const {
    return student.suit_hopper() && teacher.suit_hopper() && student.weight.dtype == teacher.weight.dtype;
  }
};

// The buffers of `KeptLogits`. The CPU keeps the student's scores and then the teacher's, by token. For a GPU see
// kept.cuh.
struct KeptBuffers {
  static constexpr int kGroup = KeptLogits::kGroup;

  void* logits = nullptr;
  float* notes = nullptr;
  int groups = 0;  // Of each side.

  [[nodiscard]] bool exist() const { return notes != nullptr; }
};

// Where forward leaves what it learns of each token: in the results or, for the other ranks, in the exchange.
struct Results {
  Objective objective;
  softmax::LiveRows live;
  softmax::Exchange exchange;
  Row* saved;
  float* loss;     // For each token.
  float* entropy;  // May be null.

  // Each takes all that this rank's columns say of a token.
  template <class Sums>
  ARCWELD_INLINE void conclude(int token, const Sums& sums) const {
    if (!exchange.only_summarizes) return write(token, sums);
    reinterpret_cast<Message<Sums>*>(exchange.own)[token] = {sums};
  }

  // Every rank merges in the same order, and so gets the same bits.
  template <class Sums>
  ARCWELD_INLINE void merge_ranks(int token) const {
    const auto* gathered = reinterpret_cast<const Message<Sums>*>(exchange.gathered);
    Sums total;
    for (int64_t rank = 0; rank < exchange.ranks; ++rank) {
      objective.merge(total, gathered[rank * live.count() + token].sums[0]);
    }
    write(token, total);
  }

 private:
  template <class Sums>
  struct Message {
    Sums sums[sizeof(softmax::Summary) / sizeof(Sums)];  // The first counts.
  };

  // A masked token has no columns, which gives zeros.
  ARCWELD_INLINE void write(int token, const Summary& whole) const {
    const Row row = objective.row_of(whole);
    saved[token] = row;
    if (entropy != nullptr) entropy[token] = row.entropy;
    if (objective.kind != Kind::kJsd) loss[token] = objective.loss_of(whole);
  }
  ARCWELD_INLINE void write(int token, const MixtureSums& whole) const {
    loss[token] = Objective::add_mixture(saved[token], whole);
  }
};

// A sweep over the vocabulary compares the two sides. JSD then takes a second, which mixes them. Under a shard, each
// sweep ends its call, and the next call starts by merging the ranks.
struct Forward {
  Problem problem;
  KeptBuffers kept;
  Results results;
  softmax::Partials partials{};
  float* reduced_loss = nullptr;

  [[nodiscard]] bool compares() const { return !has_gathered(); }
  [[nodiscard]] bool merges_summaries() const { return has_gathered() && !merges_mixtures(); }
  [[nodiscard]] bool mixes() const { return is_jsd() && has_gathered() == has_own(); }
  [[nodiscard]] bool merges_mixtures() const { return is_jsd() && has_gathered() && !has_own(); }
  [[nodiscard]] bool ends_in_sum() const { return problem.reducer.reduces() && !has_own(); }

  [[nodiscard]] bool multiplies() const { return compares() || (mixes() && !kept.exist()); }
  [[nodiscard]] Detail detail() const { return problem.objective.detail(results.entropy != nullptr); }

 private:
  [[nodiscard]] bool is_jsd() const { return problem.objective.kind == Kind::kJsd; }
  [[nodiscard]] bool has_gathered() const { return results.exchange.ranks > 0; }
  [[nodiscard]] bool has_own() const { return results.exchange.only_summarizes; }
};

// The gradients that arrive, in fp32. One that is left out has null data.
struct Upstream {
  Objective objective;
  const Row* saved;
  Rows loss{};
  Rows entropy{};
  float* loss_weight = nullptr;  // What the reduction multiplies each token's loss by. Null for 1.

  // They are zero for a masked token, and for one that no gradient reaches. Those are skipped, whatever they hold.
  [[nodiscard]] ARCWELD_INLINE Slopes slopes(int token, const softmax::LiveRows& live) const {
    if (!live[token]) return {};
    const auto read = [=](const Rows& each) { return each.data == nullptr ? 0 : *each.row<float>(token); };
    return objective.slopes(saved[token], read(loss) * (loss_weight == nullptr ? 1 : *loss_weight), read(entropy));
  }
};

struct Backward {
  Problem problem;
  KeptBuffers kept;
  Upstream upstream;
  Gradients gradients;
  softmax::Partials partials{};
};

void run_cpu(const Forward& pass, Arena& arena, const Context& context);
void run_cpu(const Backward& pass, Arena& arena, const Context& context);

void run_cuda(const Forward& pass, Arena& arena, const Site& site);
void run_cuda(const Backward& pass, Arena& arena, const Site& site);

void run_hopper(const Forward& pass, Arena& arena, const Site& site);
void run_hopper(const Backward& pass, Arena& arena, const Site& site);

}  // namespace arcweld::head::distill
