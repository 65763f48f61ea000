#include "arcweld/linear_attention/delta_rule.h"

#include <bit>
#include <cstdint>

#include "backends.h"

namespace arcweld::testing {
namespace {

using Bits = std::vector<std::uint16_t>;
constexpr int kTokens = 150;
constexpr int kSize = 128;
constexpr int kKeys = 5;
constexpr int kLag = kKeys - 1;

// One head in bfloat16, of integers that it holds exactly.
template <class Value>
Bits tabulate(const Value& value) {
  Bits bits;
  for (int index = 0; index < kTokens * kSize; ++index) {
    bits.push_back(std::bit_cast<std::uint32_t>(static_cast<float>(value(index / kSize, index % kSize))) >> 16U);
  }
  return bits;
}

int value_of(int token, int col) { return token >= 0 && token < kTokens ? 1 + (token + col) % 7 : 0; }

// A table of five entries. Each token overwrites one, and reads the oldest.
struct Table {
  explicit Table(Device device)
      : q(device, tabulate([](int token, int col) { return col == (token + 1) % kKeys; })),
        k(device, tabulate([](int token, int col) { return col == token % kKeys; })),
        v(device, tabulate(value_of)),
        zeros(device, std::vector<float>(kTokens, 0)),
        ones(device, std::vector<float>(kTokens, 1)) {}

  static MutableTensorView view(const Buffer<std::uint16_t>& head) {
    return head.view(DType::kBFloat16, {1, kTokens, 1, kSize});
  }

  [[nodiscard]] ChunkedRuleProblem problem() const {
    const Dims gates{1, kTokens, 1};
    return {.q = view(q),
            .k = view(k),
            .v = view(v),
            .gates = DeltaRuleGates{zeros.view(DType::kFloat32, gates), ones.view(DType::kFloat32, gates)},
            .scale = 1,
            .l2norm = false};
  }

  Buffer<std::uint16_t> q;
  Buffer<std::uint16_t> k;
  Buffer<std::uint16_t> v;
  Buffer<float> zeros;
  Buffer<float> ones;
};

class ChunkedRule : public OnBackend {};
INSTANTIATE_TEST_SUITE_P(On, ChunkedRule, ::testing::Values(Backend::kHopper), backend_name);

TEST_P(ChunkedRule, RecallsAValueAndHandsItsGradientBack) {
  const Table table(device());
  const Buffer out(device(), tabulate(value_of));
  call(chunked_delta_rule_workspace_bytes, chunked_delta_rule, table.problem(), ChunkedRuleOutputs{Table::view(out)});
  EXPECT_EQ(out.read(), tabulate([](int token, int col) { return value_of(token - kLag, col); }));

  const Table gradients(device());
  call(chunked_delta_rule_backward_workspace_bytes, chunked_delta_rule_backward, table.problem(),
       ChunkedRuleUpstream{Table::view(table.v)},
       ChunkedRuleGradients{Table::view(gradients.q), Table::view(gradients.k), Table::view(gradients.v)});
  EXPECT_EQ(gradients.v.read(), tabulate([](int token, int col) { return value_of(token + kLag, col); }));
}

TEST(ChunkedRuleChecks, NameWhatIsWrong) {
  const Table table(Device::cpu());
  const ChunkedRuleOutputs outputs{Table::view(table.v)};
  EXPECT_THROW(chunked_delta_rule(table.problem(), outputs, {}), DeviceError);

  ChunkedRuleProblem problem = table.problem();
  problem.initial_state = problem.q;
  EXPECT_THROW(chunked_delta_rule(problem, outputs, {}), ValueError);  // It has no layout.
  problem = table.problem();
  problem.k = TensorView(problem.k.data(), DType::kBFloat16, problem.k.shape(), {0, 1, 0, kTokens}, Device::cpu());
  EXPECT_THROW(chunked_delta_rule(problem, outputs, {}), ValueError);
  problem.k = table.k.view(DType::kFloat16, problem.k.shape());
  EXPECT_THROW(chunked_delta_rule(problem, outputs, {}), TypeError);
}

}  // namespace
}  // namespace arcweld::testing
