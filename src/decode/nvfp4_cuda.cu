// NVFP4 on a GPU. Hopper runs the same kernels, with dependent launch.
#include <bit>

#include "core/divisor.h"
#include "core/silu.h"
#include "cuda/pack.cuh"
#include "cuda/reduce.cuh"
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
      : rows(rows), cols(cols), tiles_across(ceil_div(cols, kTileCols)), by_tiles_(static_cast<int>(tiles_across)) {}

  template <int kCols>
  [[nodiscard]] int64_t blocks() const {
    return ceil_div(int64_t{rows} * tiles_across * (kTileCols / kCols), kThreads);
  }

  // The first of this thread's `kCols` columns. Either coordinate may be past the end.
  template <int kCols>
  [[nodiscard]] ARCWELD_DEVICE Place place() const {
    constexpr int kLanes = kTileCols / kCols;
    const uint32_t piece = blockIdx.x * (kThreads / kLanes) + threadIdx.x / kLanes;
    const uint32_t row = by_tiles_.divide(piece);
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
  Divisor by_tiles_;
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

  [[nodiscard]] ARCWELD_DEVICE Values<T> load(Place place) const {
    return *reinterpret_cast<const Values<T>*>(data + place.row * row_stride + place.col);
  }

  ARCWELD_DEVICE void prefetch(Place place) const { gpu::prefetch_line(data + place.row * row_stride + place.col); }

  const T* data;
  int64_t row_stride;
};

template <class T>
struct StridedInput {
  [[nodiscard]] ARCWELD_DEVICE Values<T> load(Place place) const {
    const T* first = rows.row<T>(place.row) + place.col * rows.column_stride;
    Values<T> loaded;
#pragma unroll
    for (int i = 0; i < kWordCols; ++i) loaded.values[i] = first[i * rows.column_stride];
    return loaded;
  }

  ARCWELD_DEVICE static void prefetch(Place /*place*/) {}

  Rows rows;
};

template <class T>
ARCWELD_DEVICE float2 widen_pair(uint32_t pair) {
  const auto pack = std::bit_cast<gpu::Pack<T, 2>>(pair);
  return {pack[0], pack[1]};
}

template <class T>
ARCWELD_DEVICE uint32_t bits_of_pair(const Values<T>& row, int first) {
  return reinterpret_cast<const uint32_t*>(row.values)[first / 2];
}

template <class T>
ARCWELD_DEVICE float2 pair_at(const Values<T>& row, int first) {
  if constexpr (sizeof(T) == 2) {
    return widen_pair<T>(bits_of_pair(row, first));
  } else {
    return {row.values[first], row.values[first + 1]};
  }
}

// SiLU(gate) * up for two columns, rounded to T.
template <Nvfp4Rounding kRounding, class T>
ARCWELD_DEVICE float2 activate(const Values<T>& gates, const Values<T>& ups, int first) {
  const float2 gate = pair_at(gates, first);
  const float2 weight{silu(gate.x), silu(gate.y)};
  if constexpr (kRounding == Nvfp4Rounding::kFlashRt) {
    const __nv_bfloat162 up = std::bit_cast<__nv_bfloat162_raw>(bits_of_pair(ups, first));
    const __nv_bfloat162_raw product = __float22bfloat162_rn(weight) * up;
    return widen_pair<T>(std::bit_cast<uint32_t>(product));
  } else {
    const float2 up = pair_at(ups, first);
    const float2 product{weight.x * up.x, weight.y * up.y};
    if constexpr (sizeof(T) == 2) return widen_pair<T>(gpu::pack_pair<T>(product.x, product.y));
    return product;
  }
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
    quantize(const Partition partition, uint32_t data_blocks, int prefetching_blocks,
             const __grid_constant__ Input input, const __grid_constant__ Input up, const float* global_scale,
             uint32_t* packed, uint8_t* scales) {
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

  if (gpu::block_index() < prefetching_blocks) {
    input.prefetch(place);
    if (kGated) up.prefetch(place);
    if (global_scale != nullptr && gpu::thread_index() == 0) gpu::prefetch_line(global_scale);
  }
  gpu::await_previous_kernel_then_release();
  const float global = kRounding == Nvfp4Rounding::kNearest ? load_global_scale(global_scale) : 1;
  const Values<T> inputs = input.load(place);
  const Values<T> ups = kGated ? up.load(place) : inputs;

  float values[kWordCols];
#pragma unroll
  for (int i = 0; i < kWordCols; i += 2) {
    const float2 pair = kGated ? activate<kRounding>(inputs, ups, i) : pair_at(inputs, i);
    values[i] = pair.x;
    values[i + 1] = pair.y;
  }
  const float own_max = max_magnitude<kWordCols>(values);
  const float amax = max_magnitude(own_max, gpu::Peer{1}(own_max));
  const auto encoder = BlockEncoder<kRounding>::of(amax, global);
  if (leads_block) *scale = encoder.scale_byte;
  packed[partition.element_at(place) / kWordCols] = encoder.pack(values);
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
  // About as many as start while the kernel ahead is still running.
  const int prefetching_blocks = 4 * gpu::multiprocessor_count(stream.device());
  const auto launch = [&]<class Input>(const Input& input, const Input& up) {
    stream.launch(problem.up ? quantize<T, kRounding, true, Input> : quantize<T, kRounding, false, Input>,
                  {data_blocks + ceil_div(padding_lines, kThreads), kThreads}, partition,
                  static_cast<uint32_t>(data_blocks), prefetching_blocks, input, up, problem.global_scale,
                  reinterpret_cast<uint32_t*>(problem.packed), problem.scales);
  };
  if (AlignedInput<T>::suits(input) && AlignedInput<T>::suits(up)) {
    return launch(AlignedInput<T>(input), AlignedInput<T>(up));
  }
  launch(StridedInput<T>{input}, StridedInput<T>{up});
}

}  // namespace

void run_cuda(const Quantize& problem, const Site& site) {
  if (problem.input.width == 0) return;
  const gpu::Stream stream(site);
  if (problem.rounding == Nvfp4Rounding::kFlashRt) {
    return launch_quantize<BFloat16, Nvfp4Rounding::kFlashRt>(stream, problem);
  }
  gpu::with_float_type(problem.input.dtype,
                       [&]<class T>(T) { launch_quantize<T, Nvfp4Rounding::kNearest>(stream, problem); });
}

void run_cuda(const Dequantize& problem, const Site& site) {
  if (problem.packed.width == 0) return;
  const gpu::Stream stream(site);
  const Partition partition(problem.packed.count, 2 * problem.packed.width);
  gpu::with_float_type(problem.out_dtype, [&]<class T>(T) {
    stream.launch(dequantize<T>, {partition.blocks<gpu::kVectorSize<T>>(), kThreads}, partition, problem);
  });
}

}  // namespace arcweld::nvfp4
