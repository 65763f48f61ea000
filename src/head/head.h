// What the head's ops hand to their back ends, once the arguments have been checked.
#pragma once

#include "core/arena.h"
#include "core/rows.h"
#include "core/site.h"
#include "head/head_math.h"
#include "softmax/reduction.h"

namespace arcweld::head {

struct Problem {
  Device device;
  int tokens;
  int width;
  int vocab;        // The rows of the weight that aren't a shard's padding.
  int first_token;  // The first of them, in the whole vocabulary.
  Rows hidden;
  Rows weight;
  Rows bias;  // A scalar for each row of the weight. Its data is null if there is no bias.
  softmax::Tokens asked;

  // The weight's row for a target, or -1 if another rank has it.
  [[nodiscard]] ARCWELD_INLINE int column_of(int target) const {
    return target >= first_token && target - first_token < vocab ? target - first_token : -1;
  }
};

// The two buffers of `KeptLogits`. Null if backward is to recompute.
struct KeptBuffers {
  void* logits = nullptr;
  float* notes = nullptr;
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
  KeptBuffers kept;
  Sum sum{};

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

// A gradient that nobody needs is null.
struct Backward {
  Problem problem;
  Upstream upstream;
  KeptBuffers kept;
  void* grad_hidden;
  DType grad_hidden_dtype;
  void* grad_weight;
  void* grad_bias;
  Sum sum{};

  // Whether `Slopes::plain_dz` will do.
  [[nodiscard]] bool is_plain() const {
    return !problem.asked.map.is_capped() && upstream.entropy.data == nullptr && upstream.objective.smoothing == 0;
  }

  // Calls `zero(memory, bytes)` on the gradients of a shard's padding.
  template <class Zero>
  void zero_padding(const Zero& zero) const {
    const auto zero_rows = [&](void* gradient, int64_t row_bytes) {
      if (gradient == nullptr) return;
      zero(static_cast<std::byte*>(gradient) + problem.vocab * row_bytes,
           (problem.weight.count - problem.vocab) * row_bytes);
    };
    zero_rows(grad_weight, problem.width * size_of(problem.weight.dtype));
    zero_rows(grad_bias, size_of(problem.bias.dtype));
  }
};

void run_cpu(const Forward& pass, Arena& arena, const Context& context);
void run_cpu(const Backward& pass, Arena& arena, const Context& context);

void run_cuda(const Forward& pass, Arena& arena, const Site& site);
void run_cuda(const Backward& pass, Arena& arena, const Site& site);

void run_hopper(const Forward& pass, Arena& arena, const Site& site);
void run_hopper(const Backward& pass, Arena& arena, const Site& site);

}  // namespace arcweld::head
