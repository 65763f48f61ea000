// A chunk's gates. One warp takes them, and a lane has two adjacent tokens.
#pragma once

#include "cuda/pending_float.cuh"
#include "linear_attention/chunked/records.cuh"

namespace arcweld::chunked {

inline constexpr int kTokensPerLane = kChunk / gpu::kWarpSize;

ARCWELD_DEVICE int lane_token(int index) { return gpu::lane_index() * kTokensPerLane + index; }

// Adds to each token's value those of all earlier tokens, or of all later ones.
template <bool kOfLater = false>
ARCWELD_DEVICE void running_sums(float (&values)[kTokensPerLane]) {
  const int place = kOfLater ? gpu::kWarpSize - 1 - gpu::lane_index() : gpu::lane_index();
  const auto behind = [&](float value, int distance) {
    const float other =
        kOfLater ? __shfl_down_sync(gpu::kAllLanes, value, distance) : __shfl_up_sync(gpu::kAllLanes, value, distance);
    return place >= distance ? other : 0;
  };
  float& first = values[kOfLater ? 1 : 0];
  float& last = values[kOfLater ? 0 : 1];
  last += first;
#pragma unroll
  for (int distance = 1; distance < gpu::kWarpSize; distance *= 2) last += behind(last, distance);
  first += behind(last, 1);
}

// One token's, with their derivatives by the gates as they came. By default it is padding, which changes nothing.
struct TokenGates {
  // Its decay is 0 in fp32. Below it, a running sum would lose the weak decays that follow, or become -inf.
  static constexpr float kLeastLogDecay = -110;
  // Backward divides beta out of terms that have it twice, so it must not be 0 there.
  static constexpr float kLeastBeta = 0x1p-30F;

  // This lane's.
  ARCWELD_DEVICE static std::array<TokenGates, kTokensPerLane> read(const Gates& gates, const Chunk& chunk, int head) {
    const auto of_token = [&](const ByToken& gate, int index) {
      const int row = lane_token(index);
      return gpu::PendingFloat(gate.address(chunk.token(row), head), gate.dtype, chunk.has(row));
    };
    const gpu::PendingFloat a[] = {of_token(gates.a, 0), of_token(gates.a, 1)};
    const gpu::PendingFloat b[] = {of_token(gates.b, 0), of_token(gates.b, 1)};
    const gpu::PendingFloat a_log(gates.a_log.address(head), gates.a_log.dtype, gates.are_raw());
    const gpu::PendingFloat dt_bias(gates.dt_bias.address(head), gates.dt_bias.dtype, gates.are_raw());
    const auto convert = [&](int index) {
      const float x = a[index].get() + dt_bias.get();
      const TokenGates own = gates.are_raw() ? of_raw(x, b[index].get(), a_log.get(), gates.softplus)
                                             : TokenGates{.log_decay = x, .beta = b[index].get(), .by_a = 1, .by_b = 1};
      if (!chunk.has(lane_token(index))) return TokenGates{};
      const TokenGates wiping{.log_decay = kLeastLogDecay, .beta = own.beta, .by_b = own.by_b};
      return own.log_decay < kLeastLogDecay ? wiping : own;
    };
    return {convert(0), convert(1)};
  }

  [[nodiscard]] ARCWELD_DEVICE float nonzero_beta() const { return fabsf(beta) < kLeastBeta ? kLeastBeta : beta; }

  float log_decay = 0;
  float beta = 0;
  float by_a = 0;
  float by_a_log = 0;
  float by_b = 0;

 private:
  ARCWELD_DEVICE static float sigmoid(float x) { return fast_reciprocal(1 + delta::fast_exp(-x)); }

  ARCWELD_DEVICE static TokenGates of_raw(float x, float b, float a_log, const delta::Softplus& softplus) {
    const float rate = -delta::fast_exp(a_log);
    const float log_decay = rate * softplus(x);
    const float slope = softplus.beta * x <= softplus.threshold ? sigmoid(softplus.beta * x) : 1;
    // 1 - beta would cancel near 1.
    return {log_decay, sigmoid(b), rate * slope, log_decay, sigmoid(b) * sigmoid(-b)};
  }
};

}  // namespace arcweld::chunked
