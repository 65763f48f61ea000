// NVFP4 on a GPU. Hopper runs the same kernels, with dependent launch.
#include <bit>

#include "core/silu.h"
#include "cuda/floats.cuh"
#include "cuda/runtime.cuh"
#include "decode/nvfp4.h"

namespace arcweld::nvfp4 {
namespace {

using gpu::BFloat16;
using gpu::Vector;

constexpr int kThreads = 256;
// Left to itself, the compiler saves registers by issuing some loads only after others have arrived.
constexpr int kLeastResidentBlocks = 4;

struct Place {
  uint32_t row;
  uint32_t col;
};

// Deals a matrix out to threads in row-major order, with each row padded to whole tiles.
class Partition {
 public:
  Partition(int64_t rows, int64_t cols)
      : rows(rows),
        cols(cols),
        tiles_across(ceil_div(cols, kTileCols)),
        shift_(31 + std::bit_width(tiles_across - 1)),
        inverse_(ceil_div(uint64_t{1} << shift_, tiles_across)) {}

  template <int kCols>
  [[nodiscard]] int64_t blocks() const {
    return ceil_div(int64_t{rows} * tiles_across * (kTileCols / kCols), kThreads);
  }

  // The first of this thread's `kCols` columns. Either coordinate may be past the end.
  template <int kCols>
  [[nodiscard]] ARCWELD_DEVICE Place place() const {
    constexpr int kLanes = kTileCols / kCols;
    const uint32_t piece = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
    const uint32_t row = uint64_t{piece} * inverse_ >> shift_;
    return {row, (piece - row * tiles_across) * kTileCols + threadIdx.x % kLanes * kCols};
  }

  [[nodiscard]] ARCWELD_DEVICE uint64_t element_at(Place place) const { return uint64_t{place.row} * cols + place.col; }
  [[nodiscard]] ARCWELD_DEVICE int64_t scale_at(Place place) const {
    return scale_offset(place.row, place.col / kBlockCols, tiles_across);
  }

  uint32_t rows;
  uint32_t cols;
  uint32_t tiles_across;

 private:
  // Divide any number below 2^31 by `tiles_across`.
  uint32_t shift_;
  uint32_t inverse_;
};

// One thread's share of an input.
template <class T>
struct alignas(16) Values {
  T values[kWordCols];
};

// An input that one row stride describes, and whose rows are aligned.
template <class T>
struct AlignedInput {
  explicit AlignedInput(const Rows& rows) : data(static_cast<const T*>(rows.data)), row_stride(rows.strides[0]) {}
  static bool suits(const Rows& rows) { return rows.rank <= 1 && rows.is_vectorizable(); }

  [[nodiscard]] ARCWELD_DEVICE const T* at(Place place) const { return data + place.row * row_stride + place.col; }
  ARCWELD_DEVICE static Values<T> load(const T* first) { return *reinterpret_cast<const Values<T>*>(first); }

  const T* data;
  int64_t row_stride;
};

template <class T>
struct StridedInput {
  [[nodiscard]] ARCWELD_DEVICE const T* at(Place place) const {
    return rows.row<T>(place.row) + place.col * rows.column_stride;
  }
  [[nodiscard]] ARCWELD_DEVICE Values<T> load(const T* first) const {
    Values<T> loaded;
#pragma unroll
    for (int i = 0; i < kWordCols; ++i) loaded.values[i] = first[i * rows.column_stride];
    return loaded;
  }

  Rows rows;
};

template <class T>
ARCWELD_DEVICE float2 widen_pair(uint32_t pair) {
  if constexpr (gpu::kIsBFloat16<T>) return {float_of(pair << 16U), float_of(pair & 0xFFFF0000U)};
  return __half22float2(std::bit_cast<__half2_raw>(pair));
}

template <class T>
ARCWELD_DEVICE float2 pair_at(const Values<T>& row, int i) {
  if constexpr (sizeof(T) == 2) {
    return widen_pair<T>(reinterpret_cast<const uint32_t*>(row.values)[i / 2]);
  } else {
    return {row.values[i], row.values[i + 1]};
  }
}

template <class T>
ARCWELD_DEVICE float2 round_pair(float first, float second) {
  if constexpr (sizeof(T) == 2) return widen_pair<T>(gpu::pack_pair<T>(first, second));
  return {first, second};
}

template <Nvfp4Rounding kRounding, class T>
ARCWELD_DEVICE float2 activate(float2 gate, float2 up) {
  float2 weight{silu(gate.x), silu(gate.y)};
  if constexpr (kRounding == Nvfp4Rounding::kFlashRt) weight = round_pair<T>(weight.x, weight.y);
  return round_pair<T>(weight.x * up.x, weight.y * up.y);
}

// Zeroes the scales of the rows that pad the last row of tiles. Each thread owns one line of a tile.
ARCWELD_DEVICE void clear_padding_rows(const Partition& partition, uint32_t line, uint8_t* scales) {
  if (line >= partition.tiles_across * kTileLines) return;
  const uint32_t first_row = partition.rows / kTileRows * kTileRows + line % kTileLines;
  auto* words = reinterpret_cast<uint32_t*>(scales + partition.scale_at({first_row, line / kTileLines * kTileCols}));
  gpu::await_previous_kernel();
  if (first_row >= partition.rows) {
    *reinterpret_cast<uint4*>(words) = {};
    return;
  }
#pragma unroll
  for (int word = 1; word < kTileRows / kTileLines; ++word) {
    if (first_row + word * kTileLines >= partition.rows) words[word] = 0;
  }
}

// In the first `data_blocks` thread blocks, a thread owns one word of nibbles, and two neighbours share a scale. That
// is half a block each, because at small sizes the time is one thread's latency. The other blocks clear padding.
template <class T, Nvfp4Rounding kRounding, bool kGated, class Input>
__global__ void __launch_bounds__(kThreads, kLeastResidentBlocks)
    quantize(const Partition partition, uint32_t data_blocks, const __grid_constant__ Input input,
             const __grid_constant__ Input up, const float* global_scale, uint32_t* packed, uint8_t* scales) {
  if (blockIdx.x >= data_blocks) {
    return clear_padding_rows(partition, (blockIdx.x - data_blocks) * kThreads + threadIdx.x, scales);
  }
  // Neighbours leave together, so the shuffle always finds its partner.
  const Place place = partition.place<kWordCols>();
  if (place.row >= partition.rows) return;
  uint8_t* scale = scales + partition.scale_at(place);
  const bool leads_block = place.col % kBlockCols == 0;
  if (place.col >= partition.cols) {
    gpu::await_previous_kernel();
    if (leads_block) *scale = 0;
    return;
  }

  // Addresses are worked out while the previous kernel still runs.
  const T* first_input = input.at(place);
  const T* first_up = up.at(place);
  uint32_t* word = packed + partition.element_at(place) / kWordCols;
  gpu::await_previous_kernel();
  const float global = kRounding == Nvfp4Rounding::kNearest ? load_global_scale(global_scale) : 1;
  const Values<T> inputs = input.load(first_input);
  const Values<T> ups = kGated ? up.load(first_up) : inputs;

  float values[kWordCols];
#pragma unroll
  for (int i = 0; i < kWordCols; i += 2) {
    const float2 pair = kGated ? activate<kRounding, T>(pair_at(inputs, i), pair_at(ups, i)) : pair_at(inputs, i);
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
  const float own_max = max_magnitude<kWordCols>(values);
  const float amax = max_magnitude(own_max, __shfl_xor_sync(gpu::kAllLanes, own_max, 1));
  const auto encoder = BlockEncoder<kRounding>::of(amax, global);
  if (leads_block) *scale = encoder.scale_byte;
  *word = encoder.pack(values);
}

// Each thread owns 16 bytes of the output.
template <class T>
__global__ void __launch_bounds__(kThreads)
    dequantize(const Partition partition, const __grid_constant__ Dequantize problem) {
  constexpr int kCols = gpu::kVectorSize<T>;
  const Place place = partition.place<kCols>();
  gpu::await_previous_kernel();
  if (place.row >= partition.rows || place.col >= partition.cols) return;

  const int64_t stride = problem.packed.column_stride;
  const uint8_t* bytes = problem.packed.row<uint8_t>(place.row) + place.col / 2 * stride;
  const float scale = Scale::decode(problem.scales[partition.scale_at(place) * problem.scale_stride]);
  const float global_scale = load_global_scale(problem.global_scale);
  Vector<T> out;
#pragma unroll
  for (int i = 0; i < kCols; ++i) out.values[i] = decode(bytes[i / 2 * stride] >> (i % 2 * 4), scale, global_scale);
  *reinterpret_cast<Vector<T>*>(static_cast<T*>(problem.out) + partition.element_at(place)) = out;
}

template <class T, Nvfp4Rounding kRounding>
void launch_quantize(const gpu::Stream& stream, const Quantize& problem) {
  const Rows& input = problem.input;
  const Rows& up = problem.up ? *problem.up : input;
  const Partition partition(input.count, input.width);
  const int64_t data_blocks = partition.blocks<kWordCols>();
  const int64_t padding_lines = input.count % kTileRows == 0 ? 0 : int64_t{partition.tiles_across} * kTileLines;
  const auto launch = [&]<class Input>(const Input& input, const Input& up) {
    stream.launch(problem.up ? quantize<T, kRounding, true, Input> : quantize<T, kRounding, false, Input>,
                  {data_blocks + ceil_div(padding_lines, kThreads), kThreads}, partition,
                  static_cast<uint32_t>(data_blocks), input, up, problem.global_scale,
                  reinterpret_cast<uint32_t*>(problem.packed), problem.scales);
  };
  if (AlignedInput<T>::suits(input) && AlignedInput<T>::suits(up)) {
    return launch(AlignedInput<T>(input), AlignedInput<T>(up));
  }
  launch(StridedInput<T>{input}, StridedInput<T>{up});
}

}  // namespace

void run_cuda(const Quantize& problem, const Context& context, bool dependent_launch) {
  if (problem.input.width == 0) return;
  const gpu::Stream stream(problem.device, context, dependent_launch);
  if (problem.rounding == Nvfp4Rounding::kFlashRt) {
    return launch_quantize<BFloat16, Nvfp4Rounding::kFlashRt>(stream, problem);
  }
  gpu::with_float_type(problem.input.dtype,
                       [&]<class T>(T) { launch_quantize<T, Nvfp4Rounding::kNearest>(stream, problem); });
}

void run_cuda(const Dequantize& problem, const Context& context, bool dependent_launch) {
  if (problem.packed.width == 0) return;
  const gpu::Stream stream(problem.device, context, dependent_launch);
  const Partition partition(problem.packed.count, 2 * problem.packed.width);
  gpu::with_float_type(problem.out_dtype, [&]<class T>(T) {
    stream.launch(dequantize<T>, {partition.blocks<gpu::kVectorSize<T>>(), kThreads}, partition, problem);
  });
}

}  // namespace arcweld::nvfp4
