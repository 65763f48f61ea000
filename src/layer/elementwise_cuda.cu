// Elementwise ops on a GPU. Hopper runs the same kernel, with dependent launch.
//
// Rows are cut into packs: as many adjacent elements as every operand's alignment lets one access move. The packs are
// numbered through all rows, so that no width leaves threads idle.
#include <algorithm>
#include <bit>
#include <numeric>
#include <optional>
#include <utility>

#include "core/divisor.h"
#include "cuda/floats.cuh"
#include "cuda/pack.cuh"
#include "cuda/pairs.cuh"
#include "cuda/runtime.cuh"
#include "layer/elementwise.h"

namespace arcweld::elementwise {
namespace {

using gpu::Pack;

constexpr int kThreads = 256;
constexpr int kWidestAccess = 16;

// The elements of the largest of these types that one access can move.
template <class... Types>
constexpr int kWidestPack = kWidestAccess / static_cast<int>(std::max({sizeof(Types)...}));

// Each thread's packs: about one widest access for each operand. Fewer don't cover the memory's latency, and more
// gain nothing. A fill has no latency to cover, but its blocks must last as long as it takes to start the next.
template <int kPack, class Out, class... In>
constexpr int kDepth = std::max({kWidestPack<Out>, kWidestPack<In>...}) / kPack * (sizeof...(In) == 0 ? 2 : 1);

// Where each operand has each pack, as an offset in bytes. Those take 32 bits: see `launch`.
template <int kOperands>
class Layout {
 public:
  using Offsets = std::array<uint32_t, kOperands>;

  Layout(const Problem& problem, int pack) : packs_(problem.elements() / pack), middle_axes_(problem.rank - 2) {
    for (int i = 0; i < kOperands; ++i) data_[i] = problem.operands[i].data;
    Axis columns = problem.axes[0];
    columns.size /= pack;
    for (int64_t& stride : columns.strides) stride *= pack;
    inner_ = Digit(columns);
    for (int axis = 0; axis < middle_axes_; ++axis) middle_[axis] = Digit(problem.axes[axis + 1]);
    outer_ = Digit(problem.axes[std::max(problem.rank - 1, 1)]);
  }

  [[nodiscard]] ARCWELD_INLINE uint32_t packs() const { return packs_; }
  [[nodiscard]] ARCWELD_DEVICE bool has(int operand) const { return data_[operand] != nullptr; }

  [[nodiscard]] ARCWELD_DEVICE Offsets locate(uint32_t pack) const {
    Offsets offsets{};
    uint32_t rest = inner_.consume(pack, offsets);
#pragma unroll 1  // Entered only if a row stride can't describe the tensors.
    for (int axis = 0; axis < middle_axes_; ++axis) rest = middle_[axis].consume(rest, offsets);
    outer_.advance(rest, offsets);
    return offsets;
  }

  template <class T>
  [[nodiscard]] ARCWELD_DEVICE T* at(int operand, const Offsets& offsets) const {
    return reinterpret_cast<T*>(data_[operand] + static_cast<std::int32_t>(offsets[operand]));
  }

 private:
  // An axis, as one digit of a pack's number.
  struct Digit {
    Digit() = default;
    explicit Digit(const Axis& axis) : base(static_cast<int>(axis.size)) {
      std::copy_n(axis.strides.begin(), kOperands, strides);
    }

    ARCWELD_DEVICE void advance(uint32_t steps, Offsets& offsets) const {
#pragma unroll
      for (int i = 0; i < kOperands; ++i) offsets[i] += steps * strides[i];
    }

    // Advances by the lowest digit of `number`, and returns the others.
    ARCWELD_DEVICE uint32_t consume(uint32_t number, Offsets& offsets) const {
      advance(base.remainder(number), offsets);
      return base.divide(number);
    }

    Divisor base{1};
    uint32_t strides[kOperands] = {};
  };

  uint32_t packs_;
  int middle_axes_;
  std::byte* data_[kOperands];
  Digit inner_;
  Digit outer_;
  Digit middle_[kMaxRank - 2];
};

// One thread's packs. A block owns consecutive ones, and deals them to its threads in turn.
template <int kOperands, int kPack, int kPacks>
class Share {
 public:
  template <class T>
  using Packs = std::array<Pack<T, kPack>, kPacks>;

  ARCWELD_DEVICE explicit Share(const Layout<kOperands>& layout)
      : layout_(layout), first_(blockIdx.x * kPacks * kThreads + threadIdx.x) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) offsets_[i] = layout.locate(first_ + i * kThreads);
  }

  ARCWELD_DEVICE void prefetch(int operand) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (exists(i)) gpu::prefetch_line(layout_.template at<void>(operand, offsets_[i]));
    }
  }

  // Nothing is widened yet, so that no load waits for another.
  template <class T>
  [[nodiscard]] ARCWELD_DEVICE Packs<T> load(int operand) const {
    Packs<T> packs{};
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (exists(i)) packs[i] = *layout_.template at<const Pack<T, kPack>>(operand, offsets_[i]);
    }
    return packs;
  }

  template <class T>
  ARCWELD_DEVICE void store(int operand, const float (&values)[kPacks][kPack]) const {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      if (exists(i)) *layout_.template at<Pack<T, kPack>>(operand, offsets_[i]) = Pack<T, kPack>::rounded(values[i]);
    }
  }

 private:
  [[nodiscard]] ARCWELD_DEVICE bool exists(int i) const { return first_ + i * kThreads < layout_.packs(); }

  const Layout<kOperands>& layout_;
  uint32_t first_;
  Layout<kOperands>::Offsets offsets_[kPacks];
};

// Apart from the kernel's nested lambdas, in which nvcc 12.8 doesn't find a pack's subscript operator.
template <int kPack, class Packs>
ARCWELD_DEVICE float element_of(const Packs& packs, int i) {
  return packs[i / kPack][i % kPack];
}

// A thread reads all its packs before it writes any, and no other touches them, so an output may be an input.
// With `kIsPaired`, the problem is from `in_packs_of_pairs`.
template <Operation kOperation, int kPack, bool kIsPaired, int kOutputs, class Out, class... In>
__global__ void __launch_bounds__(kThreads)
    elementwise_kernel(const Formula formula, const __grid_constant__ Layout<sizeof...(In) + kOutputs> layout) {
  constexpr int kInputs = sizeof...(In);
  constexpr int kPacks = kDepth<kPack, Out, In...>;
  const Share<kInputs + kOutputs, kPack, kPacks> share(layout);
  // Keeps the memory busy while the kernel ahead finishes. Single elements have too many accesses already.
  if constexpr (kPack > 1) {
#pragma unroll
    for (int operand = 0; operand < kInputs; ++operand) share.prefetch(operand);
  }
  gpu::await_previous_kernel_then_release();

  float results[kOutputs][kPacks][kPack];
  const auto compute = [&](const auto&... inputs) {
    with_kind<kOperation>(formula.gating, [&](const auto& kind) {
#pragma unroll
      for (int i = 0; i < kPacks * kPack; ++i) {
        const auto outputs = evaluate<kOperation>(kind, {element_of<kPack>(inputs, i)...}, formula.constant);
#pragma unroll
        for (int j = 0; j < kOutputs; ++j) results[j][i / kPack][i % kPack] = outputs[j];
      }
    });
  };
  const auto compute_pairs = [&](auto gates, auto ups, const auto&... others) {
    static_assert(!kIsPaired || kPacks == 1);
    gpu::unzip(gates[0], ups[0]);
    compute(gates, ups, others...);
  };
  [&]<int... kOperand>(std::integer_sequence<int, kOperand...>) {
    if constexpr (kIsPaired) {
      compute_pairs(share.template load<In>(kOperand)...);
    } else {
      compute(share.template load<In>(kOperand)...);
    }
  }(std::make_integer_sequence<int, kInputs>{});
  if constexpr (kIsPaired && kOutputs == 2) gpu::zip(results[0][0], results[1][0]);

#pragma unroll
  for (int j = 0; j < kOutputs; ++j) {
    if (kOutputs == 1 || layout.has(kInputs + j)) share.template store<Out>(kInputs + j, results[j]);
  }
}

// Whether each row of each operand starts with an aligned pack of adjacent elements.
bool allows_packs(const Problem& problem, int pack) {
  for (int i = 0; i < kMostOperands; ++i) {
    const auto& [data, dtype] = problem.operands[i];
    if (data == nullptr) continue;
    const int64_t bytes = pack * size_of(dtype);
    const auto keeps_alignment = [&](const Axis& axis) { return axis.strides[i] % bytes == 0; };
    if (problem.axes[0].strides[i] != size_of(dtype) || !is_aligned(data, bytes)) return false;
    if (!std::all_of(problem.axes.begin() + 1, problem.axes.end(), keeps_alignment)) return false;
  }
  return true;
}

// Where gate and up alternate in memory, and so do any gradients of theirs, a thread moves two adjacent packs of pairs.
// This gives the second of those in the up's place, if all packs are aligned.
std::optional<Problem> in_packs_of_pairs(Problem problem, int pack) {
  const int64_t bytes = size_of(problem.operands[0].dtype);
  const Operation operation = problem.formula.operation;
  Problem packed = problem;
  const auto join = [&](int gate) {
    const auto share_stride = [&](const Axis& axis) { return axis.strides[gate] == axis.strides[gate + 1]; };
    std::byte* first = problem.operands[gate].data;
    if (first == nullptr || problem.operands[gate + 1].data != first + bytes) return false;
    if (problem.axes[0].strides[gate] != 2 * bytes || !std::ranges::all_of(problem.axes, share_stride)) return false;
    problem.operands[gate + 1].data = packed.operands[gate + 1].data = first + pack * bytes;
    packed.axes[0].strides[gate] = packed.axes[0].strides[gate + 1] = bytes;
    return true;
  };
  const bool is_paired = join(0) && (operation == Operation::kGate || join(input_count(operation)));
  return is_paired && allows_packs(packed, pack) ? std::optional(problem) : std::nullopt;
}

// For the first `columns` of each row.
template <Operation kOperation, int kPack, bool kIsPaired, class Out, class... In>
void launch_kernel(const Problem& problem, int64_t columns, const gpu::Stream& stream) {
  if (columns == 0) return;
  const Layout<operand_count(kOperation)> layout(problem.slice(0, 0, columns), kPack);
  const int64_t blocks = ceil_div(layout.packs(), kThreads * kDepth<kPack, Out, In...>);
  stream.launch(elementwise_kernel<kOperation, kPack, kIsPaired, output_count(kOperation), Out, In...>,
                {blocks, kThreads}, problem.formula, layout);
}

// Uses packs of `kPack` if it can, and narrower ones otherwise, as it does for the rows' ragged ends.
template <Operation kOperation, int kPack, class Out, class... In>
void launch_packs(const Problem& problem, const gpu::Stream& stream) {
  const int64_t width = problem.axes[0].size;
  constexpr bool kMayPair =
      (kOperation == Operation::kGate || kOperation == Operation::kGateBackward) && kPack == kWidestPack<Out>;
  int64_t packed = width / kPack * kPack;
  if (kPack == 1 || allows_packs(problem, kPack)) {
    launch_kernel<kOperation, kPack, false, Out, In...>(problem, packed, stream);
  } else if (const auto pairs = kMayPair ? in_packs_of_pairs(problem, kPack) : std::nullopt) {
    launch_kernel<kOperation, kPack, kMayPair, Out, In...>(*pairs, packed, stream);
  } else {
    packed = 0;
  }
  if constexpr (kPack > 1) {
    constexpr int kNarrower = kPack > 4 ? 4 : 1;
    if (packed == width) return;
    launch_packs<kOperation, kNarrower, Out, In...>(problem.slice(0, packed, width - packed), stream);
  }
}

// Finds the inputs' types one by one. Only the mixes that `run` allows get a kernel.
template <Operation kOperation, class Out, class... In>
void launch_typed(const Problem& problem, const gpu::Stream& stream) {
  if constexpr (sizeof...(In) == input_count(kOperation)) {
    launch_packs<kOperation, kWidestPack<Out, In...>, Out, In...>(problem, stream);
  } else if constexpr (has_kinds(kOperation)) {
    launch_typed<kOperation, Out, In..., Out>(problem, stream);
  } else {
    gpu::with_float_type(problem.operands[sizeof...(In)].dtype, [&]<class Next>(Next) {
      if constexpr (((gpu::kIsBFloat16<In> || std::is_same_v<In, Next> || std::is_same_v<Next, float>) && ...)) {
        launch_typed<kOperation, Out, In..., Next>(problem, stream);
      }
    });
  }
}

// The longest axis of an operand whose offsets don't fit in 32 bits.
std::optional<int> axis_to_cut(const Problem& problem) {
  for (int i = 0; i < kMostOperands; ++i) {
    std::array<int64_t, kMaxRank> spans{};
    std::ranges::transform(problem.axes, spans.begin(),
                           [&](const Axis& axis) { return (axis.size - 1) * std::abs(axis.strides[i]); });
    if (std::reduce(spans.begin(), spans.end()) > std::numeric_limits<std::int32_t>::max()) {
      return static_cast<int>(std::ranges::max_element(spans) - spans.begin());
    }
  }
  return std::nullopt;
}

// Operands that span more than 2 GiB take several launches. That halves the registers and instructions of addressing.
// NOLINTNEXTLINE(misc-no-recursion): each level halves an axis.
void launch(const Problem& problem, const gpu::Stream& stream) {
  if (const std::optional<int> axis = axis_to_cut(problem)) {
    const int64_t size = problem.axes[*axis].size;
    // A power of two, so that the second part is aligned like the first.
    const auto cut = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size - 1)));
    launch(problem.slice(*axis, 0, cut), stream);
    return launch(problem.slice(*axis, cut, size - cut), stream);
  }
  with_operation(problem.formula.operation, [&]<Operation kOperation>(OperationTag<kOperation>) {
    gpu::with_float_type(problem.operands[has_kinds(kOperation) ? 0 : input_count(kOperation)].dtype,
                         [&]<class Out>(Out) { launch_typed<kOperation, Out>(problem, stream); });
  });
}

}  // namespace

void run_cuda(const Problem& problem, const Site& site) { launch(problem, gpu::Stream(site)); }

}  // namespace arcweld::elementwise
