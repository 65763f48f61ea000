// What `linear_logp` hands to its back ends, once the arguments have been checked.
#pragma once

#include "arcweld/context.h"
#include "core/arena.h"
#include "core/rows.h"
#include "head/linear_logp_math.h"

namespace arcweld::head {

struct Problem {
  Device device;
  int tokens;
  int width;
  int vocab;
  Rows hidden;
  Rows weight;
  Rows target;
  Rows bias;  // A scalar for each row of the weight. Its data is null if there is no bias.
  int64_t ignore_index;
  ScoreMap map;
};

struct Forward {
  Problem problem;
  float* logp;
  Normalizer* normalizers;  // May be null.
};

// A gradient that nobody needs is null.
struct Backward {
  Problem problem;
  const Normalizer* normalizers;
  Rows grad_logp;
  void* grad_hidden;
  void* grad_weight;
  void* grad_bias;
};

void run_cpu(const Forward& pass, Arena& arena, const Context& context);
void run_cpu(const Backward& pass, Arena& arena, const Context& context);

void run_portable(const Forward& pass, Arena& arena, const Context& context);
void run_portable(const Backward& pass, Arena& arena, const Context& context);

void run_hopper(const Forward& pass, Arena& arena, const Context& context);
void run_hopper(const Backward& pass, Arena& arena, const Context& context);

}  // namespace arcweld::head
