// What `block_topk` and `block_topk_pages` hand to their back ends, once the arguments have been checked.
#pragma once

#include "arcweld/tensor.h"
#include "core/indices.h"
#include "core/site.h"
#include "decode/topk_math.h"

namespace arcweld::topk {

// A GPU keeps a row's selection in shared memory, and ids as floats.
inline constexpr int kMaxWidth = 1 << 24;

// [heads, sequences, columns]
template <class T>
using Lines = Strided<T, 3>;

struct Problem {
  Lines<const void> score;
  Indices seq_lens;
  Blocks blocks;
  int heads;
  int batch;
  int width;
  int k;
  DType dtype;

  // Row `sequence * heads + head` is the unit of work.
  [[nodiscard]] int rows() const { return heads * batch; }
};

struct IdOutput {
  Lines<int> ids;
};

struct PageOutput {
  Lines<int> table;
  Strided<int> lengths;
  Lines<const int> req_to_token;  // Its sequences are the slots, and it has no heads.
  Indices slot_ids;
  int64_t requests;
  Pages pages;
};

void run_cpu(const Problem& problem, const IdOutput& output, const Context& context);
void run_cpu(const Problem& problem, const PageOutput& output, const Context& context);

void run_cuda(const Problem& problem, const IdOutput& output, const Site& site);
void run_cuda(const Problem& problem, const PageOutput& output, const Site& site);

}  // namespace arcweld::topk
