#include "softmax/reduction.h"

#include <utility>

#include "softmax/row_sums.h"

namespace arcweld::softmax {

LiveRows LiveRows::of_targets(const Rows& target, int64_t ignore_index) {
  if (target.dtype == DType::kInt64) {
    return {.flags = target, .flag_bytes = 8, .masked = static_cast<uint64_t>(ignore_index)};
  }
  if (!std::in_range<std::int32_t>(ignore_index)) return all(target.count);
  return {.flags = target, .flag_bytes = 4, .masked = static_cast<uint32_t>(ignore_index)};
}

LiveRows LiveRows::of_mask(const Rows& mask) {
  LiveRows live{.flags = mask, .flag_bytes = static_cast<int>(size_of(mask.dtype))};
  // A float's sign doesn't count, so that -0 masks too.
  const bool is_float = live.flag_bytes == 2 || mask.dtype == DType::kFloat32;
  if (is_float) live.significant = live.flag_bytes == 2 ? 0x7FFF : 0x7FFFFFFF;
  return live;
}

LiveRows check_mask(Checks& check, const std::optional<TensorView>& mask, int64_t rows) {
  if (!mask) return LiveRows::all(rows);
  check.tensor("mask", *mask).shape({"..."});
  return LiveRows::of_mask(Rows::of_scalars(*mask));
}

Reducer check_reduction(Checks& check, const ReductionOptions& options, const LiveRows& live) {
  Reducer reducer{.kind = options.kind, .live = live};
  if (options.kind != Reduction::kMean) {
    if (!std::holds_alternative<std::monostate>(options.divisor)) {
      check.fail("divisor needs reduction 'mean', but reduction is '", reducer.reduces() ? "sum" : "none", "'");
    }
  } else if (const auto* number = std::get_if<double>(&options.divisor)) {
    check.positive("divisor", *number);
    reducer.fixed_weight = 1 / check.factor("divisor", *number);
  } else if (const auto* tensor = std::get_if<TensorView>(&options.divisor)) {
    check.tensor("divisor", *tensor).dtype({DType::kFloat32, DType::kInt32, DType::kInt64}).shape({});
    reducer.divisor = tensor->data();
    reducer.divisor_dtype = tensor->dtype();
  } else if (live.flag_bytes > 0) {
    reducer.counts_rows = true;
  } else {
    reducer.fixed_weight = live.count() == 0 ? 0 : 1 / static_cast<float>(live.count());
  }
  return reducer;
}

Checks::Argument check_loss(Checks& check, std::string_view name, const TensorView& loss, const Reducer& reducer) {
  Checks::Argument argument = check.tensor(name, loss).dtype({DType::kFloat32});
  return reducer.reduces() ? argument.shape({}) : argument.shape({"..."});
}

float find_weight(const Reducer& reducer) {
  float weight = 0;
  const WeightSum sum{reducer, &weight};
  sum_rows(sum, sum.rows());
  return weight;
}

void reduce_losses(const Reducer& reducer, const float* row_losses, float* loss, float* weight) {
  sum_rows(LossSum{reducer, row_losses, loss, weight}, reducer.live.count());
}

}  // namespace arcweld::softmax
