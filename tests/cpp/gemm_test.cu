// src/gemm alone, layer by layer. Operands are small integers, so every result is exact.
#include <random>

#include "backends.h"
#include "gemm/epilogues/stores.cuh"
#include "gemm/portable/mainloop.cuh"
#include "gemm/schedulers/grouped_schedulers.cuh"
#include "gemm/schedulers/tile_scheduler.cuh"
#include "gemm/sm90/mainloop.cuh"

namespace arcweld::testing {
namespace {

using gemm::Major;
using Half = gpu::Float16;

// Rows along M or N, by K. It is stored either way round, with entries from -1 to 1.
class Operand {
 public:
  Operand(int size, int k_size, Major major, unsigned seed)
      : stored_(major == Major::kK ? Matrix<const Half>{nullptr, size, k_size, k_size}
                                   : Matrix<const Half>{nullptr, k_size, size, size}),
        major_(major),
        values_(draw(size * k_size, seed)),
        buffer_(Device::cuda(), std::vector<Half>(values_.begin(), values_.end())) {
    stored_.data = buffer_.span().data();
  }

  [[nodiscard]] const Matrix<const Half>& stored() const { return stored_; }
  [[nodiscard]] float at(int mn, int k) const {
    return values_[major_ == Major::kK ? mn * stored_.cols + k : k * stored_.cols + mn];
  }

 private:
  static std::vector<float> draw(int count, unsigned seed) {
    std::minstd_rand random(seed);
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(random() % 3) - 1;
    return values;
  }

  Matrix<const Half> stored_;
  Major major_;
  std::vector<float> values_;
  Buffer<Half> buffer_;
};

// `term(row, col, k)` is one of a result's products.
template <class T, class Term>
void expect_sums(const Buffer<T>& out, int cols, int k_size, const Term& term) {
  const std::vector<T> results = out.read();
  for (int index = 0; index < std::ssize(results); ++index) {
    float sum = 0;
    for (int k = 0; k < k_size; ++k) sum += term(index / cols, index % cols, k);
    ASSERT_EQ(static_cast<float>(results[index]), sum) << "at " << index / cols << ", " << index % cols;
  }
}

template <class T>
Buffer<T> unwritten(int count) {
  return {Device::cuda(), std::vector<T>(count, T(kNaN))};
}

template <Major kMajorA, Major kMajorB>
struct OneTile {
  using Step = gemm::sm90::KStep<sizeof(Half)>;
  using Acc = gemm::Accumulator<2, 128>;
  using A = gemm::sm90::SharedTile<Step, Acc::kStrips * Acc::kStripRows, kMajorA>;
  using B = gemm::sm90::SharedTile<Step, Acc::kCols, kMajorB>;
  using Map = gemm::sm90::Mapped<Matrix<const Half>>;
  static constexpr int kStages = 2;

  A a[kStages];
  B b[kStages];
  gemm::sm90::Ring<kStages, 1> ring;
};

// One warpgroup owns the tile. Its first thread also loads each k-step.
template <class Block>
__global__ void one_tile_kernel(const __grid_constant__ typename Block::Map a,
                                const __grid_constant__ typename Block::Map b, int k_size, Matrix<float> out) {
  using namespace gemm::sm90;
  using Acc = Block::Acc;
  auto& block = gpu::dynamic_shared<Block>();
  if (gpu::thread_index() == 0) block.ring.init_barriers(kWarpsPerWarpgroup);
  gpu::publish_shared_to_tma();
  __syncthreads();
  gpu::await_previous_kernel();

  Acc acc{};
  auto filling = RingCursor<Block::kStages>::of_producer();
  RingCursor<Block::kStages> cursor;
  for (int k = 0; k < k_size; k += Block::Step::kK, filling.advance(), cursor.advance()) {
    auto& a_tile = block.a[cursor.stage];
    auto& b_tile = block.b[cursor.stage];
    if (gpu::thread_index() == 0) {
      gpu::Barrier& landed = block.ring.acquire(filling, sizeof(a_tile) + sizeof(b_tile));
      TileLoader<typename Block::A, 1>::load_alone(a_tile, a, {}, 0, k, landed);
      TileLoader<typename Block::B, 1>::load_alone(b_tile, b, {}, 0, k, landed);
    }
    __syncwarp();
    block.ring.await_full(cursor);
    mma<Half, true>(acc, a_tile, 0, b_tile);
    await_mma(acc);
    block.ring.release(cursor.stage);
  }
  acc.transform([&](float sum, int r, int c) {
    if (Acc::row(r) < out.rows && Acc::col(c) < out.cols) *out.at(Acc::row(r), Acc::col(c)) = sum;
    return sum;
  });
}

// All the rows of one group.
struct OneGroup {
  [[nodiscard]] ARCWELD_INLINE std::pair<int, int> owned(int /*index*/) const { return {0, rows}; }

  int count = 1;
  int rows;
};

class Gemm : public OnBackend {
 protected:
  static gpu::Stream stream() { return gpu::Stream({device(), GetParam(), context()}); }

  // Ragged on all three sides, and with k-steps for more than a lap of the ring.
  template <Major kMajorA, Major kMajorB>
  static void check_one_tile() {
    using Block = OneTile<kMajorA, kMajorB>;
    constexpr int kRows = 120;
    constexpr int kCols = 104;
    constexpr int kK = 296;
    const Operand a(kRows, kK, kMajorA, 1);
    const Operand b(kCols, kK, kMajorB, 2);
    const auto out = unwritten<float>(kRows * kCols);
    stream().launch(one_tile_kernel<Block>,
                    {.blocks = 1, .threads = gpu::kWarpgroupSize, .shared_bytes = sizeof(Block)},
                    gemm::sm90::TileLoader<typename Block::A, 1>::map(a.stored()),
                    gemm::sm90::TileLoader<typename Block::B, 1>::map(b.stored()), kK,
                    Matrix<float>{out.span().data(), kRows, kCols, kCols});
    expect_sums(out, kCols, kK, [&](int row, int col, int k) { return a.at(row, k) * b.at(col, k); });
  }

  template <class Mainloop>
  static void check_mainloop(int rows, int cols, int k_size) {
    const Operand a(rows, k_size, Major::kK, 1);
    const Operand b(cols, k_size, Major::kMN, 2);
    const auto out = unwritten<Half>(rows * cols);
    const Buffer<unsigned> job_claims(device(), {0});
    const gemm::Gemm<Half, Major::kK, Major::kMN> problem{
        a.stored(), b.stored(), {out.span().data(), rows, cols, cols}};
    Mainloop::launch(stream(), job_claims.span().data(), problem, gemm::TileScheduler<Mainloop>({rows}, cols, {k_size}),
                     gemm::Store{});
    expect_sums(out, cols, k_size, [&](int row, int col, int k) { return a.at(row, k) * b.at(col, k); });
    EXPECT_EQ(job_claims.read()[0], 0U);
  }

  // Ragged tiles with several laps of the ring, and then enough jobs for the workers to claim some.
  template <class Mainloop>
  static void check_mainloop() {
    check_mainloop<Mainloop>(299, 392, 712);
    check_mainloop<Mainloop>(3900, 3608, 8);
  }
};

TEST_P(Gemm, MultipliesOneTileInEachLayout) {
  check_one_tile<Major::kK, Major::kK>();
  check_one_tile<Major::kK, Major::kMN>();
  check_one_tile<Major::kMN, Major::kK>();
  check_one_tile<Major::kMN, Major::kMN>();
}

TEST_P(Gemm, RunsTheCooperativeMainloop) { check_mainloop<gemm::CooperativeMainloop>(); }
TEST_P(Gemm, RunsThePingPongMainloop) { check_mainloop<gemm::PingPongMainloop>(); }
TEST_P(Gemm, RunsThePortableMainloop) { check_mainloop<gemm::PortableMainloop>(); }

TEST_P(Gemm, GathersZerosForASourceThatDoesNotExist) {
  using Mainloop = gemm::CooperativeMainloop;
  constexpr int kRows = 200;
  constexpr int kCols = 72;
  constexpr int kK = 333;
  constexpr int kSources = 50;
  const Operand a(kRows, kSources, Major::kMN, 1);
  const Operand b(kCols, kK, Major::kMN, 2);
  std::vector<int> sources(kK);
  for (int k = 0; k < kK; ++k) sources[k] = k * 7 % (kSources + 4) - 2;
  const Buffer<int> listed(device(), sources);
  const Buffer<unsigned> job_claims(device(), {0});
  const auto out = unwritten<Half>(kRows * kCols);
  const gemm::KGroupedGemm<Half, gemm::Gathered<const Half>> problem{
      {a.stored(), listed.span().data()}, {b.stored()}, {{out.span().data(), kRows, kCols, kCols}, 1, kCols}};
  Mainloop::launch(stream(), job_claims.span().data(), problem,
                   gemm::KGroupedScheduler<Mainloop, OneGroup>({.rows = kK}, kRows, kCols), gemm::Store{});
  expect_sums(out, kCols, kK, [&](int row, int col, int k) {
    return sources[k] >= 0 && sources[k] < kSources ? a.at(row, sources[k]) * b.at(col, k) : 0;
  });
}

INSTANTIATE_TEST_SUITE_P(Backends, Gemm, ::testing::Values(Backend::kHopper), backend_name);

}  // namespace
}  // namespace arcweld::testing
