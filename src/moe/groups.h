// `ExpertRows` as kernels take it.
#pragma once

#include <algorithm>

#include "arcweld/moe/plan.h"
#include "core/checks.h"

namespace arcweld::moe {

struct RowRange {
  int begin;
  int end;
};

// Whatever the tensors hold, the ranges that it gives lie inside the matrix.
struct Groups {
  // Checks `experts` for a matrix of `rows` rows, and on the CPU its values too. Fixes the size named "E".
  static Groups checked(Checks& checks, const ExpertRows& experts, int64_t rows);

  [[nodiscard]] ARCWELD_INLINE RowRange owned(int expert) const { return clipped(begins[expert], ends[expert]); }

  // The rows that nobody owns just before an expert's. Gap `count` is the one after the last.
  [[nodiscard]] ARCWELD_INLINE RowRange gap(int index) const {
    return clipped(index == 0 ? 0 : ends[index - 1], index == count ? rows : begins[index]);
  }

  [[nodiscard]] ARCWELD_INLINE bool owns(int row) const { return owner(row) >= 0; }

  // -1 for nobody.
  [[nodiscard]] ARCWELD_INLINE int owner(int row) const {
    // Finds the first expert that ends after the row.
    int low = 0;
    for (int high = count; low < high;) {
      const int middle = (low + high) / 2;
      if (ends[middle] <= row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low < count && begins[low] <= row ? low : -1;
  }

  [[nodiscard]] ARCWELD_INLINE RowRange clipped(int begin, int end) const {
    const int first = std::min(std::max(begin, 0), rows);
    return {first, std::min(std::max(end, first), rows)};
  }

  const int* begins;
  const int* ends;
  int count;
  int rows;
};

}  // namespace arcweld::moe
