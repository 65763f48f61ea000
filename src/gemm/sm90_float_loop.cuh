// Hopper's main loop for floats: the portable loop's copies, tiles and bits, on wgmma. It takes any strides.
//
// wgmma reads B from shared memory, where it can neither round floats nor transpose them. So at each step the block
// passes B through its registers, into panels that wgmma can read. A stays in registers. Meanwhile the multiprocessor's
// other block has the tensor cores.
#pragma once

#include "cuda/ptx_sm90.cuh"
#include "cuda/wgmma_tf32.cuh"
#include "gemm/portable_mainloop.cuh"

namespace arcweld::gemm {
namespace sm90 {

class FloatProducts {
  using Sums = portable::Sums;
  static constexpr int kStages = 2;
  static constexpr int kStepDepth = portable::kStepDepth<float>;
  static constexpr int kMmaDepth = portable::kMmaDepth<float>;
  static constexpr int kMmas = kStepDepth / kMmaDepth;

  // One step of B, depth-major, in the 128-byte swizzle.
  class alignas(1024) Panel {
   public:
    // What `read_rows` gave.
    ARCWELD_DEVICE void write(const uint32_t (&values)[4], int strip, int mma) {
      const int lane = gpu::lane_index();
      const int row = strip * Sums::kStripRows + gpu::warp_index() * 16 + lane % 16;
      gpu::store_matrices<false>(&vectors_[row][(2 * mma + lane / 16) ^ (lane % 8)], values);
    }

    [[nodiscard]] ARCWELD_DEVICE uint64_t describe(int mma) const {
      return gpu::advance_operand(gpu::describe_operand(gpu::shared_address(this), sizeof(Panel)),
                                  sizeof(float) * kMmaDepth * mma);
    }

   private:
    gpu::Vector<float> vectors_[portable::kTileSize][2 * kMmas];
  };

 public:
  template <class Product>
  struct Shared {
    Panel high;
    Panel low;
    portable::Stage<Product> stages[kStages];
  };

  template <class Product>
  ARCWELD_DEVICE static void sum(const Product& product, const Tile& tile, Sums& sums) {
    auto& shared = gpu::dynamic_shared<Shared<Product>>();
    const int steps = ceil_div(tile.depth, kStepDepth);
    // Every step ends its reads of its stage with a barrier, so the tile before has left them all.
#pragma unroll 1
    for (int step = 0; step < kStages; ++step) shared.stages[step].load(product, tile, step);
    sums.clear();
    tf32::Totals<Sums> totals;
    const auto for_each_step = [&](const auto& multiply) {
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        totals.before_step(step, sums);
        gpu::await_copies<kStages - 1>();
        __syncthreads();  // Shows the stage, and frees the panels.
        auto& stage = shared.stages[step % kStages];
        multiply(stage, [&] { stage.load(product, tile, step + kStages); });
      }
    };
    if (tf32::is_allowed(product)) {
      for_each_step([&](const auto& stage, const auto& refill) { multiply_whole(stage, shared.high, sums, refill); });
    } else {
      for_each_step(
          [&](const auto& stage, const auto& refill) { multiply_parts(stage, shared.high, shared.low, sums, refill); });
    }
    totals.finish(steps, sums);
  }

 private:
  template <class Stage, class Refill>
  ARCWELD_DEVICE static void multiply_whole(const Stage& stage, Panel& panel, Sums& sums, const Refill& refill) {
    uint32_t rows[Sums::kStrips][kMmas][4];
    uint32_t cols[Sums::kStrips][kMmas][4];
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) read_strip(cols[strip], stage.b, strip);
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) read_strip(rows[strip], stage.a, strip);
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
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

    for (auto& strip : sums.strips) gpu::pin_registers(strip);
    gpu::wgmma_begin();
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) {
#pragma unroll
      for (int strip = 0; strip < Sums::kStrips; ++strip) {
        gpu::wgmma_tf32(sums.strips[strip], rows[strip][mma], panel.describe(mma), true);
      }
    }
    gpu::wgmma_commit();
    refill();
    gpu::wgmma_await<0>();
    for (auto& strip : sums.strips) gpu::pin_registers(strip);
  }

  // Beside the sums, the registers have room for one strip's parts, and for one of its two partial sums.
  template <class Stage, class Refill>
  ARCWELD_DEVICE static void multiply_parts(const Stage& stage, Panel& high, Panel& low, Sums& sums,
                                            const Refill& refill) {
    uint32_t cols[Sums::kStrips][kMmas][4];
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) read_strip(cols[strip], stage.b, strip);
#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        const tf32::Parts parts(cols[strip][mma]);
        high.write(parts.high, strip, mma);
        low.write(parts.low, strip, mma);
      }
    }
    gpu::publish_shared_to_tma();

#pragma unroll
    for (int strip = 0; strip < Sums::kStrips; ++strip) {
      uint32_t whole[kMmas][4];
      read_strip(whole, stage.a, strip);
      tf32::Parts rows[kMmas];
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        rows[mma] = tf32::Parts(whole[mma]);
        gpu::pin_registers(rows[mma].high);
        gpu::pin_registers(rows[mma].low);
      }
      __syncthreads();  // The first shows the panels, and the last frees the stage.

      float partial[2 * Sums::kOwnCols];
      gpu::wgmma_begin();
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) {
        gpu::wgmma_tf32(partial, rows[mma].low, high.describe(mma), mma > 0);
        gpu::wgmma_tf32(partial, rows[mma].high, low.describe(mma), true);
      }
      gpu::wgmma_commit();
      gpu::wgmma_await<0>();
      gpu::pin_registers(partial);
      tf32::add_corrections(sums.strips[strip], partial);

      gpu::pin_registers(sums.strips[strip]);
      gpu::wgmma_begin();
#pragma unroll
      for (int mma = 0; mma < kMmas; ++mma) gpu::wgmma_tf32(partial, rows[mma].high, high.describe(mma), mma > 0);
      gpu::wgmma_commit();
      if (strip == Sums::kStrips - 1) refill();
      gpu::wgmma_await<0>();
      gpu::pin_registers(partial);
      tf32::add_leading(sums.strips[strip], partial);
    }
  }

  template <class Operand>
  ARCWELD_DEVICE static void read_strip(uint32_t (&out)[kMmas][4], const Operand& operand, int strip) {
#pragma unroll
    for (int mma = 0; mma < kMmas; ++mma) operand.read_rows(out[mma], strip * Sums::kStripRows, mma * kMmaDepth);
  }
};

}  // namespace sm90

using FloatLoop = portable::Loop<sm90::FloatProducts>;

}  // namespace arcweld::gemm
