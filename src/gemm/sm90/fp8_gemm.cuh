// The dense GEMM with its first term in E4M3, on the large tile alone.
//
// K-major FP8 lies in memory as 16-bit elements of half the K do, so the producer is the dense GEMM's own. A consumer
// sums that term inside the tensor cores, scales the accumulator's rows and columns, and then adds the other terms.
#pragma once

#include "gemm/sm90/dense_gemm.cuh"

namespace arcweld::gemm::sm90 {

enum class E4m3 : std::uint8_t {};

template <>
struct KStep<1> {
  static constexpr int kElementBytes = 1;
  static constexpr int kK = kSwizzleBytes;
  static constexpr int kMmaK = 32;
  static constexpr bool kTakesMNMajor = false;

  template <std::same_as<E4m3> Element, Major kMajorA, Major kMajorB>
  ARCWELD_DEVICE static void wgmma(float (&acc)[128], uint64_t a, uint64_t b, bool accumulate) {
    // clang-format off
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %130, 0;\n"
                 "wgmma.mma_async.sync.aligned.m64n256k32.f32.e4m3.e4m3 {" ARCWELD_NAMES_128 "}, %128, %129, p, 1, 1; }"
                 : ARCWELD_ACC_128
                 : "l"(a), "l"(b), "r"(static_cast<int>(accumulate)));
    // clang-format on
  }
};

struct Fp8Problem : DenseProblem {
  Scales scales;
};

using Fp8Config = DenseConfig<kLargeTile, Major::kK>;

class Fp8Block : public DenseBlock<Fp8Config> {
 public:
  template <RowEpilogue Epilogue>
  ARCWELD_DEVICE void consume(ConsumerWarp warp, const Fp8Problem& problem, const Order& order,
                              const Epilogue& epilogue) {
    using Element = Epilogue::Element;
    const int strip = warp.index * kWarpRows / Fp8Config::kStripRows;
    const int first_row = strip * Fp8Config::kStripRows;
    const int fp8_steps = problem.term_steps[0];
    DeferredRows<kN, Epilogue> rows(staging_[warp.index], problem.parts, problem.rows, epilogue);
    Cursor cursor;
    for_each_job<true>(order, [&](int job) __attribute__((always_inline)) {
      Acc acc;
      int previous = issue_fp8_step<false>(acc, first_row, cursor);
      int step = 1;
      const auto multiply_until = [&](int end) __attribute__((always_inline)) {
#pragma unroll 1
        for (; step < end; ++step) {
          const int current = issue_fp8_step<true>(acc, first_row, cursor);
          gpu::wgmma_await<1>();
          ring_.release(previous);
          previous = current;
        }
      };
      rows.run([&](int pass) __attribute__((always_inline)) {
        multiply_until((2 * pass + 2 + strip) * fp8_steps / (2 * rows.kPasses + 2));
      });
      const GridPlace corner = order.corner(gpu::computed_here(job), rank());
      const int warp_row = corner.row + warp.index * kWarpRows;
      const LaneScales scales = load_scales(problem, warp_row, corner.col);
      multiply_until(fp8_steps);
      // The staging memory is free from the end of `run` until `hold`.
      auto* const col_scales = reinterpret_cast<ScalePack*>(&staging_[warp.index]);
      col_scales[gpu::lane_index()] = scales.cols;
      __syncwarp();
      rows.aim_at(warp_row, corner.col);
      await_mma(acc);
      ring_.release(previous);
      scale(acc, scales.rows, col_scales);
#pragma unroll 1
      for (step = fp8_steps; step < problem.steps; ++step) {
        const int stage = stages_.issue_step<Element, true>(acc, first_row, ring_, cursor);
        await_mma(acc);
        ring_.release(stage);
      }
      if (problem.has_bias) add_bias<Element>(acc, problem, corner.col);
      rows.hold(acc);
    });
    rows.finish();
  }

 private:
  using A = SharedTile<KStep<1>, Fp8Config::kM, Major::kK>;
  using B = SharedTile<KStep<1>, kN, Major::kK>;
  static_assert(sizeof(A) == sizeof(Fp8Config::A) && sizeof(B) == sizeof(Fp8Config::B));

  struct alignas(16) ScalePack {
    float values[kPackSize];
  };

  // Those of the lane's two rows of the accumulator, and its share of the tile's columns.
  struct LaneScales {
    float rows[Acc::kOwnRows];
    ScalePack cols;
  };

  template <bool kAccumulate>
  ARCWELD_DEVICE int issue_fp8_step(Acc& acc, int first_row, Cursor& cursor) {
    const int stage = cursor.stage;
    ring_.await_full(cursor);
    mma<E4m3, kAccumulate>(acc, reinterpret_cast<const A&>(stages_.a[stage]), first_row,
                           reinterpret_cast<const B&>(stages_.b[stage]));
    cursor.advance();
    return stage;
  }

  // What lies outside the result gets some other row's or column's.
  ARCWELD_DEVICE static LaneScales load_scales(const Fp8Problem& problem, int warp_row, int tile_col) {
    const auto of_row = [&](int r) {
      return problem.scales.rows[min(warp_row + Acc::row(r) % kWarpRows, problem.rows - 1)];
    };
    const Column column = problem.parts.locate<kN>(tile_col, gpu::lane_index() * kPackSize);
    return {{of_row(0), of_row(1)},
            *reinterpret_cast<const ScalePack*>(problem.scales.cols + (column.is_live ? column.joined : 0))};
  }

  ARCWELD_DEVICE static void scale(Acc& acc, const float (&rows)[Acc::kOwnRows], const ScalePack* cols) {
#pragma unroll
    for (int pack = 0; pack < kN / kPackSize; ++pack) {
      const float2 pair = *reinterpret_cast<const float2*>(cols[pack].values + Acc::first_col());
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& sum = acc.at(i / 2, 2 * pack + i % 2);
        sum = sum * rows[i / 2] * (i % 2 == 0 ? pair.x : pair.y);
      }
    }
    gpu::pin_registers(acc.strips[0]);  // Ahead of the next wgmma's fence.
  }
};

template <RowEpilogue Epilogue>
__global__ void __launch_bounds__(Fp8Config::kThreads, Fp8Config::kBlocksPerSm)
    fp8_gemm_kernel(const __grid_constant__ Fp8Problem problem, const __grid_constant__ Fp8Config::Order order,
                    const __grid_constant__ Epilogue epilogue, unsigned* job_claims) {
  static_assert(sizeof(Fp8Block) == sizeof(DenseBlock<Fp8Config>));
  run_block<Fp8Block>(problem, order, epilogue, job_claims);
}

// Every B is K-major.
template <RowEpilogue Epilogue>
void launch_fp8_gemm(const gpu::Stream& stream, const DenseOperands& operands, const Epilogue& epilogue,
                     unsigned* job_claims) {
  const Fp8Problem problem{make_problem<Fp8Config>(operands), operands.scales};
  launch_jobs<Fp8Config>(stream, fp8_gemm_kernel<Epilogue>, problem, epilogue, job_claims);
}

}  // namespace arcweld::gemm::sm90
