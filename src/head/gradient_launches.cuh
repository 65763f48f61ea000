// The two products of a slab of dz.
#pragma once

#include "gemm/epilogues/stores.cuh"
#include "gemm/problems.cuh"
#include "gemm/schedulers/tile_scheduler.cuh"
#include "head/gradient_products.cuh"

namespace arcweld::head {

template <class Kernels>
void GradientProducts<Kernels>::multiply(const gpu::Stream& stream, const Slab& slab,
                                         const PackedHidden& hidden) const {
  using gemm::Major;
  const int width = head_.width;
  const float* factor = &live_.summary->gradient_factor;
  Kernels::with_type(head_.hidden.dtype, [&]<class T>(T) {
    const Matrix<const T> dz = slab.matrix<T>(head_.tokens);
    if (gradients_.hidden.is_wanted()) {
      const Matrix<const T> weight = weight_matrix<T>(head_).row_range(slab.first, slab.cols);
      Mainloop::launch(
          stream, live_.job_claims, gemm::Gemm<T, Major::kK, Major::kMN>{dz, weight, {}, head_.allows_tf32},
          gemm::SplitKScheduler<Mainloop>{live_.hidden_split, live_.extent(), &live_.summary->cut, width, slab.cols},
          gemm::AddToTotals{.totals = hidden_totals_, .overwrite = slab.first == 0});
    }
    if (!gradients_.weight.is_wanted()) return;

    const auto rows_of = [&]<class Out>(Out) {
      return Matrix<Out>{static_cast<Out*>(gradients_.weight.data) + int64_t{slab.first} * width, slab.cols, width,
                         width};
    };
    gemm::Gemm<T, Major::kMN, Major::kMN> product{dz, hidden.matrix<T>(), {}, head_.allows_tf32};
    if (gradients_.weight.dtype == DType::kFloat32) {
      // A chunk of tokens makes shallow tiles, beside which adding to memory is a heavy epilogue.
      using HeavyMainloop = Kernels::ScoreMainloop;
      HeavyMainloop::launch(
          stream, live_.job_claims, product, gemm::TileScheduler<HeavyMainloop>({slab.cols}, width, live_.extent()),
          gemm::AddToTotals{.totals = rows_of(float{}), .overwrite = !gradients_.accumulate, .factor = factor});
    } else if constexpr (sizeof(T) == 2) {
      product.out = rows_of(T{});
      Mainloop::launch(stream, live_.job_claims, product,
                       gemm::TileScheduler<Mainloop>({slab.cols}, width, live_.extent()), gemm::ScaleAndStore{factor});
    }
  });
}

}  // namespace arcweld::head
