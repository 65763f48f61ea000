// What the gated delta rule hands to its back ends, once the arguments have been checked.
#pragma once

#include "arcweld/decode/gated_delta.h"
#include "core/indices.h"
#include "core/site.h"
#include "core/strided.h"
#include "linear_attention/gated_delta_math.h"

namespace arcweld::delta {

inline constexpr int kMaxKeySize = 256;

using Operand = HeadVectors;

// States as [slots, steps, HV, K, V]. The layout is all in the strides.
using States = Strided<void, 5>;
enum StateAxis : std::uint8_t { kSlotAxis, kStepAxis, kStateHeadAxis, kKeyAxis, kValueAxis };

// Tokens [begin, end) of one batch row.
struct Span {
  int begin;
  int end;
  bool is_valid;

  [[nodiscard]] ARCWELD_INLINE bool is_empty() const { return begin >= end; }
};

// Which tokens and which slot each sequence has.
struct Sequences {
  Indices slots;   // If not given, sequence n has slot n.
  Indices bounds;  // cu_seqlens. If not given, sequence n is batch row n.
  int64_t pool_size;
  int64_t pad_slot;
  int count;
  int tokens;  // T.

  [[nodiscard]] ARCWELD_INLINE bool is_packed() const { return bounds.is_given(); }
  [[nodiscard]] ARCWELD_INLINE int batch(int sequence) const { return is_packed() ? 0 : sequence; }
  [[nodiscard]] ARCWELD_INLINE int64_t slot(int sequence) const {
    return slots.is_given() ? slots[sequence] : sequence;
  }
  [[nodiscard]] ARCWELD_INLINE bool is_padding(int64_t slot) const { return slot < 0 || slot == pad_slot; }
  [[nodiscard]] ARCWELD_INLINE bool has_state(int64_t slot) const { return !is_padding(slot) && slot < pool_size; }

  // Where a bound is out of range, the invalid span reaches to the nearest one that isn't.
  [[nodiscard]] ARCWELD_INLINE Span span(int sequence) const {
    if (!is_packed()) return {0, tokens, true};
    const int64_t begin = bounds[sequence];
    const int64_t end = bounds[sequence + 1];
    if (0 <= begin && begin <= end && end <= tokens) return {static_cast<int>(begin), static_cast<int>(end), true};
    return {nearest_bound(sequence, -1), nearest_bound(sequence + 1, 1), false};
  }

  // The tokens from the first sequence's start to the last one's end. The output of all others is 0.
  [[nodiscard]] ARCWELD_INLINE Span covered() const { return {nearest_bound(0, -1), nearest_bound(count, 1), true}; }

 private:
  [[nodiscard]] ARCWELD_INLINE int nearest_bound(int index, int direction) const {
    for (; 0 <= index && index <= count; index += direction) {
      const int64_t bound = bounds[index];
      if (0 <= bound && bound <= tokens) return static_cast<int>(bound);
    }
    return direction < 0 ? 0 : tokens;
  }
};

// The inputs are an array, so that a GPU thread can pick its own by number.
enum Input : std::uint8_t { kInputK, kInputQ, kInputV, kInputA, kInputB, kInputALog, kInputDtBias, kInputCount };

struct Problem {
  Sequences sequences;
  int value_heads;
  int group_size;  // HV / H.
  int key_size;
  int value_size;
  int steps;  // 0 without step states.
  float scale;
  bool l2norm;
  bool update_state;
  bool has_raw_gates = false;  // Without them, a is log_decay, b is beta, and A_log and dt_bias are absent.
  StateLayout layout;
  DType state_dtype;
  Softplus softplus{};
  States pool;
  States step_states;
  Operand inputs[kInputCount];
  Operand out;

  [[nodiscard]] ARCWELD_INLINE Gates gates(float a, float b, float a_log, float dt_bias) const {
    return has_raw_gates ? gdn_gates(a, b, a_log, dt_bias, softplus) : Gates::given(a, b);
  }
};

void run_cpu(const Problem& problem, const Context& context);
void run_cuda(const Problem& problem, const Site& site);

}  // namespace arcweld::delta
