#include "arcweld/moe/routing.h"

#include <cstdint>
#include <limits>
#include <random>

#include "backends.h"

namespace arcweld::testing {
namespace {

using std::int64_t;

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// A random routing with some slots skipped, and its plan as the definition gives it.
struct Example {
  static constexpr int64_t kSlots = 5;

  Example(int64_t tokens, int experts, int pad_to) : tokens(tokens), experts(experts), pad_to(pad_to) {
    std::minstd_rand random(experts);
    for (int64_t& id : ids) id = static_cast<int64_t>(random() % (experts + 2)) - 1;
    for (int expert = 0, row = 0; expert < experts; ++expert) {
      row = (row + pad_to - 1) / pad_to * pad_to;
      begins.push_back(row);
      for (size_t slot = 0; slot < ids.size(); ++slot) {
        if (ids[slot] == expert) rows[slot] = row++;
      }
      ends.push_back(row);
    }
  }

  int64_t tokens;
  int experts;
  int pad_to;
  std::vector<int64_t> ids = std::vector<int64_t>(tokens * kSlots);
  std::vector<int> rows = std::vector<int>(ids.size(), -1);
  std::vector<int> begins;
  std::vector<int> ends;
};

// Small whole numbers, so that every result is exact.
std::vector<float> pattern(int64_t count, int period) {
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = static_cast<float>(i % period - 2);
  return values;
}

class Routing : public OnBackend {
 protected:
  static Buffer<float> blank(int64_t count) { return {device(), std::vector(count, kNaN)}; }
};

TEST_P(Routing, PlansAsTheDefinitionSays) {
  for (const Example& example : {Example(3, 4, 1), Example(150, 700, 8), Example(2000, 6, 16), Example(900, 1500, 1)}) {
    const Dims slots = {example.tokens, Example::kSlots};
    const Buffer ids(device(), example.ids);
    const Buffer rows(device(), std::vector(example.ids.size(), -7));
    const Buffer begins(device(), std::vector(example.experts, -7));
    const Buffer ends(device(), std::vector(example.experts, -7));
    const MoeRouting routing{ids.view(DType::kInt64, slots), example.experts, example.pad_to};
    call(moe_plan_workspace_bytes, moe_plan, routing, rows.view(DType::kInt32, slots),
         begins.view(DType::kInt32, {example.experts}), ends.view(DType::kInt32, {example.experts}));
    EXPECT_EQ(rows.read(), example.rows);
    EXPECT_EQ(begins.read(), example.begins);
    EXPECT_EQ(ends.read(), example.ends);
    EXPECT_LE(example.ends.back(), moe_num_rows(routing));
    EXPECT_EQ(moe_num_rows(routing) % example.pad_to, 0);
  }
}

TEST_P(Routing, StacksCounts) {
  constexpr int kExperts = 600;
  const Buffer counts(device(), std::vector(kExperts, 3));
  const Buffer begins(device(), std::vector(kExperts, -7));
  const Buffer ends(device(), std::vector(kExperts, -7));
  moe_plan_from_counts(counts.view(DType::kInt32, {kExperts}), 2000, begins.view(DType::kInt32, {kExperts}),
                       ends.view(DType::kInt32, {kExperts}), context());
  std::vector<int> expected(kExperts + 1);
  for (int expert = 0; expert <= kExperts; ++expert) expected[expert] = 3 * expert;
  EXPECT_EQ(begins.read(), std::vector(expected.begin(), expected.end() - 1));
  EXPECT_EQ(ends.read(), std::vector(expected.begin() + 1, expected.end()));
}

// Combine's gradient goes back through dispatch, and dispatch's result through combine.
TEST_P(Routing, GoesThereAndBack) {
  const Example example(9, 4, 4);
  const int64_t tokens = example.tokens;
  const int64_t num_rows = example.ends.back() + 3;
  const Dims slots = {tokens, Example::kSlots};
  const Buffer rows(device(), example.rows);
  const Buffer begins(device(), example.begins);
  const Buffer ends(device(), example.ends);
  const MoePlan plan{rows.view(DType::kInt32, slots), {begins.view(DType::kInt32, {4}), ends.view(DType::kInt32, {4})}};

  for (const int64_t width : {7, 4100}) {
    const std::vector<float> x = pattern(tokens * width, 5);
    const std::vector<float> weights = pattern(tokens * Example::kSlots, 7);
    std::vector<float> copies(num_rows * width);
    std::vector<float> scaled(num_rows * width);
    std::vector<float> sums(x.size());
    std::vector<float> dots(weights.size());
    for (int64_t slot = 0; slot < std::ssize(weights); ++slot) {
      for (int64_t column = 0; column < width && example.rows[slot] >= 0; ++column) {
        const int64_t at = slot / Example::kSlots * width + column;
        copies[example.rows[slot] * width + column] = x[at];
        sums[at] += scaled[example.rows[slot] * width + column] = weights[slot] * x[at];
        dots[slot] += x[at] * x[at];
      }
    }

    const auto by_token = [&](const Buffer<float>& buffer) { return buffer.view(DType::kFloat32, {tokens, width}); };
    const auto by_row = [&](const Buffer<float>& buffer) { return buffer.view(DType::kFloat32, {num_rows, width}); };
    const auto by_slot = [&](const Buffer<float>& buffer) { return buffer.view(DType::kFloat32, slots); };
    const Buffer input(device(), x);
    const Buffer factors(device(), weights);
    const Buffer y = blank(num_rows * width);
    const Buffer out = blank(tokens * width);
    const Buffer grad_y = blank(num_rows * width);
    const Buffer grad_weights = blank(std::ssize(weights));
    const Buffer grad_x = blank(tokens * width);
    moe_dispatch(by_token(input), plan, by_row(y), context());
    moe_combine(by_row(y), by_slot(factors), plan, by_token(out), context());
    moe_combine_backward(by_row(y), by_slot(factors), plan, by_token(input), {by_row(grad_y), by_slot(grad_weights)},
                         context());
    moe_dispatch_backward(by_row(grad_y), plan, by_token(grad_x), context());
    EXPECT_EQ(y.read(), copies);
    EXPECT_EQ(out.read(), sums);
    EXPECT_EQ(grad_y.read(), scaled);
    EXPECT_EQ(grad_weights.read(), dots);
    EXPECT_EQ(grad_x.read(), sums);
  }
}

INSTANTIATE_TEST_SUITE_P(Backends, Routing, all_backends(), backend_name);

}  // namespace
}  // namespace arcweld::testing
