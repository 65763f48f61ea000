// What forward keeps of the logits, so that backward needs no product to get dz.
#pragma once

#include "arcweld/head.h"
#include "core/matrix.h"

namespace arcweld::head {

// The buffers of `KeptLogits`. On a GPU all but `row_of_token` are by forward's packed rows.
struct Kept {
  enum class Form : std::uint8_t {
    kNothing,
    kScores,        // The CPU's: fp32 scores, by token. It needs no notes.
    kLogs,          // kept_logs.cuh
    kExponentials,  // kept_exponentials.cuh
  };

  static constexpr int kGroup = KeptLogits::kGroup;  // Columns for each note. It divides every tile's width.

  template <class T>
  [[nodiscard]] ARCWELD_INLINE Matrix<T> logits() const {
    return {static_cast<T*>(data), notes.rows, notes.cols * kGroup, int64_t{notes.cols} * kGroup};
  }

  Form form = Form::kNothing;
  void* data = nullptr;
  int* row_of_token = nullptr;
  float* target_scores = nullptr;
  Matrix<float> notes{};
};

}  // namespace arcweld::head
