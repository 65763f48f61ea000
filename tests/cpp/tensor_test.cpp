#include "arcweld/tensor.h"

#include <gtest/gtest.h>

#include "arcweld/error.h"

namespace arcweld {
namespace {

TEST(TensorView, IsRowMajorByDefault) {
  const TensorView view(nullptr, DType::kFloat32, {2, 3, 4});
  EXPECT_EQ(view.strides(), Dims({12, 4, 1}));
  EXPECT_EQ(view.numel(), 24);
  EXPECT_EQ(view.device(), Device::cpu());
}

TEST(TensorView, ContiguityIgnoresStridesThatAreNeverTaken) {
  const auto is_contiguous = [](const Dims& shape, const Dims& strides) {
    return TensorView(nullptr, DType::kFloat32, shape, strides, Device::cpu()).is_contiguous();
  };
  EXPECT_TRUE(is_contiguous({1, 4}, {99, 1}));
  EXPECT_TRUE(is_contiguous({0, 4}, {7, 7}));
  EXPECT_TRUE(is_contiguous({}, {}));
  EXPECT_FALSE(is_contiguous({2, 4}, {5, 1}));
  EXPECT_FALSE(is_contiguous({2, 4}, {1, 2}));
}

TEST(TensorView, RefusesAnImpossibleLayout) {
  EXPECT_THROW(TensorView(nullptr, DType::kFloat32, {2, -1}), ValueError);
  EXPECT_THROW(TensorView(nullptr, DType::kFloat32, {2, 3}, {1}, Device::cpu()), ValueError);
  EXPECT_THROW(Dims({1, 1, 1, 1, 1, 1, 1, 1, 1}), ValueError);
}

TEST(TensorView, PartsHaveNames) {
  EXPECT_EQ(to_string(DType::kBFloat16), "bfloat16");
  EXPECT_EQ(to_string(Device::cuda(3)), "cuda:3");
  EXPECT_EQ(to_string(Dims{4096, 2048}), "[4096, 2048]");
}

}  // namespace
}  // namespace arcweld
