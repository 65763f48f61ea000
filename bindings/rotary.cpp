#include "arcweld/layer/rotary.h"

#include <tvm/ffi/string.h>

#include "arcweld/detail/rotary.h"
#include "convert.h"

namespace arcweld::binding {
namespace {

RotaryAngles to_angles(const Arguments& args, const Tensor& cos, const Tensor& sin, const OptionalTensor& positions,
                       bool interleaved) {
  return {args.view("cos", cos), args.view("sin", sin), args.view("positions", positions),
          interleaved ? RotaryPairing::kInterleaved : RotaryPairing::kHalves};
}

void rotary(int threads, bool force_portable, Tensor x, Tensor cos, Tensor sin, OptionalTensor positions,
            bool interleaved, Tensor out) {
  const Arguments args("rotary");
  const TensorView input = args.view("x", x);
  arcweld::rotary(input, to_angles(args, cos, sin, positions, interleaved), args.view("out", out),
                  make_context(input.device(), threads, force_portable));
}

// NOLINTNEXTLINE(readability-identifier-naming): the op's name in Python.
void rotary_(int threads, bool force_portable, Tensor x, Tensor cos, Tensor sin, OptionalTensor positions,
             bool interleaved) {
  const Arguments args("rotary_");
  const MutableTensorView written = args.view("x", x);
  arcweld::rotary_in_place(written, to_angles(args, cos, sin, positions, interleaved),
                           make_context(written.device(), threads, force_portable));
}

void rotary_backward(int threads, bool force_portable, Tensor grad_out, Tensor cos, Tensor sin,
                     OptionalTensor positions, bool interleaved, Tensor grad_x) {
  const Arguments args("rotary_backward");
  const TensorView input = args.view("grad_out", grad_out);
  arcweld::rotary_backward(input, to_angles(args, cos, sin, positions, interleaved), args.view("grad_x", grad_x),
                           make_context(input.device(), threads, force_portable));
}

void check_positions(const tvm::ffi::String& op, Tensor positions, std::int64_t table_rows) {
  const std::string_view name(op.data(), op.size());
  detail::check_positions(name, Arguments(name).view("positions", positions), table_rows);
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(rotary)
ARCWELD_BIND(rotary_)
ARCWELD_BIND(rotary_backward)
ARCWELD_BIND(check_positions)
