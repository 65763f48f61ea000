// The reduction over rows that every loss shares: which rows count, what each weighs, and their sum.
#pragma once

#include <optional>

#include "arcweld/reduction.h"
#include "core/arena.h"
#include "core/checks.h"
#include "core/rows.h"
#include "softmax/class_weights.h"

namespace arcweld::gpu {
class Stream;
}

namespace arcweld::softmax {

// The rows that aren't masked. It compares bits, so that one kernel serves targets and masks of every type.
struct LiveRows {
  static LiveRows of_targets(const Rows& target, int64_t ignore_index);
  static LiveRows of_mask(const Rows& mask);
  static LiveRows all(int64_t count) { return {.flags = {.count = count}}; }

  [[nodiscard]] ARCWELD_INLINE int64_t count() const { return flags.count; }
  [[nodiscard]] ARCWELD_INLINE bool operator[](int64_t row) const { return is_live(load(row)); }

  // The two halves of `operator[]`, for a thread that starts several loads before it waits for one.
  [[nodiscard]] ARCWELD_INLINE uint64_t load(int64_t row) const {
    const int64_t at = flags.offset(row);
    if (flag_bytes == 8) return static_cast<const uint64_t*>(flags.data)[at];
    if (flag_bytes == 4) return static_cast<const uint32_t*>(flags.data)[at];
    if (flag_bytes == 2) return static_cast<const std::uint16_t*>(flags.data)[at];
    return flag_bytes == 1 ? static_cast<const std::uint8_t*>(flags.data)[at] : 1;
  }
  [[nodiscard]] ARCWELD_INLINE bool is_live(uint64_t bits) const { return (bits & significant) != masked; }

  Rows flags;
  int flag_bytes = 0;  // 0 if every row is live.
  uint64_t significant = ~uint64_t{0};
  uint64_t masked = 0;
};

struct Reducer {
  Reduction kind;
  LiveRows live;
  float fixed_weight = 1;
  const void* divisor = nullptr;  // A scalar on the loss's device, or null.
  DType divisor_dtype = DType::kFloat32;
  bool counts_rows = false;      // Whether the weight depends on how many rows are live.
  ClassWeights class_weights{};  // If they are given, `live` is of targets, and a row counts as its target's weight.

  [[nodiscard]] ARCWELD_INLINE bool reduces() const { return kind != Reduction::kNone; }
  // Whether `fixed_weight` is the weight, so that nothing need be launched to find it.
  [[nodiscard]] ARCWELD_INLINE bool has_fixed_weight() const { return divisor == nullptr && !counts_rows; }

  // What a live row with this flag counts as.
  [[nodiscard]] ARCWELD_INLINE double count_of(uint64_t flag) const {
    return class_weights.are_given ? class_weights[static_cast<int64_t>(flag)] : 1.0F;
  }

  // What each row's loss is multiplied by. `live_rows` is the sum of their counts, and matters only if `counts_rows`.
  [[nodiscard]] ARCWELD_INLINE float weight(double live_rows) const {
    if (has_fixed_weight()) return fixed_weight;
    const float by = counts_rows ? static_cast<float>(live_rows) : load_divisor();
    return by == 0 ? 0 : 1 / by;
  }

  [[nodiscard]] ARCWELD_INLINE float load_divisor() const {
    if (divisor_dtype == DType::kInt64) return static_cast<float>(*static_cast<const int64_t*>(divisor));
    if (divisor_dtype == DType::kInt32) return static_cast<float>(*static_cast<const std::int32_t*>(divisor));
    return *static_cast<const float*>(divisor);
  }
};

// In these three, `check` knows the tokens' shape as "...".
LiveRows check_mask(Checks& check, const std::optional<TensorView>& mask, int64_t rows);
Reducer check_reduction(Checks& check, const ReductionOptions& options, const LiveRows& live);
// A loss or its gradient: float32, and [...] or [] as the reduction has it.
Checks::Argument check_loss(Checks& check, std::string_view name, const TensorView& loss, const Reducer& reducer);

// Room for the blocks' shares of one sum on a GPU. Sums on one stream can use the same.
struct Partials {
  static constexpr int kMaxBlocks = 256;
  static constexpr int kMaxTerms = 4;

  static Partials take(Arena& arena) { return {arena.take<double>(int64_t{kMaxBlocks} * kMaxTerms)}; }

  double* data;
};

// The weight of each row, for a loss that writes its gradient in the same pass.
float find_weight(const Reducer& reducer);
void find_weight(const gpu::Stream& stream, const Reducer& reducer, Partials partials, float* weight);

// `*loss` becomes the sum of the live rows' `row_losses`, times the weight, which it finds for itself and also stores
// unless `weight` is null. The sum is in fp64, and its order depends on the number of rows alone.
void reduce_losses(const Reducer& reducer, const float* row_losses, float* loss, float* weight);
void reduce_losses(const gpu::Stream& stream, const Reducer& reducer, Partials partials, const float* row_losses,
                   float* loss, float* weight);

}  // namespace arcweld::softmax
