#include "arcweld/detail/pointwise.h"

#include "activation.h"
#include "convert.h"

namespace arcweld::binding {
namespace {

using tvm::ffi::String;

void activation(int threads, bool force_portable, Tensor x, const String& kind, Tensor out) {
  const Arguments args("activation");
  const TensorView input = args.view("x", x);
  arcweld::activation(input, to_activation(args, "kind", kind), args.view("out", out),
                      make_context(input.device(), threads, force_portable));
}

void activation_backward(int threads, bool force_portable, Tensor x, const String& kind, Tensor grad_out,
                         Tensor grad_x) {
  const Arguments args("activation_backward");
  const TensorView input = args.view("x", x);
  arcweld::activation_backward(input, to_activation(args, "kind", kind), args.view("grad_out", grad_out),
                               args.view("grad_x", grad_x), make_context(input.device(), threads, force_portable));
}

void gated_activation(int threads, bool force_portable, Tensor gate, OptionalTensor up, const String& kind,
                      Tensor out) {
  const Arguments args("gated_activation");
  const TensorView input = args.view("gate", gate);
  arcweld::gated_activation(input, args.view("up", up), to_activation(args, "kind", kind), args.view("out", out),
                            make_context(input.device(), threads, force_portable));
}

void gated_activation_backward(int threads, bool force_portable, Tensor gate, OptionalTensor up, const String& kind,
                               Tensor grad_out, OptionalTensor grad_gate, OptionalTensor grad_up) {
  const Arguments args("gated_activation_backward");
  const TensorView input = args.view("gate", gate);
  arcweld::gated_activation_backward(input, args.view("up", up), to_activation(args, "kind", kind),
                                     args.view("grad_out", grad_out),
                                     {args.view("grad_gate", grad_gate), args.view("grad_up", grad_up)},
                                     make_context(input.device(), threads, force_portable));
}

void gated_activation_both_ways(int threads, bool force_portable, Tensor gate, Tensor up, const String& kind,
                                Tensor grad_out, Tensor grad_gate, Tensor grad_up, Tensor out) {
  const Arguments args("gated_activation_backward");
  const TensorView input = args.view("gate", gate);
  detail::gated_activation_both_ways(input, args.view("up", up), to_activation(args, "kind", kind),
                                     args.view("grad_out", grad_out), args.view("grad_gate", grad_gate),
                                     args.view("grad_up", grad_up), args.view("out", out),
                                     make_context(input.device(), threads, force_portable));
}

// NOLINTBEGIN(readability-identifier-naming): these are the ops' names in Python.
void copy_(int threads, bool force_portable, Tensor out, Tensor x) {
  const Arguments args("copy_");
  const MutableTensorView output = args.view("out", out);
  arcweld::copy(args.view("x", x), output, make_context(output.device(), threads, force_portable));
}

void fill_(int threads, bool force_portable, Tensor out, double value) {
  const MutableTensorView output = Arguments("fill_").view("out", out);
  arcweld::fill(static_cast<float>(value), output, make_context(output.device(), threads, force_portable));
}
// NOLINTEND(readability-identifier-naming)

void add(int threads, bool force_portable, Tensor a, Tensor b, Tensor out) {
  const Arguments args("add");
  const TensorView first = args.view("a", a);
  const TensorView second = args.view("b", b);
  arcweld::add(first, second, args.view("out", out), make_context(first.device(), threads, force_portable));
}

}  // namespace
}  // namespace arcweld::binding

ARCWELD_BIND(activation)
ARCWELD_BIND(activation_backward)
ARCWELD_BIND(gated_activation)
ARCWELD_BIND(gated_activation_backward)
ARCWELD_BIND(gated_activation_both_ways)
ARCWELD_BIND(copy_)
ARCWELD_BIND(fill_)
ARCWELD_BIND(add)
