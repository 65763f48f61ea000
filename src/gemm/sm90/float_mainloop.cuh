// Hopper's mainloop for floats: the portable mainloop's copies, tiles and bits, on wgmma. It takes any strides.
//
// wgmma reads B from shared memory, where it can neither round floats nor transpose them. So at each k-step the block
// passes B through its registers, into panels that wgmma can read. A stays in registers. Meanwhile the multiprocessor's
// other block has the tensor cores.
#pragma once

#include "cuda/ptx_sm90.cuh"
#include "cuda/wgmma_tf32.cuh"
#include "gemm/portable/mainloop.cuh"

namespace arcweld::gemm {
namespace sm90 {

class FloatMma {
  using Acc = portable::Acc;
  static constexpr int kStepK = portable::kStepK<float>;
  static constexpr int kMmaK = portable::kMmaK<float>;
  static constexpr int kMmas = kStepK / kMmaK;

  // One k-step of B, K-major, in the 128-byte swizzle.
  class alignas(1024) Panel {
   public:
    // What `read_rows` gave.
    ARCWELD_DEVICE void write(const uint32_t (&values)[4], int strip, int mma) {
      const int lane = gpu::lane_index();
      const int row = strip * Acc::kStripRows + gpu::warp_index() * 16 + lane % 16;
      gpu::store_matrices<false>(&vectors_[row][(2 * mma + lane / 16) ^ (lane % 8)], values);
    }

    [[nodiscard]] ARCWELD_DEVICE uint64_t describe(int mma) const {
      return gpu::advance_operand(gpu::describe_operand(gpu::shared_address(this), sizeof(Panel)),
                                  sizeof(float) * kMmaK * mma);
    }

   private:
    gpu::Vector<float> vectors_[portable::kTileSize][2 * kMmas];
  };

  static constexpr int kStages =
      kStagesThatFit<bytes_left(kHopperSmBytes, portable::kBlocksPerSm, 2 * sizeof(Panel)), portable::kStageBytes>;

 public:
  template <class Problem>
  struct Shared {
    Panel high;
    Panel low;
    portable::Stage<Problem> stages[kStages];
  };

  template <class Problem>
  ARCWELD_DEVICE static void sum(const Problem& problem, const Tile& tile, Acc& acc) {
    auto& shared = gpu::dynamic_shared<Shared<Problem>>();
    const int steps = ceil_div(tile.k_size, kStepK);
    // Every k-step ends its reads of its stage with a barrier, so the tile before has left them all.
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) shared.stages[step].load(problem, tile, step);
    acc.clear();
    tf32::Totals<Acc> totals;
    const auto for_each_step = [&](const auto& multiply) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        totals.before_step(step, acc);
        gpu::await_copies<kStages - 1>();
        __syncthreads();  // Shows the stage, and frees the panels.
        auto& stage = shared.stages[step % kStages];
        multiply(stage, [&] { stage.load(problem, tile, step + kStages); });
      }
    };
    if (tf32::is_allowed(problem)) {
      for_each_step([&](const auto& stage, const auto& refill) { multiply_whole(stage, shared.high, acc, refill); });
    } else {
      for_each_step([&](const auto& stage, const auto& refill) {
        multiply_high_low(stage, shared.high, shared.low, acc, refill);
      });
    }
    totals.finish(steps, acc);
  }

 private:
  template <class Stage, class Refill>
  ARCWELD_DEVICE static void multiply_whole(const Stage& stage, Panel& panel, Acc& acc, const Refill& refill) {
    uint32_t rows[Acc::kStrips][kMmas][4];
    uint32_t cols[Acc::kStrips][kMmas][4];
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) read_strip(cols[strip], stage.b, strip);
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) read_strip(rows[strip], stage.a, strip);
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        tf32::round(cols[strip][mma]);
        panel.write(cols[strip][mma], strip, mma);
        tf32::round(rows[strip][mma]);
        gpu::pin_registers(rows[strip][mma]);
      }
    }
    gpu::publish_shared_to_tma();
    __syncthreads();  // Shows the panel, and frees the stage.

    for (auto& strip : acc.strips) gpu::pin_registers(strip);
    gpu::wgmma_begin();
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) {
#pragma unroll
      for (int strip = 0; strip < Acc::kStrips; ++strip) {
        gpu::wgmma_tf32(acc.strips[strip], rows[strip][mma], panel.describe(mma), true);
      }
    }
    gpu::wgmma_commit();
    refill();
    gpu::wgmma_await<0>();
    for (auto& strip : acc.strips) gpu::pin_registers(strip);
  }

  // Beside the accumulator, the registers have room for one strip's parts, and for one of its two partial sums.
  template <class Stage, class Refill>
  ARCWELD_DEVICE static void multiply_high_low(const Stage& stage, Panel& high, Panel& low, Acc& acc,
                                               const Refill& refill) {
    uint32_t cols[Acc::kStrips][kMmas][4];
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) read_strip(cols[strip], stage.b, strip);
#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        const tf32::HighLow parts(cols[strip][mma]);
        high.write(parts.high, strip, mma);
        low.write(parts.low, strip, mma);
      }
    }
    gpu::publish_shared_to_tma();

#pragma unroll
    for (int strip = 0; strip < Acc::kStrips; ++strip) {
      uint32_t whole[kMmas][4];
      read_strip(whole, stage.a, strip);
      tf32::HighLow rows[kMmas];
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        rows[mma] = tf32::HighLow(whole[mma]);
        gpu::pin_registers(rows[mma].high);
        gpu::pin_registers(rows[mma].low);
      }
      __syncthreads();  // The first shows the panels, and the last frees the stage.

      float partial[2 * Acc::kOwnCols];
      gpu::wgmma_begin();
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        gpu::wgmma_tf32(partial, rows[mma].low, high.describe(mma), mma > 0);
        gpu::wgmma_tf32(partial, rows[mma].high, low.describe(mma), true);
      }
      gpu::wgmma_commit();
      gpu::wgmma_await<0>();
      gpu::pin_registers(partial);
      tf32::add_corrections(acc.strips[strip], partial);

      gpu::pin_registers(acc.strips[strip]);
      gpu::wgmma_begin();
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) gpu::wgmma_tf32(partial, rows[mma].high, high.describe(mma), mma > 0);
      gpu::wgmma_commit();
      if (strip == Acc::kStrips - 1) refill();
      gpu::wgmma_await<0>();
      gpu::pin_registers(partial);
      tf32::add_leading(acc.strips[strip], partial);
    }
  }

  template <class Operand>
  ARCWELD_DEVICE static void read_strip(uint32_t (&out)[kMmas][4], const Operand& operand, int strip) {
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) operand.read_rows(out[mma], strip * Acc::kStripRows, mma * kMmaK);
  }
};

}  // namespace sm90

using FloatMainloop = portable::Mainloop<sm90::FloatMma>;

}  // namespace arcweld::gemm
