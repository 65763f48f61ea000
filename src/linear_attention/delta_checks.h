// The checks that the delta rule's decode step and its chunked form share.
#pragma once

#include <algorithm>
#include <cmath>

#include "arcweld/decode/gated_delta.h"
#include "core/checks.h"
#include "linear_attention/gated_delta_math.h"

namespace arcweld::delta {

// These keep token numbers and the count of blocks within 32 bits. Offsets are 64-bit.
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;
inline constexpr int64_t kMaxStates = int64_t{1} << 24;

// Returns HV / H.
inline int check_groups(const Checks& check, int64_t key_heads, int64_t value_heads) {
  if (value_heads > 0 && (key_heads == 0 || value_heads % key_heads != 0)) {
    check.fail("v's heads HV must be a multiple of q's heads H = ", key_heads, ", but is ", value_heads);
  }
  check.at_most("v's heads HV", value_heads, kMaxStates);
  return static_cast<int>(value_heads > 0 ? value_heads / key_heads : 1);
}

inline float check_scale(const Checks& check, std::optional<double> given, int64_t key_size) {
  const double scale = given.value_or(1 / std::sqrt(std::max(static_cast<double>(key_size), 1.0)));
  if (!std::isfinite(static_cast<float>(scale))) check.fail("scale must be finite in float32, but is ", scale);
  return static_cast<float>(scale);
}

inline void check_gates(Checks& check, const DeltaRuleGates& gates) {
  check.tensor("log_decay", gates.log_decay).floating().shape({"B", "T", "HV"});
  check.tensor("beta", gates.beta).floating().shape({"B", "T", "HV"});
}

inline Softplus check_gates(Checks& check, const GdnGates& gates) {
  check.tensor("a", gates.a).floating().shape({"B", "T", "HV"});
  check.tensor("b", gates.b).floating().shape({"B", "T", "HV"});
  check.tensor("A_log", gates.a_log).floating().shape({"HV"});
  check.tensor("dt_bias", gates.dt_bias).floating().shape({"HV"});
  check.positive("softplus_beta", gates.softplus_beta);
  const float beta = check.factor("softplus_beta", gates.softplus_beta);
  if (std::isnan(gates.softplus_threshold)) check.fail("softplus_threshold must be a number, but is NaN");
  return {beta, static_cast<float>(1 / gates.softplus_beta), static_cast<float>(gates.softplus_threshold)};
}

inline void require_distinct_elements(const Checks& check, std::string_view name, const TensorView& tensor) {
  if (is_broadcast(tensor)) {
    check.fail(name, " is written, so it must have no stride of 0, but has strides ", to_string(tensor.strides()));
  }
}

}  // namespace arcweld::delta
