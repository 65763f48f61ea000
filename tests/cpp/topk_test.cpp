#include "arcweld/decode/topk.h"

#include <algorithm>
#include <climits>
#include <numeric>
#include <random>

#include "backends.h"
#include "decode/topk_math.h"

namespace arcweld::testing {
namespace {

TEST(TopkMath, LevelsOrderAsScoresDo) {
  constexpr float kTiny = std::numeric_limits<float>::denorm_min();
  uint32_t previous = 0;
  for (const float score : {-kInfinity, kLowest, -1.0F, -kTiny, 0.0F, kTiny, 1.0F, 1e29F, kInfinity}) {
    EXPECT_GT(topk::to_level(score), previous);
    previous = topk::to_level(score);
    EXPECT_EQ(topk::to_score(previous), score);
  }
  EXPECT_EQ(topk::to_level(-0.0F), topk::to_level(0.0F));
  EXPECT_EQ(topk::to_level(kNaN), topk::to_level(-kInfinity));
  EXPECT_EQ(topk::to_level(-kNaN), topk::to_level(-kInfinity));
  EXPECT_GT(topk::to_key(1, 3), topk::to_key(1, 4));
}

TEST(TopkMath, DivisorIsExactAroundTheFirstAndLastMultiples) {
  std::vector<int> divisors(3000);
  std::iota(divisors.begin(), divisors.end(), 1);
  divisors.insert(divisors.end(), {65535, 65537, (1 << 29) + 1, (1 << 30) - 1, 1 << 30});
  for (const int divisor : divisors) {
    const int last = INT_MAX / divisor * divisor;
    for (const int dividend : {0, divisor - 1, divisor, last - 1, last, INT_MAX}) {
      ASSERT_EQ(Divisor(divisor).divide(dividend), dividend / divisor) << dividend << " / " << divisor;
    }
  }
}

// Two sequences, of 18 and 5 tokens, in blocks of 4.
class Topk : public OnBackend {
 protected:
  static constexpr int kUnwritten = 77;

  void SetUp() override {
    OnBackend::SetUp();
    if (IsSkipped()) return;
    score_.emplace_back(device(), std::vector<float>{3, 8, 3, kNaN, 9, 99, -1, -2, 99, 99, 99, 99});
    seq_lens_.emplace_back(device(), std::vector<int>{18, 5});
  }

  [[nodiscard]] BlockTopkInputs inputs() const {
    return {.score = score_[0].view(DType::kFloat32, {1, 2, 6}),
            .seq_lens = seq_lens_[0].view(DType::kInt32, {2}),
            .block_size = 4,
            .k = 3};
  }

  static Buffer<int> unwritten(int size) { return {device(), std::vector(size, kUnwritten)}; }

 private:
  std::vector<Buffer<float>> score_;
  std::vector<Buffer<int>> seq_lens_;
};

TEST_P(Topk, SelectsAscendingIdsAndWritesNoFurther) {
  const Buffer<int> out = unwritten(7);
  block_topk(inputs(), out.view(DType::kInt32, {1, 2, 3}), context());
  EXPECT_EQ(out.read(), (std::vector{0, 1, 4, 0, 1, -1, kUnwritten}));
}

TEST_P(Topk, MapsTheSelectionToPages) {
  std::vector<int> places(40);
  std::iota(places.begin(), places.end(), 100);
  const Buffer<int> req_to_token(device(), places);
  const Buffer<std::int64_t> slot_ids(device(), {1, 0});
  const Buffer<int> table = unwritten(13);
  const Buffer<int> lengths = unwritten(3);
  block_topk_pages(inputs(), {req_to_token.view(DType::kInt32, {2, 20}), slot_ids.view(DType::kInt64, {2}), 2},
                   {table.view(DType::kInt32, {2, 6}), lengths.view(DType::kInt32, {2})}, context());
  EXPECT_EQ(table.read(), (std::vector{60, 61, 62, 63, 68, 69, 50, 51, 52, 53, 0, 0, kUnwritten}));
  EXPECT_EQ(lengths.read(), (std::vector{10, 5, kUnwritten}));
}

std::vector<int> select_by_sorting(const std::vector<float>& scores, int k) {
  std::vector<int> ids(scores.size());
  std::iota(ids.begin(), ids.end(), 0);
  std::ranges::sort(ids, {}, [&](int id) { return std::pair(-scores[id], id); });
  ids.resize(k);
  std::ranges::sort(ids);
  return ids;
}

// Distinct scores, tied ones, and high ones that fall to few threads. The buffers have not a byte to spare.
TEST_P(Topk, AgreesWithSorting) {
  for (const int count : {200, 1000, 9000}) {
    for (const auto& [levels, boost] : {std::pair{1U << 20U, 0U}, {3U, 0U}, {1U << 20U, 1U << 20U}}) {
      std::mt19937 generator(count);
      std::vector<float> scores(count);
      for (int id = 0; id < count; ++id) {
        scores[id] = static_cast<float>(generator() % levels + (id % 32 == 0 ? boost : 0));
      }
      const Buffer<float> score(device(), scores);
      const Buffer<int> seq_lens(device(), {count});
      for (const int k : {16, 32, 100}) {
        const Buffer<int> out = unwritten(k);
        block_topk({score.view(DType::kFloat32, {1, 1, count}), seq_lens.view(DType::kInt32, {1}), 1, k},
                   out.view(DType::kInt32, {1, 1, k}), context());
        EXPECT_EQ(out.read(), select_by_sorting(scores, k)) << count << " blocks, " << levels << " levels, k " << k;
      }
    }
  }
}

TEST_P(Topk, RefusesABadOutputBeforeWriting) {
  const Buffer<int> out = unwritten(6);
  EXPECT_THROW(block_topk(inputs(), out.view(DType::kInt32, {1, 2, 2}), context()), ValueError);
  EXPECT_THROW(block_topk(inputs(), out.view(DType::kFloat32, {1, 2, 3}), context()), TypeError);
  EXPECT_EQ(out.read(), std::vector(6, kUnwritten));
}

INSTANTIATE_TEST_SUITE_P(Backends, Topk, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
