// The convolution: argument checks, and the choice of back end.
#include "linear_attention/conv.h"

#include "arcweld/linear_attention/conv.h"
#include "core/bounds.h"
#include "layer/row_checks.h"

namespace arcweld {
namespace {

using conv::Backward;
using conv::Forward;
using conv::kTaps;
using norm::check_input;
using norm::check_output;

// These keep the numbers of rows and of weights within 32 bits. Offsets are 64-bit.
constexpr int64_t kMaxRows = int64_t{1} << 30;
constexpr int64_t kMaxChannels = int64_t{1} << 24;

// A checked pass on its way to a back end.
template <class Pass>
class Call {
 public:
  Call(std::string_view op, const ConvProblem& problem) : check(op), op_(op), device_(problem.x.device()) {
    pass.x = check_input(check, "x", problem.x, {"B", "T", "C"});
    check.tensor("weight", problem.weight).floating().shape({"C", "W"});
    pass.bias = check_input(check, "bias", problem.bias, {"C"});
    const int64_t batch = problem.x.shape()[0];
    const int64_t length = problem.x.shape()[1];
    const int64_t width = problem.weight.shape()[1];
    if (width < 2 || width > kTaps) check.fail("weight's width W must be from 2 to ", kTaps, ", but is ", width);
    if (problem.activation != Activation::kSilu && problem.activation != Activation::kIdentity) {
      check.fail("activation must be kSilu or kIdentity, but is ", static_cast<int>(problem.activation));
    }
    const int64_t count = problem.cu_seqlens ? check_packing(check, *problem.cu_seqlens, "x", batch) : batch;
    check.at_most("the number of sequences N", count, kMaxRows);
    check.at_most("x's length T", length, kMaxRows);
    check.at_most("the number of tokens B * T", batch * length, kMaxRows);
    check.at_most("the number of channels C", pass.x.width, kMaxChannels);

    pass.sequences = {.bounds = problem.cu_seqlens ? Indices::of(*problem.cu_seqlens) : Indices{},
                      .count = static_cast<int>(count),
                      .length = static_cast<int>(length),
                      .rows = static_cast<int>(batch * length)};
    pass.channels = static_cast<int>(pass.x.width);
    pass.first_tap = kTaps - static_cast<int>(width);
    pass.has_silu = problem.activation == Activation::kSilu;
    const Dims& strides = problem.weight.strides();
    pass.weight = Rows::of_vectors(
        {problem.weight.data(), problem.weight.dtype(), {width, pass.channels}, {strides[1], strides[0]}, device_});
    pass.initial_state = input_state("initial_state", problem.initial_state);
  }

  Rows input_state(std::string_view name, const std::optional<TensorView>& state) {
    return check_input(check, name, state, {pass.sequences.count, pass.width() - 1, "C"});
  }

  conv::Output output_state(std::string_view name, const std::optional<MutableTensorView>& state) {
    return check_output(check, name, state, {pass.sequences.count, pass.width() - 1, "C"});
  }

  [[nodiscard]] size_t measure(const Context& context) const { return Arena::measure(on_backend(context)); }

  void run(const Context& context) const {
    const conv::Sequences& sequences = pass.sequences;
    if (!device_.is_cuda()) check_bounds(check, sequences.bounds, sequences.count, sequences.rows);
    Arena::run(op_, context.workspace, on_backend(context));
  }

  Checks check;
  Pass pass{};

 private:
  [[nodiscard]] auto on_backend(const Context& context) const {
    return [this, site = Site::of(device_, context)](Arena& arena) {
      if (pass.channels > 0) site.run(pass, arena);
    };
  }

  std::string_view op_;
  Device device_;
};

Call<Forward> check_forward(const ConvProblem& problem, const ConvOutputs& outputs) {
  Call<Forward> call("causal_conv1d", problem);
  call.pass.out = check_output(call.check, "out", outputs.out, {"B", "T", "C"});
  call.pass.state = call.output_state("state", outputs.state);
  return call;
}

Call<Backward> check_backward(const ConvProblem& problem, const ConvUpstream& upstream,
                              const ConvGradients& gradients) {
  Call<Backward> call("causal_conv1d_backward", problem);
  call.pass.grad_out = check_input(call.check, "grad_out", upstream.out, {"B", "T", "C"});
  call.pass.grad_state = call.input_state("grad_state", upstream.state);
  call.pass.grad_x = check_output(call.check, "grad_x", gradients.x, {"B", "T", "C"});
  call.pass.grad_weight = check_output(call.check, "grad_weight", gradients.weight, {"C", "W"});
  call.pass.grad_bias = check_output(call.check, "grad_bias", gradients.bias, {"C"});
  call.pass.grad_initial_state = call.output_state("grad_initial_state", gradients.initial_state);
  return call;
}

}  // namespace

void causal_conv1d(const ConvProblem& problem, const ConvOutputs& outputs, const Context& context) {
  check_forward(problem, outputs).run(context);
}

size_t causal_conv1d_workspace_bytes(const ConvProblem& problem, const ConvOutputs& outputs, const Context& context) {
  return check_forward(problem, outputs).measure(context);
}

void causal_conv1d_backward(const ConvProblem& problem, const ConvUpstream& upstream, const ConvGradients& gradients,
                            const Context& context) {
  check_backward(problem, upstream, gradients).run(context);
}

size_t causal_conv1d_backward_workspace_bytes(const ConvProblem& problem, const ConvUpstream& upstream,
                                              const ConvGradients& gradients, const Context& context) {
  return check_backward(problem, upstream, gradients).measure(context);
}

}  // namespace arcweld
