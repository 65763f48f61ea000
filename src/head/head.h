// What the head's ops hand to their back ends, once the arguments have been checked.
#pragma once

#include <functional>

#include "core/arena.h"
#include "core/site.h"
#include "head/head_math.h"
#include "head/kept.h"
#include "head/listed_dz.h"
#include "head/operands.h"
#include "softmax/reduction.h"

namespace arcweld::head {

struct Problem : Operands {
  softmax::Tokens asked;
};

// A loss's reduction over the tokens. Forward's `result` is the loss, and backward's the weight of each token in it.
struct Sum {
  softmax::Reducer reducer{.kind = Reduction::kNone, .live = {}};
  softmax::Partials partials{};
  float* result = nullptr;
};

struct Forward {
  Problem problem;
  Results results;
  softmax::Exchange exchange;
  Kept kept;
  Sum sum{};

  [[nodiscard]] bool suits_hopper() const { return problem.suit_hopper(); }
  [[nodiscard]] bool ends_in_sum() const { return sum.reducer.reduces() && !exchange.only_summarizes; }

  // Takes all that this rank's columns say of a token.
  ARCWELD_INLINE void conclude(int token, const Summary& summary) const {
    if (exchange.only_summarizes) {
      exchange.own[token] = summary;
    } else {
      results.write(token, problem.asked[token], summary);
    }
  }

  // The second call of a sharded forward. Every rank merges in the same order, and so gets the same bits.
  ARCWELD_INLINE void merge_ranks(int token) const {
    const softmax::Token asked = problem.asked[token];
    Summary total;
    for (int64_t rank = 0; rank < exchange.ranks; ++rank) {
      total.merge(exchange.gathered[rank * problem.tokens + token], asked.map);
    }
    results.write(token, asked, total);
  }
};

struct Backward {
  Problem problem;
  Upstream upstream;
  Kept kept;
  Gradients gradients;
  Sum sum{};
  ListedDz listed{};  // If it is given, it takes the place of `upstream`'s slopes.

  [[nodiscard]] bool suits_hopper() const { return problem.suit_hopper() && gradients.suit_hopper(); }

  // Whether `Slopes::plain_dz` will do.
  [[nodiscard]] bool is_plain() const {
    return !problem.asked.map.is_capped() && upstream.entropy.data == nullptr && !upstream.objective.is_smoothed();
  }

  // The class weights from the weight's row `first` on, if dz needs them.
  [[nodiscard]] softmax::ClassWeights column_weights(int first) const {
    const CrossEntropy& objective = upstream.objective;
    return objective.weighs_columns() ? objective.class_weights.from(problem.first_token + first)
                                      : softmax::ClassWeights{};
  }
};

// Some adjacent scores of one token, on the CPU. Tasks that run together never have the same token and part.
struct ScoreRun {
  int token;
  int part;
  int first_id;
  const float* scores;
  int count;
};

// Forward's product on the CPU. It shows every score to `inspect`, if there is one.
void summarize_tokens(const Forward& pass, Arena& arena, const Context& context,
                      const std::function<void(const ScoreRun&)>& inspect = {});

void run_cpu(const Forward& pass, Arena& arena, const Context& context);
void run_cpu(const Backward& pass, Arena& arena, const Context& context);

void run_cuda(const Forward& pass, Arena& arena, const Site& site);
void run_cuda(const Backward& pass, Arena& arena, const Site& site);

void run_hopper(const Forward& pass, Arena& arena, const Site& site);
void run_hopper(const Backward& pass, Arena& arena, const Site& site);

void run_hopper_fp32(const Forward& pass, Arena& arena, const Site& site);
void run_hopper_fp32(const Backward& pass, Arena& arena, const Site& site);

// On the back end that suits it.
template <class Pass>
void run_pass(const Pass& pass, Arena& arena, const Site& site) {
  if constexpr (kHasHopper) {
    if (site.is_hopper() && pass.suits_hopper()) return run_hopper(pass, arena, site);
    if (site.is_hopper() && pass.problem.hidden.dtype == DType::kFloat32) return run_hopper_fp32(pass, arena, site);
  }
  site.run(pass, arena);
}

}  // namespace arcweld::head
