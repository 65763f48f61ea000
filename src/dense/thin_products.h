// The products of a wide matrix with thin ones, which are all of the adapters' backward.
#pragma once

#include <array>

#include "core/matrix.h"
#include "core/site.h"
#include "core/strided.h"

namespace arcweld::dense {

inline constexpr int kMostAdapters = 3;

// Each adapter's gradient is a block of wide^T * thin, times a scale. With `lora_b` there is also wide * lora_b.
struct ThinProducts {
  using Bits = Matrix<const std::uint16_t>;

  struct Block {
    int first_col = 0;
    int cols = 0;
    int first_rank = 0;
    int rank = 0;
    float scale = 1;
    AnyStrided<2> gradient;  // [col, rank]. Null if it isn't wanted.
  };

  Bits wide;
  Bits thin;
  std::array<Block, kMostAdapters> blocks{};
  Bits lora_b{};
  Matrix<std::uint16_t> grad_xa{};
};

void run_sm90(const ThinProducts& problem, Arena& arena, const Site& site);

}  // namespace arcweld::dense
