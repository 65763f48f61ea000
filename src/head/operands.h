// A head's tensors and their gradients, once they have been checked. Every objective takes these.
#pragma once

#include "core/rows.h"

namespace arcweld::head {

// Of N, H and V. Tile coordinates are 32-bit, as TMA's are. Offsets are 64-bit.
inline constexpr int64_t kMaxSize = int64_t{1} << 30;

struct Operands {
  Device device;
  int tokens;
  int width;
  int vocab;        // The rows of the weight that aren't a shard's padding.
  int first_token;  // The first of them, in the whole vocabulary.
  Rows hidden;
  Rows weight;
  Rows bias;  // A scalar for each row of the weight. Its data is null if there is no bias.
  bool allows_tf32 = false;

  // The weight's row for a token of the whole vocabulary, or -1 if another rank has it.
  [[nodiscard]] ARCWELD_INLINE int column_of(int token) const {
    return token >= first_token && token - first_token < vocab ? token - first_token : -1;
  }

  // The weight is never copied, so TMA must be able to address it where it lies.
  [[nodiscard]] bool suit_hopper() const {
    const bool is_empty = tokens == 0 || width == 0 || vocab == 0;
    return !is_empty && size_of(weight.dtype) == 2 && width % 8 == 0 && weight.is_vectorizable() &&
           weight.offset(1) >= weight.width;
  }
};

// Contiguous, and in its input's type or in fp32.
struct Gradient {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  [[nodiscard]] ARCWELD_INLINE bool is_wanted() const { return data != nullptr; }
};

struct Gradients {
  Gradient hidden;
  Gradient weight;
  Gradient bias;
  bool accumulate = false;  // Whether the weight's and the bias's are fp32 totals to add to.

  [[nodiscard]] bool suit_hopper() const { return is_aligned(weight.data, 16); }

  // Calls `zero(memory, bytes)` on the gradients of a shard's padding.
  template <class Zero>
  void zero_padding(const Operands& operands, const Zero& zero) const {
    const auto zero_rows = [&](const Gradient& gradient, int64_t width) {
      if (!gradient.is_wanted() || accumulate) return;
      const int64_t row_bytes = width * size_of(gradient.dtype);
      zero(static_cast<std::byte*>(gradient.data) + operands.vocab * row_bytes,
           (operands.weight.count - operands.vocab) * row_bytes);
    };
    zero_rows(weight, operands.width);
    zero_rows(bias, 1);
  }
};

}  // namespace arcweld::head
