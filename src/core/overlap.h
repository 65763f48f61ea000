// Whether a tensor can be written: its elements must be distinct from each other, and from those still to be read.
//
// The answers are exact, so interleaved slices of one buffer are apart. The question is a knapsack problem, though:
// strides that no slicing produces may be too tangled to decide quickly, and then count as overlapping.
#pragma once

#include <string_view>

#include "arcweld/tensor.h"
#include "core/checks.h"

namespace arcweld {

// Whether two of the tensor's elements have one address.
bool overlaps_itself(const TensorView& tensor);
// Whether the tensors have a byte in common.
bool overlap(const TensorView& first, const TensorView& second);
// Whether each element of one tensor occupies the very bytes of its counterpart in the other.
bool coincide(const TensorView& first, const TensorView& second);

// Each throws ValueError.
void check_writable(const Checks& check, std::string_view name, const TensorView& tensor);
void check_apart(const Checks& check, std::string_view input_name, const TensorView& input,
                 std::string_view output_name, const TensorView& output);
// For an op that reads each element before it writes that element's counterpart.
void check_apart_or_same(const Checks& check, std::string_view input_name, const TensorView& input,
                         std::string_view output_name, const TensorView& output);

}  // namespace arcweld
