// The ops that launch clusters, on part of a GPU.
#include <cstdint>
#include <functional>
#include <ostream>
#include <random>

#include "arcweld/layer/norm.h"
#include "arcweld/loss.h"
#include "gpu_shares.cuh"

namespace arcweld::testing {
namespace {

constexpr int64_t kRows = 70;  // More than a persistent kernel has clusters, so that their number shows in its sums.

// One op with its fp32 tensors, ready to run on any stream.
class Call {  // NOLINT(bugprone-random-generator-seed): its inputs are the same in every run.
 public:
  TensorView input(const Dims& shape) {
    std::vector<float> values(size_of(shape));
    std::uniform_real_distribution<float> uniform(-3, 9);
    for (float& value : values) value = uniform(random_);
    return inputs_.emplace_back(Device::cuda(), values).view(DType::kFloat32, shape);
  }

  TensorView targets(int vocab) {
    std::vector<int> ids(kRows);
    for (int& id : ids) id = static_cast<int>(random_() % vocab);
    ids[1] = static_cast<int>(LogitOptions{}.ignore_index);
    return targets_.emplace_back(Device::cuda(), ids).view(DType::kInt32, {kRows});
  }

  MutableTensorView output(const Dims& shape) {
    return outputs_.emplace_back(Device::cuda(), std::vector<uint32_t>(size_of(shape))).view(DType::kFloat32, shape);
  }

  LossOutputs loss_outputs(int64_t vocab) {
    return {output({}), ForBackward{output({kRows, ForBackward::kSavedFloats}), output({kRows, vocab})}};
  }

  template <class Measure, class Op, class... Args>
  void bind(Measure measure, Op op, const Args&... args) {
    const Buffer workspace(Device::cuda(), std::vector<std::byte>(measure(args..., Context{})));
    launch_ = [=](cudaStream_t stream) { op(args..., Context{.workspace = workspace.span(), .stream = stream}); };
    ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
  }

  void run(cudaStream_t stream) const {
    for (const auto& buffer : outputs_) {
      ASSERT_EQ(cudaMemsetAsync(buffer.span().data(), 0xFF, buffer.span().size_bytes(), stream), cudaSuccess);
    }
    launch_(stream);
    ASSERT_EQ(cudaStreamSynchronize(stream), cudaSuccess);
  }

  [[nodiscard]] std::vector<std::vector<uint32_t>> bits() const {
    std::vector<std::vector<uint32_t>> all;
    all.reserve(outputs_.size());
    for (const auto& buffer : outputs_) all.push_back(buffer.read());
    return all;
  }

 private:
  static int64_t size_of(const Dims& shape) { return TensorView(nullptr, DType::kFloat32, shape).numel(); }

  std::minstd_rand random_;
  std::vector<Buffer<float>> inputs_;
  std::vector<Buffer<int>> targets_;
  std::vector<Buffer<uint32_t>> outputs_;
  std::function<void(cudaStream_t)> launch_;
};

void bind_cross_entropy(Call& call, int vocab) {
  call.bind(cross_entropy_workspace_bytes, cross_entropy,
            TargetedLogits{call.input({kRows, vocab}), call.targets(vocab)}, LogitOptions{},
            CrossEntropyOptions{.label_smoothing = 0.1}, ReductionOptions{}, call.loss_outputs(vocab));
}

void bind_distill_loss(Call& call, int vocab) {
  call.bind(distill_loss_workspace_bytes, distill_loss, MaskedLogits{call.input({kRows, vocab})},
            call.input({kRows, vocab}), DistillOptions{}, ReductionOptions{}, call.loss_outputs(vocab));
}

void bind_layer_norm(Call& call, int width) {
  call.bind(layer_norm_workspace_bytes, layer_norm, NormProblem{call.input({kRows, width}), call.input({width})},
            call.input({width}), call.output({kRows, width}));
}

void bind_layer_norm_backward(Call& call, int width) {
  call.bind(layer_norm_backward_workspace_bytes, layer_norm_backward,
            NormProblem{call.input({kRows, width}), call.input({width})}, call.input({kRows, width}),
            LayerNormGradients{call.output({kRows, width}), call.output({width}), call.output({width})});
}

void bind_rms_norm_backward(Call& call, int width) {
  call.bind(rms_norm_backward_workspace_bytes, rms_norm_backward,
            NormProblem{call.input({kRows, width}), call.input({width})}, call.input({kRows, width}), std::nullopt,
            RmsNormGradients{call.output({kRows, width}), call.output({width})});
}

struct Case {
  const char* name;
  void (*bind)(Call& call, int width);
  int width;

  friend std::ostream& operator<<(std::ostream& out, const Case& self) { return out << self.name << '_' << self.width; }
};

class ClusterLaunch : public ::testing::TestWithParam<Case> {
 protected:
  void SetUp() override {
    if (backend(Device::cuda(), {}) != Backend::kHopper) GTEST_SKIP() << "needs a Hopper GPU";
    GetParam().bind(call, GetParam().width);
    call.run(nullptr);
    expected_ = call.bits();
  }

  [[nodiscard]] bool has_the_whole_gpus_bits() const { return call.bits() == expected_; }

  Call call;

 private:
  std::vector<std::vector<uint32_t>> expected_;
};

TEST_P(ClusterLaunch, HasTheSameBitsInAGreenContext) {
  for (const unsigned multiprocessors : {64, 2}) {
    SCOPED_TRACE(multiprocessors);
    const GreenContext green(multiprocessors);
    call.run(green.stream());
    EXPECT_TRUE(has_the_whole_gpus_bits()) << "on its stream";
    green.while_current([&] { call.run(nullptr); });
    EXPECT_TRUE(has_the_whole_gpus_bits()) << "while it is current";
  }
}

TEST_P(ClusterLaunch, DoesNotWaitForAnotherStreamsKernel) {
  const auto stream = make_stream();
  EXPECT_TRUE(finishes_beside_another_kernel([&] { call.run(stream.get()); }));
  EXPECT_TRUE(has_the_whole_gpus_bits());
}

// Clusters of 2 to 16 blocks, from six blocks on a multiprocessor to one, and a row that no cluster holds.
constexpr Case kCases[] = {{"cross_entropy", bind_cross_entropy, 20'000},
                           {"cross_entropy", bind_cross_entropy, 151'936},
                           {"cross_entropy", bind_cross_entropy, 262'144},
                           {"cross_entropy", bind_cross_entropy, 393'215},
                           {"distill_loss", bind_distill_loss, 151'936},
                           {"distill_loss", bind_distill_loss, 262'144},
                           {"layer_norm", bind_layer_norm, 131'072},
                           {"layer_norm_backward", bind_layer_norm_backward, 16'384},
                           {"layer_norm_backward", bind_layer_norm_backward, 65'536},
                           {"rms_norm_backward", bind_rms_norm_backward, 20'000}};

INSTANTIATE_TEST_SUITE_P(Hopper, ClusterLaunch, ::testing::ValuesIn(kCases), ::testing::PrintToStringParamName());

}  // namespace
}  // namespace arcweld::testing
