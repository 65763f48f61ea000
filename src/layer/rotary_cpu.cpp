// The rotary ops on the CPU. A token's angles are widened once, for all of its heads.
#include <algorithm>
#include <vector>

#include <Eigen/Core>

#include "core/cpu.h"
#include "core/half.h"
#include "layer/rotary.h"
#include "layer/rotary_math.h"

namespace arcweld::rope {
namespace {

// Apart from its loop, in which OpenMP would keep these structs in memory and give up on vectors.
template <class T>
ARCWELD_INLINE void rotate_pair(Strided<const T> x, Strided<T> out, int64_t first, int64_t second, float cos,
                                float sin) {
  const Pair y = rotate({static_cast<float>(x[first]), static_cast<float>(x[second])}, cos, sin);
  out[first] = T(y.first);
  out[second] = T(y.second);
}

// Pair i is the elements `i * step` and `i * step + gap`. `out` may be `x`.
template <class T>
ARCWELD_INLINE void rotate_pairs(Strided<const T> x, Strided<T> out, const float* cos, const float* sin, int64_t pairs,
                                 int64_t step, int64_t gap) {
#pragma omp simd
  for (int64_t i = 0; i < pairs; ++i) rotate_pair(x, out, i * step, i * step + gap, cos[i], sin[i]);
}

template <class T>
ARCWELD_INLINE void rotate_head(const Problem& problem, Strided<const T> x, Strided<T> out, const float* cos,
                                const float* sin) {
  const int64_t pairs = problem.pairs;
  if (problem.is_interleaved) {
    rotate_pairs(x, out, cos, sin, pairs, 2, 1);
  } else {
    rotate_pairs(x, out, cos, sin, pairs, 1, pairs);
  }
  const int64_t end = problem.is_in_place() ? 0 : problem.width;
  for (int64_t column = 2 * pairs; column < end; ++column) out[column] = x[column];
}

template <class T>
ARCWELD_INLINE void rotate_heads(const Problem& problem, int batch, int index, const float* cos, const float* sin) {
  for (int head = 0; head < problem.heads; ++head) {
    const T* x = problem.x.at<T>(batch, index, head);
    T* out = problem.out.at<T>(batch, index, head);
    // Strides that the compiler knows become vector loads and stores.
    if (problem.x.column_stride() == 1 && problem.out.column_stride() == 1) {
      rotate_head<T>(problem, {x, {1}}, {out, {1}}, cos, sin);
    } else {
      rotate_head<T>(problem, {x, {problem.x.column_stride()}}, {out, {problem.out.column_stride()}}, cos, sin);
    }
  }
}

ARCWELD_VECTORIZED void rotate_token(const Problem& problem, int batch, int index, const float* cos, const float* sin) {
  if (problem.x.dtype == DType::kBFloat16) return rotate_heads<Eigen::bfloat16>(problem, batch, index, cos, sin);
  if (problem.x.dtype == DType::kFloat16) return rotate_heads<cpu::Half>(problem, batch, index, cos, sin);
  rotate_heads<float>(problem, batch, index, cos, sin);
}

void load_angles(const Operand& table, int batch, int64_t position, std::vector<float>& angles) {
  cpu::convert(cpu::line_of(table, batch, position), cpu::floats(angles.data()), 1, std::ssize(angles));
}

}  // namespace

void run_cpu(const Problem& problem, const Context& context) {
  cpu::parallel_ranges(problem.tokens, int64_t{problem.heads} * problem.width, context,
                       [&](int64_t first, int64_t end) {
                         std::vector<float> cos(problem.pairs);
                         std::vector<float> sin(problem.pairs);
                         for (auto token = static_cast<int>(first); token < end; ++token) {
                           const int batch = token / problem.length;
                           const int index = token % problem.length;
                           const int64_t position = problem.position(batch, index);
                           load_angles(problem.cos, batch, position, cos);
                           load_angles(problem.sin, batch, position, sin);
                           if (problem.is_backward) std::ranges::transform(sin, sin.begin(), std::negate());
                           rotate_token(problem, batch, index, cos.data(), sin.data());
                         }
                       });
}

}  // namespace arcweld::rope
