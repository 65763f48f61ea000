// The delta rule's two passes: their workspace, and their kernels in order.
#include "linear_attention/chunked/launches.cuh"

namespace arcweld::chunked {
namespace {

Work work_of(const Problem& problem, const Plan& plan, const Records& records) {
  const int tokens = problem.sequences.tokens;
  return {.q = {problem.q, problem.key_heads, tokens},
          .k = {problem.k, problem.key_heads, tokens},
          .v = {problem.v, problem.value_heads, tokens},
          .plan = plan,
          .records = records};
}

}  // namespace

void run_sm90(const Forward& pass, Arena& arena, const Site& site) {
  const Plan plan = Plan::take(arena, pass.sequences);
  const Records records{.value_heads = pass.value_heads,
                        .transitions = arena.take<Transition>(int64_t{plan.most_chunks} * pass.value_heads)};
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  make_plan(stream, pass.sequences, plan, {{pass.out, pass.value_heads, kHeadSize}}, kNaN);
  const Work work = work_of(pass, plan, records);
  prepare(stream, pass, work);
  scan(stream, pass, work);
}

void run_sm90(const Backward& pass, Arena& arena, const Site& site) {
  const Plan plan = Plan::take(arena, pass.sequences);
  const int64_t count = int64_t{plan.most_chunks} * pass.value_heads;
  const Records records{.value_heads = pass.value_heads,
                        .transitions = arena.take<Transition>(count),
                        .solutions = arena.take<Solution>(count),
                        .states = arena.take<StateImage>(count),
                        .grad_states = arena.take<StateImage>(count),
                        .shares = arena.take<float2>(count)};
  if (arena.is_measuring()) return;

  const gpu::Stream stream(site);
  make_plan(stream, pass.sequences, plan,
            {{pass.grad_q, pass.key_heads, kHeadSize},
             {pass.grad_k, pass.key_heads, kHeadSize},
             {pass.grad_v, pass.value_heads, kHeadSize},
             {pass.grad_a, pass.value_heads, 1},
             {pass.grad_b, pass.value_heads, 1}},
            0);
  const Work work = work_of(pass, plan, records);
  const TokenMap grad_out(pass.grad_out, pass.value_heads, pass.sequences.tokens);
  prepare(stream, pass, work);
  scan(stream, pass, work, grad_out);
  differentiate(stream, pass, work, grad_out);
}

}  // namespace arcweld::chunked
