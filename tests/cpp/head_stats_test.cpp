#include <cmath>
#include <cstdint>

#include "arcweld/head/stats.h"
#include "backends.h"

namespace arcweld::testing {
namespace {

using Floats = std::vector<float>;
using Ids = std::vector<std::int64_t>;
constexpr DType kFloat = DType::kFloat32;

void expect_near(const Floats& values, const Floats& truth) {
  ASSERT_EQ(values.size(), truth.size());
  for (std::size_t i = 0; i < truth.size(); ++i) EXPECT_NEAR(values[i], truth[i], 1e-6) << i;
}

// One token of width 1, whose probabilities are 1/8, 1/2, 1/8 and 1/4. Its target is token 0.
struct Token {
  explicit Token(Device device) : device(device) {}

  [[nodiscard]] Buffer<float> floats(std::int64_t count) const { return {device, Floats(count, 7.0F)}; }

  Device device;
  Buffer<float> hidden{device, {1.0F}};
  Buffer<float> weight{device, {std::log(0.125F), std::log(0.5F), std::log(0.125F), std::log(0.25F)}};
  Buffer<std::int64_t> target{device, {0}};
  Buffer<std::int64_t> listed{device, {3, -1, 0}};
  Buffer<float> logp = floats(1);
  Buffer<float> ids_logp = floats(3);
  Buffer<std::int64_t> top_ids{device, Ids(3)};
  Buffer<float> top_logp = floats(3);

  HeadInputs inputs{hidden.view(kFloat, {1, 1}), weight.view(kFloat, {4, 1}), target.view(DType::kInt64, {1})};
  TensorView list = listed.view(DType::kInt64, {1, 3});
  FullTokenStats with_top{.tokens = {logp.view(kFloat, {1})},
                          .ids_logp = ids_logp.view(kFloat, {1, 3}),
                          .top_ids = top_ids.view(DType::kInt64, {1, 3}),
                          .top_logp = top_logp.view(kFloat, {1, 3})};

  void expect_ids_and_top() const {
    expect_near(ids_logp.read(), {std::log(0.25F), 0, std::log(0.125F)});
    EXPECT_EQ(top_ids.read(), (Ids{1, 3, 0}));
    expect_near(top_logp.read(), {std::log(0.5F), std::log(0.25F), std::log(0.125F)});
  }
};

class HeadStats : public OnBackend {
 protected:
  template <class... Args>
  static void forward(const Args&... args) {
    call(linear_token_stats_full_workspace_bytes, linear_token_stats_full, args...);
  }
};
INSTANTIATE_TEST_SUITE_P(On, HeadStats, all_backends(), backend_name);

TEST_P(HeadStats, ForwardNeedsNoState) {
  const Token t(device());
  const Buffer<float> collision = t.floats(1);
  FullTokenStats outputs = t.with_top;
  outputs.collision = collision.view(kFloat, {1});
  forward(t.inputs, TokenLists{.ids = t.list}, LogitOptions{}, FullHeadState{}, outputs);
  t.expect_ids_and_top();
  expect_near(collision.read(), {std::log(0.34375F)});
}

TEST_P(HeadStats, TwoShardsGiveTheWholeVocabularysResults) {
  constexpr std::int64_t kFloats = FullHeadState::shard_floats(3, 3);
  const Token t(device());
  const Buffer<float> records = t.floats(2 * kFloats);
  HeadInputs inputs = t.inputs;
  for (std::int64_t rank = 0; rank < 2; ++rank) {
    inputs.weight = {t.weight.span().data() + 2 * rank, kFloat, {2, 1}, device()};
    const MutableTensorView own{records.span().data() + rank * kFloats, kFloat, {1, kFloats}, device()};
    forward(inputs, TokenLists{.ids = t.list}, LogitOptions{},
            FullHeadState{{.shard = VocabShard{.range = {2 * rank, 4}, .own = own}}}, t.with_top);
  }
  const VocabShard gathered{.range = {2, 4}, .gathered = records.view(kFloat, {2, 1, kFloats})};
  forward(inputs, TokenLists{.ids = t.list}, LogitOptions{}, FullHeadState{{.shard = gathered}}, t.with_top);
  t.expect_ids_and_top();
}

TEST_P(HeadStats, ASupportsGradientIsWrittenOrAdded) {
  constexpr std::int64_t kScores = 3 + FullHeadState::kExtraScores;
  const Token t(device());
  const Buffer<float> saved = t.floats(HeadState::kSavedFloats);
  const Buffer<float> scores = t.floats(kScores);
  const Buffer<float> grad_weight = t.floats(4);
  const TokenLists lists{.support = t.list};
  const FullHeadState state{{saved.view(kFloat, {1, HeadState::kSavedFloats})}, scores.view(kFloat, {1, kScores})};
  forward(t.inputs, lists, LogitOptions{}, state, FullTokenStats{t.with_top.tokens});
  expect_near(t.logp.read(), {std::log(1.0F / 3)});

  for (const bool accumulate : {false, true}) {
    call(linear_token_stats_full_backward_workspace_bytes, linear_token_stats_full_backward, t.inputs, lists,
         LogitOptions{}, state, FullTokenStatsGradients{{.logp = t.hidden.view(kFloat, {1})}},
         HeadGradients{.weight = grad_weight.view(kFloat, {4, 1}), .accumulate = accumulate});
    const float slope = accumulate ? 4.0F / 3 : 2.0F / 3;
    expect_near(grad_weight.read(), {slope, 0, 0, -slope});
  }
}

TEST_P(HeadStats, IdsAndTheirResultGoTogether) {
  const Token t(device());
  EXPECT_THROW(linear_token_stats_full_workspace_bytes(t.inputs, {}, {}, {}, t.with_top, context()), ValueError);
}

}  // namespace
}  // namespace arcweld::testing
