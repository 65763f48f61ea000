// What the rotary ops hand to their back ends.
#pragma once

#include "core/site.h"
#include "core/strided.h"

namespace arcweld::rope {

inline constexpr int kMaxTokens = 1 << 30;
inline constexpr int kMaxTokenSize = 1 << 24;  // Elements, over all heads.

// An axis whose size is 1 has stride 0 too.
using Operand = HeadVectors;

struct Problem {
  // The row of the tables that a token asks for, which they may not have.
  [[nodiscard]] ARCWELD_INLINE int64_t position(int batch, int index) const {
    if (positions.data == nullptr) return index;
    return positions.dtype == DType::kInt32 ? *positions.at<const std::int32_t>(batch, index)
                                            : *positions.at<const int64_t>(batch, index);
  }
  [[nodiscard]] ARCWELD_INLINE bool has_row(int64_t position) const { return position >= 0 && position < table_rows; }

  [[nodiscard]] ARCWELD_INLINE bool is_in_place() const { return x.data == out.data; }

  Operand x;
  Operand out;
  Operand cos;
  Operand sin;
  Operand positions;
  int64_t table_rows;
  int tokens;  // B * S
  int length;  // S
  int heads;
  int width;  // D
  int pairs;  // R/2
  bool is_interleaved;
  bool is_backward;  // Negates `sin`.
};

// The problem isn't empty. On the CPU its positions are all good.
void run_cpu(const Problem& problem, const Context& context);
void run_cuda(const Problem& problem, const Site& site);

}  // namespace arcweld::rope
