// What `block_topk` and `block_topk_pages` hand to their back ends, once the arguments have been checked.
#pragma once

#include "arcweld/context.h"
#include "arcweld/tensor.h"
#include "decode/indices.h"
#include "decode/topk_math.h"

namespace arcweld::topk {

// A GPU keeps a row's selection in shared memory, and ids as floats.
inline constexpr int kMaxK = 8192;
inline constexpr int kMaxWidth = 1 << 24;

// Views far smaller than `Rows`: each cache line of a kernel's parameters is a miss on its critical path.
template <class T>
struct Line {
  T* data;
  int64_t stride;

  ARCWELD_INLINE T& operator[](int64_t index) const { return data[index * stride]; }
};

// A line for each head and sequence.
template <class T>
struct Lines {
  T* data;
  int64_t head_stride;
  int64_t sequence_stride;
  int64_t stride;

  [[nodiscard]] ARCWELD_INLINE int64_t offset(int head, int64_t sequence) const {
    return head * head_stride + sequence * sequence_stride;
  }

  template <class Element = T>
  [[nodiscard]] ARCWELD_INLINE Line<Element> at(int head, int64_t sequence) const {
    return {static_cast<Element*>(data) + offset(head, sequence), stride};
  }
};

struct Problem {
  Lines<const void> score;
  Indices seq_lens;
  Blocks blocks;
  int heads;
  int batch;
  int width;
  int k;
  DType dtype;
  Device device;

  // Row `sequence * heads + head` is the unit of work.
  [[nodiscard]] int rows() const { return heads * batch; }
};

struct IdOutput {
  Lines<int> ids;
};

struct PageOutput {
  Lines<int> table;
  Line<int> lengths;
  Lines<const int> req_to_token;  // Its sequences are the slots, and it has no heads.
  Indices slot_ids;
  int64_t requests;
  Pages pages;
};

void run_cpu(const Problem& problem, const IdOutput& output, const Context& context);
void run_cpu(const Problem& problem, const PageOutput& output, const Context& context);

void run_cuda(const Problem& problem, const IdOutput& output, const Context& context, bool dependent_launch);
void run_cuda(const Problem& problem, const PageOutput& output, const Context& context, bool dependent_launch);

}  // namespace arcweld::topk
