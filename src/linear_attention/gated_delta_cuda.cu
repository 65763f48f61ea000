// The gated delta rule on a GPU: the choice of tiling, which changes no bit of the result.
#include "cuda/runtime.cuh"
#include "linear_attention/gated_delta_block.cuh"

namespace arcweld::delta {
namespace {

constexpr int kShortKeySize = 64;
constexpr int kUsualKeySize = 128;

// Narrow tiles spread a few states over the whole GPU. Wide ones keep more bytes in flight, in longer stretches of
// memory, and a bfloat16 state has room for twice their width. The last two are for keys of other sizes than usual.
enum class Shape : std::uint8_t { kNarrow, kWide, kDoubleWide, kShortKeys, kLongKeys };

// For each shape: keys, key lanes, key warps, own values, value warps, resident blocks.
constexpr Tiling tiling_along_keys(Shape shape, int element_bytes) {
  constexpr Access kAccess = Access::kAlongKeys;
  if (shape == Shape::kShortKeys) return {kAccess, kShortKeySize, 8, 1, 4, 4, element_bytes == 4 ? 3 : 4};
  if (shape == Shape::kNarrow) return {kAccess, kUsualKeySize, 8, 1, 1, 4, 4};
  if (shape == Shape::kWide && element_bytes == 4) return {kAccess, kUsualKeySize, 8, 1, 2, 4, 3};
  if (shape == Shape::kWide) return {kAccess, kUsualKeySize, 8, 1, 2, 8, 2};
  if (shape == Shape::kDoubleWide) return {kAccess, kUsualKeySize, 8, 1, 4, 8, 2};
  return {kAccess, kMaxKeySize, 16, 1, 2, 8, 2};
}

constexpr Tiling tiling_along_values(Shape shape, int element_bytes) {
  constexpr Access kAccess = Access::kAlongValues;
  if (shape == Shape::kShortKeys) return {kAccess, kShortKeySize, 2, 4, 4, 1, element_bytes == 4 ? 3 : 4};
  if (shape == Shape::kNarrow) return {kAccess, kUsualKeySize, 8, 4, 4, 1, 4};
  if (shape == Shape::kWide) return {kAccess, kUsualKeySize, 2, 8, 4, 1, 2};
  if (shape == Shape::kDoubleWide) return {kAccess, kUsualKeySize, 1, 8, 4, 1, 2};
  return {kAccess, kMaxKeySize, 4, 8, 4, 1, 2};
}

constexpr Tiling tiling_for(Access access, Shape shape, int element_bytes) {
  if (access == Access::kAlongKeys) return tiling_along_keys(shape, element_bytes);
  if (access == Access::kAlongValues) return tiling_along_values(shape, element_bytes);
  if (shape == Shape::kShortKeys) return {access, kShortKeySize, 4, 4, 2, 1, 1};
  return {access, shape == Shape::kLongKeys ? kMaxKeySize : kUsualKeySize, 4, 8, 2, 1, 1};
}

// A kernel can't take the tiling itself as a template argument.
template <class State, Access kAccess, Shape kShape>
struct Kernel {
  static constexpr Tiling kTiling = tiling_for(kAccess, kShape, sizeof(State));
  using Block = delta::Block<State, kTiling>;
};

template <class Kernel>
__global__ void __launch_bounds__(block_threads(Kernel::kTiling), Kernel::kTiling.resident)
    delta_rule_kernel(const __grid_constant__ Problem problem, const __grid_constant__ BlockMap map) {
  __shared__ typename Kernel::Block::Shared shared;
  typename Kernel::Block(problem, map, shared).run();
}

class Launcher {
 public:
  Launcher(const Problem& problem, const Site& site)
      : problem_(problem),
        stream_(site),
        multiprocessors_(gpu::multiprocessor_count(site.device)),
        may_prefetch_(site.is_hopper()) {}

  template <class State>
  void launch_for_layout() const {
    if (has_vectors(kKeyAxis, kValueAxis)) return launch_for_size<State, Access::kAlongKeys>();
    if (has_vectors(kValueAxis, kKeyAxis)) return launch_for_size<State, Access::kAlongValues>();
    if (problem_.key_size > kUsualKeySize) return launch<Kernel<State, Access::kStrided, Shape::kLongKeys>>();
    if (problem_.key_size <= kShortKeySize) return launch<Kernel<State, Access::kStrided, Shape::kShortKeys>>();
    launch<Kernel<State, Access::kStrided, Shape::kNarrow>>();
  }

 private:
  // The narrowest tiles whose blocks all run at once, or else the widest.
  template <class State, Access kAccess>
  void launch_for_size() const {
    using Narrow = Kernel<State, kAccess, Shape::kNarrow>;
    using Wide = Kernel<State, kAccess, Shape::kWide>;
    using Widest = Kernel<State, kAccess, gpu::kIsBFloat16<State> ? Shape::kDoubleWide : Shape::kWide>;
    const auto fits = [&](Tiling tiling) { return blocks(problem_.sequences.count, tiling) <= wave(tiling); };
    if (problem_.key_size > kUsualKeySize) return launch<Kernel<State, kAccess, Shape::kLongKeys>>();
    if (problem_.key_size <= kShortKeySize) return launch<Kernel<State, kAccess, Shape::kShortKeys>>();
    if (fits(Narrow::kTiling)) return launch<Narrow>();
    fits(Wide::kTiling) ? launch<Wide>() : launch<Widest>();
  }

  template <class Kernel>
  void launch() const {
    constexpr Tiling kTiling = Kernel::kTiling;
    const BlockMap map{.tiles = Divisor(ceil_div(problem_.value_size, kTiling.values())),
                       .heads = Divisor(problem_.value_heads),
                       .group_size = Divisor(problem_.group_size),
                       .prefetch_distance = may_prefetch_ && has_dense_heads() ? wave(kTiling) : 0,
                       .early_blocks = may_prefetch_ ? wave(kTiling) / 2 : 0};
    const int sequences = problem_.sequences.count + (problem_.sequences.is_packed() ? 1 : 0);
    stream_.launch(delta_rule_kernel<Kernel>, {blocks(sequences, kTiling), block_threads(kTiling)}, problem_, map);
  }

  [[nodiscard]] int64_t blocks(int64_t sequences, Tiling tiling) const {
    return sequences * problem_.value_heads * ceil_div(problem_.value_size, tiling.values());
  }

  // The blocks that run at once.
  [[nodiscard]] int wave(Tiling tiling) const { return multiprocessors_ * tiling.resident; }

  // Whether all states are made of whole, aligned vectors along `inner`.
  [[nodiscard]] bool has_vectors(StateAxis inner, StateAxis outer) const {
    const auto allows = [&](const States& states) {
      const int64_t steps = states.strides[outer] | states.strides[kStateHeadAxis] | states.strides[kStepAxis] |
                            states.strides[kSlotAxis];
      return states.strides[inner] == 1 && (steps | problem_.key_size | problem_.value_size) % kRunSize == 0 &&
             is_aligned(states.data, kRunSize * size_of(problem_.state_dtype));
    };
    return allows(problem_.pool) && (problem_.steps == 0 || allows(problem_.step_states));
  }

  // Whether each head's state in the pool is one stretch of memory that `prefetch_to_l2` can take in parts.
  [[nodiscard]] bool has_dense_heads() const {
    const States& pool = problem_.pool;
    const bool is_dense = (pool.strides[kKeyAxis] == 1 && pool.strides[kValueAxis] == problem_.key_size) ||
                          (pool.strides[kValueAxis] == 1 && pool.strides[kKeyAxis] == problem_.value_size);
    const int64_t steps = pool.strides[kSlotAxis] | pool.strides[kStateHeadAxis] | problem_.key_size;
    return is_dense && problem_.key_size > 0 && is_aligned(pool.data, 16) &&
           steps * size_of(problem_.state_dtype) % 16 == 0;
  }

  const Problem& problem_;
  gpu::Stream stream_;
  int multiprocessors_;
  bool may_prefetch_;
};

}  // namespace

void run_cuda(const Problem& problem, const Site& site) {
  const Launcher launcher(problem, site);
  gpu::with_float_type(problem.state_dtype, [&]<class State>(State) { launcher.launch_for_layout<State>(); });
}

}  // namespace arcweld::delta
