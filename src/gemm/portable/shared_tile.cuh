// How the portable mainloop keeps a k-step of an operand in shared memory, and reads it as mma.sync wants it.
#pragma once

#include "cuda/ptx_sm80.cuh"
#include "gemm/tile/accumulator.cuh"
#include "gemm/tile/tile.cuh"

namespace arcweld::gemm::portable {

inline constexpr int kTileSize = 128;
inline constexpr int kThreads = gpu::kWarpgroupSize;

using Acc = Accumulator<2, kTileSize>;

inline constexpr int kStepBytes = 128;
template <class T>
inline constexpr int kStepK = kStepBytes / static_cast<int>(sizeof(T));

// Of one mma.sync.
template <class T>
inline constexpr int kMmaK = 2 * gpu::kVectorSize<T>;

// Whether every row can be accessed in aligned pieces of `elements`.
template <class T>
ARCWELD_DEVICE bool has_aligned_rows(const Matrix<T>& matrix, int elements) {
  return matrix.col_stride == 1 && matrix.row_stride % elements == 0 &&
         reinterpret_cast<std::uintptr_t>(matrix.data) % (elements * sizeof(T)) == 0;
}

// One k-step of one operand, the way round that it is stored.
template <class T, Major kMajor>
class alignas(128) SharedTile {
 public:
  // ldmatrix can't transpose floats. Without it, a lane reads two neighbouring columns at once, and `read_cols` gives
  // the even ones of its 16 and then the odd ones, instead of the first eight and then the last.
  static constexpr bool kReadsWords = kMajor == Major::kMN && sizeof(T) == sizeof(float);

  // A thread moves the same 16 bytes of every `kRowsPerPass`-th row.
  ARCWELD_DEVICE void load(const Matrix<const T>& matrix, int mn, int k) {
    const Place first = place(mn, k);
    const Place own{gpu::thread_index() / kVectorsPerRow, gpu::thread_index() % kVectorsPerRow * kVector};
    const bool is_aligned = has_aligned_rows(matrix, kVector);
    if (is_aligned && first.row + kRows <= matrix.rows && first.col + kCols <= matrix.cols) {
      const T* source = matrix.at(first.row + own.row) + first.col + own.col;
#pragma unroll
      for (int pass = 0; pass < kRows; pass += kRowsPerPass) {
        gpu::copy_async_16(bytes_ + offset(own, {pass, 0}), source + pass * matrix.row_stride);
      }
      return;
    }
    const int col = first.col + own.col;
#pragma unroll 1
    for (int row = own.row; row < kRows; row += kRowsPerPass) {
      const int inside = first.row + row < matrix.rows ? max(0, min(kVector, matrix.cols - col)) : 0;
      const T* source = inside > 0 ? matrix.at(first.row + row, col) : matrix.data;
      void* destination = bytes_ + offset({row, own.col});
      if (is_aligned && inside == kVector) {
        gpu::copy_async_16(destination, source);
      } else {
        gpu::Vector<T> vector;
#pragma unroll
        for (int i = 0; i < kVector; ++i) vector.values[i] = i < inside ? source[i * matrix.col_stride] : T{0.0F};
        *static_cast<gpu::Vector<T>*>(destination) = vector;
      }
    }
  }

  // An mma's A: this warp's 16 rows of the strip that starts at `mn`.
  ARCWELD_DEVICE void read_rows(uint32_t (&out)[4], int mn, int k) const {
    const int lane = gpu::lane_index();
    const int warp_row = gpu::warp_index() * 16;
    if constexpr (kReadsWords) {
      const Place own = place(warp_row + lane / 4, lane % 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) out[i] = read<uint32_t>(own, place(mn + i % 2 * 8, k + i / 2 * 4));
    } else {
      read_matrices(out, place(warp_row + lane / 8 % 2 * 8, lane / 16 * kVector), place(mn, k));
    }
  }

  // Two mmas' B: 16 columns from `mn` on.
  ARCWELD_DEVICE void read_cols(uint32_t (&out)[4], int mn, int k) const {
    const int lane = gpu::lane_index();
    if constexpr (kReadsWords) {
      // The mma's columns 2t and 2t + 1 are summed by the lanes that own 2t and 2t + 8 of the 16.
      const Place own = place(lane / 8 * 2 + lane / 4 % 2 * 8, lane % 4);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto pair = read<uint2>(own, place(mn, k + i * 4));
        out[i] = pair.x;
        out[i + 2] = pair.y;
      }
    } else {
      read_matrices(out, place(lane / 16 * 8, lane / 8 % 2 * kVector), place(mn, k));
    }
  }

 private:
  static constexpr bool kTransposed = kMajor == Major::kMN;
  static constexpr int kVector = gpu::kVectorSize<T>;
  static constexpr int kRows = kTransposed ? kStepK<T> : kTileSize;
  static constexpr int kCols = kTransposed ? kTileSize : kStepK<T>;
  static constexpr int kVectorsPerRow = kCols / kVector;
  static constexpr int kRowsPerPass = kThreads / kVectorsPerRow;
  static constexpr unsigned kBankBytes = 128;
  static_assert(kGranuleK % kStepK<T> == 0);

  struct Place {
    int row;
    int col;
  };

  ARCWELD_DEVICE static Place place(int mn, int k) { return kTransposed ? Place{k, mn} : Place{mn, k}; }

  // Each of eight rows permutes its vectors over the banks in its own way, which leaves no read above with a conflict.
  ARCWELD_DEVICE static unsigned offset(Place where) {
    const auto row = static_cast<unsigned>(where.row);
    return static_cast<unsigned>((where.row * kCols + where.col) * int{sizeof(T)}) ^ ((row ^ 2 * row) % 8 * 16);
  }

  // Of the sum of a thread's own place and a common one that has no bit of it. In this form the compiler sees that a
  // few addresses and constant offsets serve a whole k-step.
  ARCWELD_DEVICE static unsigned offset(Place own, Place common) {
    return (offset(own) ^ (offset(common) % kBankBytes)) + offset(common) / kBankBytes * kBankBytes;
  }

  template <class Value>
  [[nodiscard]] ARCWELD_DEVICE Value read(Place own, Place common) const {
    return *reinterpret_cast<const Value*>(bytes_ + offset(own, common));
  }

  // Lanes 8m to 8m + 7 give the corner of the m-th matrix of eight vectors.
  ARCWELD_DEVICE void read_matrices(uint32_t (&out)[4], Place corner, Place common) const {
    gpu::load_matrices<kTransposed>(out, bytes_ + offset({corner.row + gpu::lane_index() % 8, corner.col}, common));
  }

  unsigned char bytes_[sizeof(T) * kRows * kCols];
};

}  // namespace arcweld::gemm::portable
