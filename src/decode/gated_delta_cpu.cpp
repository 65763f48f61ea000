// The gated delta rule on the CPU.
//
// A task owns one head of one sequence. It widens the state into scratch memory, in the order of its layout, runs all
// the tokens there and writes it back: the bits depend neither on the strides nor on the number of threads.
#include <algorithm>
#include <vector>

#include "core/cpu.h"
#include "decode/gated_delta.h"

namespace arcweld::delta {
namespace {

// Elements of any float type at even steps in memory.
struct Line {
  void* tensor;
  DType dtype;
  int64_t first;
  int64_t stride;
  int size;

  void read(float* values) const {
    const void* data = static_cast<const std::byte*>(tensor) + first * size_of(dtype);
    cpu::load_row({.data = data, .dtype = dtype, .count = 1, .width = size, .column_stride = stride}, 0, values);
  }

  void write(const float* values) const {
    if (stride == 1) return cpu::store_floats(values, size, tensor, dtype, first);
    for (int i = 0; i < size; ++i) cpu::store_floats(values + i, 1, tensor, dtype, first + i * stride);
  }
};

Line line_of(const Operand& operand, int batch, int token, int head, int size) {
  return {operand.data, operand.dtype, operand.offset(batch, token, head), operand.column_stride, size};
}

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
        rounded_(columns_) {}

  void run(int sequence, int head) {
    const Sequences& sequences = problem_.sequences;
    const int batch = sequences.batch(sequence);
    const Span span = sequences.span(sequence);
    const int64_t slot = sequences.slot(sequence);
    if (span.is_empty() || sequences.is_padding(slot)) return clear(batch, span.begin, span.end, head);

    for (int row = 0; row < rows_; ++row) state_line(problem_.pool, slot, 0, head, row).read(state_row(row));
    for (int token = span.begin; token < span.end; ++token) {
      if (token > span.begin && problem_.state_dtype == DType::kBFloat16) round_state();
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
    const auto scalar = [&](Input input) {
      float value = 0;
      if (problem_.inputs[input].data != nullptr) line_of(problem_.inputs[input], batch, token, head, 1).read(&value);
      return value;
    };
    const int key_head = head / problem_.group_size;
    line_of(problem_.inputs[kInputQ], batch, token, key_head, problem_.key_size).read(q_.data());
    line_of(problem_.inputs[kInputK], batch, token, key_head, problem_.key_size).read(k_.data());
    line_of(problem_.inputs[kInputV], batch, token, head, problem_.value_size).read(v_.data());
    normalize(q_.data(), problem_.key_size, problem_.l2norm, problem_.scale);
    normalize(k_.data(), problem_.key_size, problem_.l2norm, 1);
    const Gates gates = problem_.gates(scalar(kInputA), scalar(kInputB), scalar(kInputALog), scalar(kInputDtBias));
    const Step step{q_.data(), k_.data(), v_.data(), gates, problem_.key_size, problem_.value_size};
    is_kv_ ? advance_kv(state_.data(), step, out_.data()) : advance_vk(state_.data(), step, out_.data());
    write_output(batch, token, head);
  }

  void round_state() {
    const Line line{rounded_.data(), DType::kBFloat16, 0, 1, columns_};
    for (int row = 0; row < rows_; ++row) {
      line.write(state_row(row));
      line.read(state_row(row));
    }
  }

  void write_output(int batch, int token, int head) const {
    line_of(problem_.out, batch, token, head, problem_.value_size).write(out_.data());
  }

  void write_state(const States& states, int64_t slot, int step, int head) {
    for (int row = 0; row < rows_; ++row) state_line(states, slot, step, head, row).write(state_row(row));
  }

  [[nodiscard]] Line state_line(const States& states, int64_t slot, int step, int head, int row) const {
    return {states.data, problem_.state_dtype, states.offset(slot, step, head, is_kv_ ? row : 0, is_kv_ ? 0 : row),
            is_kv_ ? states.value_stride : states.key_stride, columns_};
  }

  float* state_row(int row) { return state_.data() + int64_t{row} * columns_; }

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
