// Turns a token's q, k, v and gates, of any type and strides, into fp32 in shared memory.
#pragma once

#include "cuda/pack.cuh"
#include "cuda/pending_float.cuh"
#include "cuda/reduce.cuh"
#include "linear_attention/gated_delta.h"

namespace arcweld::delta {

// One token of one head. `v` is the block's part of it. Elements past the ends are 0.
template <int kKeys>
struct alignas(16) Token {
  float k[kKeys];
  float q[kKeys];
  float v[kKeys];
  Gates gates;
};

inline constexpr int kReaderWarps = 4;

// A block's first four warps own k, q, v and the gates: one warp alone would take longer than the state takes to
// arrive. Lane i of the first three owns elements i, i + 32, and so on. Lanes 0 to 3 of the last own a, b, A_log and
// dt_bias.
template <int kKeys>
class TokenReader {
 public:
  ARCWELD_DEVICE TokenReader(const Problem& problem, int batch, int key_head, int head, int first_value, int values)
      : problem_(problem), warp_(gpu::warp_index()) {
    const int lane = gpu::lane_index();
    const bool is_key_sized = warp_ < kInputV;
    const Operand& operand = problem.inputs[warp_ < kGateWarp ? warp_ : kGateWarp + lane % 4];
    const int first_column = is_key_sized ? lane : first_value + lane;
    const int gates = problem.has_raw_gates ? 4 : 2;
    const int others = warp_ == kInputV ? values : gates;
    first_ = gpu::computed_here(operand.address(batch, 0, is_key_sized ? key_head : head, first_column));
    token_bytes_ = gpu::computed_here(operand.strides[kTokenAxis] * operand.element_bytes);
    round_bytes_ = gpu::computed_here(operand.column_stride() * operand.element_bytes * gpu::kWarpSize);
    remaining_ = (is_key_sized ? problem.key_size : others) - lane;
    dtype_ = operand.dtype;
  }

  ARCWELD_DEVICE void prefetch_first() const {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (i * gpu::kWarpSize < remaining_) gpu::prefetch_line(first_ + i * round_bytes_);
    }
  }

  ARCWELD_DEVICE void read(int index, Token<kKeys>& token) const {
    float elements[kRounds];
    load(index, elements);
    if (warp_ == kGateWarp) return write_gates(elements[0], token.gates);
    if (warp_ == kInputV) return write_vector(elements, 1, token.v);
    const float norm = problem_.l2norm ? inverse_norm(sum_of_squares(elements)) : 1;
    write_vector(elements, warp_ == kInputQ ? norm * problem_.scale : norm, warp_ == kInputQ ? token.q : token.k);
  }

 private:
  static constexpr int kRounds = kKeys / gpu::kWarpSize;
  static constexpr int kGateWarp = kInputA;

  ARCWELD_DEVICE void load(int index, float (&elements)[kRounds]) const {
    const std::byte* address = first_ + index * token_bytes_;
    gpu::PendingFloat loads[kRounds];
#pragma unroll
    for (int i = 0; i < kRounds; ++i, address += round_bytes_) {
      loads[i] = {address, dtype_, i * gpu::kWarpSize < remaining_};
    }
#pragma unroll
    for (int i = 0; i < kRounds; ++i) elements[i] = loads[i].get();
  }

  ARCWELD_DEVICE static float sum_of_squares(const float (&elements)[kRounds]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) sum = fmaf(elements[i], elements[i], sum);
    return gpu::warp_sum(sum);
  }

  ARCWELD_DEVICE static void write_vector(const float (&elements)[kRounds], float factor, float* vector) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) vector[i * gpu::kWarpSize + gpu::lane_index()] = elements[i] * factor;
  }

  ARCWELD_DEVICE void write_gates(float own, Gates& gates) const {
    const auto input = [&](Input which) { return __shfl_sync(gpu::kAllLanes, own, which - kInputA); };
    const Gates result = problem_.gates(input(kInputA), input(kInputB), input(kInputALog), input(kInputDtBias));
    if (gpu::lane_index() == 0) gates = result;
  }

  const Problem& problem_;
  int warp_;
  const std::byte* first_;
  int64_t token_bytes_;
  int64_t round_bytes_;
  int remaining_;  // Elements from this lane's first to the vector's end.
  DType dtype_;
};

}  // namespace arcweld::delta
