// Fits an LM head to random tokens by gradient descent, without logits and without Python.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <random>
#include <stdexcept>

#include <arcweld/arcweld.h>
#ifdef WITH_CUDA
#include <cuda_runtime.h>
#endif

namespace {

constexpr std::int64_t kTokens = 64;
constexpr std::int64_t kWidth = 128;
constexpr std::int64_t kVocab = 1000;
constexpr int kSteps = 5;
constexpr float kLearningRate = 1.0F;

// The caller owns all memory. To keep the program short, on a GPU it is managed memory, which the host can use too.
#ifdef WITH_CUDA
constexpr arcweld::Device kDevice = arcweld::Device::cuda();

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

template <class T>
std::shared_ptr<T[]> allocate(std::size_t count) {
  T* memory = nullptr;
  check(cudaMallocManaged(&memory, count * sizeof(T)));
  return {memory, cudaFree};
}

void wait_for_device() { check(cudaDeviceSynchronize()); }
#else
constexpr arcweld::Device kDevice = arcweld::Device::cpu();

template <class T>
std::shared_ptr<T[]> allocate(std::size_t count) {
  return std::make_shared<T[]>(count);
}

void wait_for_device() {}
#endif

arcweld::MutableTensorView view(const std::shared_ptr<float[]>& memory, const arcweld::Dims& shape) {
  return {memory.get(), arcweld::DType::kFloat32, shape, kDevice};
}

void train() {
  const auto hidden = allocate<float>(kTokens * kWidth);
  const auto target = allocate<std::int64_t>(kTokens);
  const auto weight = allocate<float>(kVocab * kWidth);
  const auto grad_weight = allocate<float>(kVocab * kWidth);
  const auto saved = allocate<float>(kTokens * 4);
  const auto loss = allocate<float>(1);
  const auto grad_loss = allocate<float>(1);

  std::mt19937 random;
  std::generate_n(hidden.get(), kTokens * kWidth, [&] { return std::normal_distribution<float>()(random); });
  std::generate_n(target.get(), kTokens, [&] { return random() % kVocab; });
  std::fill_n(weight.get(), kVocab * kWidth, 0.0F);
  grad_loss[0] = 1;

  const arcweld::HeadInputs inputs{.hidden = view(hidden, {kTokens, kWidth}),
                                   .weight = view(weight, {kVocab, kWidth}),
                                   .target = {target.get(), arcweld::DType::kInt64, {kTokens}, kDevice}};
  const arcweld::LinearCrossEntropyOptions options{};
  const arcweld::HeadState state{.saved = view(saved, {kTokens, 4})};
  // A gradient that is left out, here the hidden states', costs nothing.
  const arcweld::HeadGradients gradients{.weight = view(grad_weight, {kVocab, kWidth})};

  // Calls on one stream can share a workspace.
  arcweld::Context context;
  const std::size_t bytes = std::max(
      linear_cross_entropy_workspace_bytes(inputs, options, state, view(loss, {}), context),
      linear_cross_entropy_backward_workspace_bytes(inputs, options, state, view(grad_loss, {}), gradients, context));
  const auto workspace = allocate<std::byte>(bytes);
  context.workspace = {workspace.get(), bytes};

  for (int step = 1; step <= kSteps; ++step) {
    arcweld::linear_cross_entropy(inputs, options, state, view(loss, {}), context);
    arcweld::linear_cross_entropy_backward(inputs, options, state, view(grad_loss, {}), gradients, context);
    wait_for_device();
    for (std::int64_t i = 0; i < kVocab * kWidth; ++i) weight[i] -= kLearningRate * grad_weight[i];
    std::printf("step %d on %s  loss %.4f\n", step, arcweld::to_string(kDevice).c_str(), loss[0]);
  }
}

}  // namespace

int main() {
  try {
    train();
    return EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
