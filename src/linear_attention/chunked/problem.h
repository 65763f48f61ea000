// What the chunked delta rule hands to its kernels. An absent tensor has null data.
#pragma once

#include "core/arena.h"
#include "core/indices.h"
#include "core/site.h"
#include "core/strided.h"
#include "linear_attention/gated_delta_math.h"

namespace arcweld::chunked {

inline constexpr int kChunk = 64;
inline constexpr int kHeadSize = 128;

// A tensor of the B * T tokens as [token, head]: a gate, or the start of a head's contiguous vector.
using ByToken = AnyStrided<2>;

// [sequence, value head, value, key], whatever the layout.
template <class T>
using States = Strided<T, 4>;

struct Sequences {
  Indices bounds;  // Without them, each has `length` tokens.
  int count;
  int length;
  int tokens;
};

struct Gates {
  [[nodiscard]] ARCWELD_INLINE bool are_raw() const { return a_log.data != nullptr; }

  ByToken a;  // Or the log-decay.
  ByToken b;  // Or beta.
  AnyStrided<1> a_log{};
  AnyStrided<1> dt_bias{};
  delta::Softplus softplus{};
};

struct Problem {
  Sequences sequences;
  int key_heads;
  int value_heads;
  int group_size;  // HV / H.
  float scale;
  bool l2norm;
  ByToken q;
  ByToken k;
  ByToken v;
  Gates gates;
  States<const float> initial_state;
};

struct Forward : Problem {
  ByToken out;
  States<float> state;
};

struct Backward : Problem {
  ByToken grad_out;
  States<const float> grad_state;
  ByToken grad_q;
  ByToken grad_k;
  ByToken grad_v;
  ByToken grad_a;
  ByToken grad_b;
  AnyStrided<1> grad_a_log;
  AnyStrided<1> grad_dt_bias;
  States<float> grad_initial_state;
};

// Each takes its buffers, and launches unless the arena is measuring.
void run_sm90(const Forward& pass, Arena& arena, const Site& site);
void run_sm90(const Backward& pass, Arena& arena, const Site& site);

}  // namespace arcweld::chunked
