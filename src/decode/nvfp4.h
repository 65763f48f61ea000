// What the NVFP4 ops hand to their back ends, once the arguments have been checked.
#pragma once

#include <optional>

#include "core/rows.h"
#include "core/site.h"
#include "decode/nvfp4_math.h"

namespace arcweld::nvfp4 {

struct Quantize {
  Rows input;              // The gate, if there is an `up`.
  std::optional<Rows> up;  // Without it, the input is quantised as it is.
  const float* global_scale;
  Nvfp4Rounding rounding;
  uint8_t* packed;
  uint8_t* scales;
};

struct Dequantize {
  Rows packed;
  const uint8_t* scales;
  int64_t scale_stride;
  const float* global_scale;
  void* out;
  DType out_dtype;
};

// Columns `first` to `first + width` of each row.
Rows column_range(Rows rows, int64_t first, int64_t width);

void run_cpu(const Quantize& problem, const Context& context);
void run_cpu(const Dequantize& problem, const Context& context);

void run_cuda(const Quantize& problem, const Site& site);
void run_cuda(const Dequantize& problem, const Site& site);

}  // namespace arcweld::nvfp4
