// The gated delta rule on the CPU.
//
// A task owns one head of one sequence. It widens the state into scratch memory, in the order of its layout, runs all
// the tokens there and writes it back: the bits depend neither on the strides nor on the number of threads.
#include <algorithm>
#include <vector>

#include "core/cpu.h"
#include "linear_attention/gated_delta.h"

namespace arcweld::delta {
namespace {

ARCWELD_INLINE float dot(const float* left, const float* right, int size) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < size; ++i) sum += left[i] * right[i];
  return sum;
}

ARCWELD_VECTORIZED void normalize(float* vector, int size, bool l2norm, float scale) {
  const float factor = l2norm ? scale * inverse_norm(dot(vector, vector, size)) : scale;
  for (int i = 0; i < size; ++i) vector[i] *= factor;
}

struct Step {
  const float* q;
  const float* k;
  float* v;  // Overwritten.
  Gates gates;
  int key_size;
  int value_size;
};

ARCWELD_VECTORIZED void advance_kv(float* state, const Step step, float* out) {
  const int64_t size = step.value_size;
  std::fill_n(out, size, 0.0F);
  for (int key = 0; key < step.key_size; ++key) {
    const float k = step.k[key];
    for (int i = 0; i < size; ++i) out[i] = fmaf(state[key * size + i], k, out[i]);
  }
  for (int i = 0; i < size; ++i) step.v[i] = correction(step.v[i], out[i], step.gates);
  std::fill_n(out, size, 0.0F);
  for (int key = 0; key < step.key_size; ++key) {
    const float k = step.k[key];
    const float q = step.q[key];
    float* row = state + key * size;
#pragma omp simd
    for (int i = 0; i < size; ++i) {
      row[i] = updated(row[i], k, step.v[i], step.gates);
      out[i] = fmaf(row[i], q, out[i]);
    }
  }
}

ARCWELD_VECTORIZED void advance_vk(float* state, const Step step, float* out) {
  for (int64_t value = 0; value < step.value_size; ++value) {
    float* row = state + value * step.key_size;
    const float change = correction(step.v[value], dot(row, step.k, step.key_size), step.gates);
    for (int i = 0; i < step.key_size; ++i) row[i] = updated(row[i], step.k[i], change, step.gates);
    out[value] = dot(row, step.q, step.key_size);
  }
}

// One thread's scratch memory, and the tasks that it runs there.
class Worker {
 public:
  explicit Worker(const Problem& problem)
      : problem_(problem),
        is_kv_(problem.layout == StateLayout::kKeyValue),
        rows_(is_kv_ ? problem.key_size : problem.value_size),
        columns_(is_kv_ ? problem.value_size : problem.key_size),
        state_(static_cast<size_t>(rows_) * columns_),
        q_(problem.key_size),
        k_(problem.key_size),
        v_(problem.value_size),
        out_(problem.value_size),
        rounded_(state_.size()) {}

  void run(int sequence, int head) {
    const Sequences& sequences = problem_.sequences;
    const int batch = sequences.batch(sequence);
    const Span span = sequences.span(sequence);
    const int64_t slot = sequences.slot(sequence);
    if (span.is_empty() || sequences.is_padding(slot)) return clear(batch, span.begin, span.end, head);

    cpu::convert(state_in(problem_.pool, slot, 0, head), own_state(), rows_, columns_);
    for (int token = span.begin; token < span.end; ++token) {
      if (token > span.begin && problem_.state_dtype != DType::kFloat32) round_state();
      advance(batch, token, head);
      if (token - span.begin < problem_.steps) write_state(problem_.step_states, sequence, token - span.begin, head);
    }
    if (problem_.update_state) write_state(problem_.pool, slot, 0, head);
  }

  void clear(int batch, int begin, int end, int head) {
    std::ranges::fill(out_, 0.0F);
    for (int token = begin; token < end; ++token) write_output(batch, token, head);
  }

 private:
  void advance(int batch, int token, int head) {
    const auto read = [&](Input input, int input_head, float* values, int size) {
      cpu::convert(cpu::line_of(problem_.inputs[input], batch, token, input_head), cpu::floats(values), 1, size);
    };
    const auto scalar = [&](Input input) {
      float value = 0;
      if (problem_.inputs[input].data != nullptr) read(input, head, &value, 1);
      return value;
    };
    const int key_head = head / problem_.group_size;
    read(kInputQ, key_head, q_.data(), problem_.key_size);
    read(kInputK, key_head, k_.data(), problem_.key_size);
    read(kInputV, head, v_.data(), problem_.value_size);
    normalize(q_.data(), problem_.key_size, problem_.l2norm, problem_.scale);
    normalize(k_.data(), problem_.key_size, problem_.l2norm, 1);
    const Gates gates = problem_.gates(scalar(kInputA), scalar(kInputB), scalar(kInputALog), scalar(kInputDtBias));
    const Step step{q_.data(), k_.data(), v_.data(), gates, problem_.key_size, problem_.value_size};
    is_kv_ ? advance_kv(state_.data(), step, out_.data()) : advance_vk(state_.data(), step, out_.data());
    write_output(batch, token, head);
  }

  void round_state() {
    const cpu::Plane rounded(rounded_.data(), problem_.state_dtype, {columns_, 1});
    cpu::convert(own_state(), rounded, rows_, columns_);
    cpu::convert(rounded, own_state(), rows_, columns_);
  }

  void write_output(int batch, int token, int head) const {
    cpu::convert(cpu::floats(out_.data()), cpu::line_of(problem_.out, batch, token, head), 1, problem_.value_size);
  }

  void write_state(const States& states, int64_t slot, int step, int head) {
    cpu::convert(own_state(), state_in(states, slot, step, head), rows_, columns_);
  }

  [[nodiscard]] cpu::Plane state_in(const States& states, int64_t slot, int step, int head) const {
    const AnyStrided<5> all(states.data, problem_.state_dtype, states.strides);
    const cpu::Plane state(all.address(slot, step, head), all.dtype, {all.strides[kKeyAxis], all.strides[kValueAxis]});
    return is_kv_ ? state : state.transposed();
  }

  [[nodiscard]] cpu::Plane own_state() const { return cpu::floats(state_.data(), columns_); }

  const Problem& problem_;
  bool is_kv_;
  int rows_;
  int columns_;
  std::vector<float> state_;
  std::vector<float> q_;
  std::vector<float> k_;
  std::vector<float> v_;
  std::vector<float> out_;
  std::vector<std::uint16_t> rounded_;
};

}  // namespace

void run_cpu(const Problem& problem, const Context& context) {
  const int threads = cpu::thread_count(context);
  const int heads = problem.value_heads;
  std::vector<Worker> workers(threads, Worker(problem));
  cpu::parallel_for(int64_t{problem.sequences.count} * heads, threads, [&](int64_t task, int thread) {
    workers[thread].run(static_cast<int>(task / heads), static_cast<int>(task % heads));
  });
  if (!problem.sequences.is_packed()) return;
  const Span covered = problem.sequences.covered();
  for (int head = 0; head < heads; ++head) {
    workers[0].clear(0, 0, covered.begin, head);
    workers[0].clear(0, covered.end, problem.sequences.tokens, head);
  }
}

}  // namespace arcweld::delta
