// The plain epilogue, with every tile: it stores the result, with its residual if there is one.
#include "dense/any_pack.cuh"
#include "dense/launches.cuh"

namespace arcweld::dense {
namespace {

using gemm::kPackSize;
using gemm::Major;
using gemm::Place;

template <class T>
struct AddResidual {
  using Element = T;
  using Inputs = AnyPack;

  [[nodiscard]] ARCWELD_DEVICE Inputs load(const Place& place) const {
    AnyPack pack;
    if (residual.data != nullptr && place.is_live()) pack.load(residual_at(place), is_float32);
    return pack;
  }

  ARCWELD_DEVICE void prefetch(const Place& place) const {
    if (residual.data != nullptr && place.is_live()) gpu::prefetch_line(residual_at(place));
  }

  [[nodiscard]] ARCWELD_DEVICE const void* residual_at(const Place& place) const {
    const int64_t index = place.row * residual.row_stride + place.column.joined;
    return static_cast<const std::byte*>(residual.data) + index * (is_float32 ? 4 : 2);
  }

  ARCWELD_DEVICE void operator()(const Place& place, gemm::RowPack<T> pack, const Inputs& loaded) const {
    const int col = place.column.joined;
    if (residual.data != nullptr) {
      Floats sums;
      loaded.widen(is_float32 ? DType::kFloat32 : (gpu::kIsBFloat16<T> ? DType::kBFloat16 : DType::kFloat16), sums);
#pragma unroll
      for (int i = 0; i < kPackSize; ++i) sums[i] += pack[i];
      if (is_float32) {
        using Half = gpu::Pack<float, kPackSize / 2>;
        wide_out.store(place, col, Half::rounded({sums[0], sums[1], sums[2], sums[3]}));
        wide_out.store(place, col + kPackSize / 2, Half::rounded({sums[4], sums[5], sums[6], sums[7]}));
        return;
      }
      pack = gemm::RowPack<T>::rounded(sums);
    }
    out.store(place, col, pack);
  }

  gemm::RowView<T> out;
  gemm::RowView<float> wide_out;  // In its place, with a float32 residual.
  Matrix<void> residual;
  bool is_float32;
};

template <Major kMajorB, size_t kIndex = 0, class Epilogue>
void launch_with_tile(gemm::TileShape tile, const gpu::Stream& stream, const gemm::DenseOperands& operands,
                      const Epilogue& epilogue, unsigned* job_claims) {
  if constexpr (kIndex + 1 < kTileCount<kMajorB>) {
    if (tile != gemm::kTiles[kIndex])
      return launch_with_tile<kMajorB, kIndex + 1>(tile, stream, operands, epilogue, job_claims);
  }
  gemm::sm90::launch_dense_gemm<gemm::kTiles[kIndex], kMajorB>(stream, operands, epilogue, job_claims);
}

template <Major kMajorB>
void launch_major(const gpu::Stream& stream, const Plain& problem, unsigned* job_claims) {
  gpu::with_16_bit_type(problem.operands.dtype, [&]<class T>(T) {
    const AddResidual<T> epilogue{view_of<T>(problem.out), view_of<float>(problem.out), problem.residual,
                                  problem.is_float32};
    launch_with_tile<kMajorB>(tile_for<kMajorB>(problem.operands, stream.device()), stream, problem.operands, epilogue,
                              job_claims);
  });
}

}  // namespace

void launch_plain(const gpu::Stream& stream, const Plain& problem, unsigned* job_claims) {
  (problem.is_backward ? launch_major<Major::kMN> : launch_major<Major::kK>)(stream, problem, job_claims);
}

void run_sm90(const Plain& problem, Arena& arena, const Site& site) {
  auto* const job_claims = arena.take<unsigned>(1);
  if (!arena.is_measuring() && problem.operands.rows() > 0) launch_plain(gpu::Stream(site), problem, job_claims);
}

}  // namespace arcweld::dense
