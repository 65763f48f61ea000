include(FetchContent)
set(INSTALL_GTEST OFF)
# Downloaded only if it isn't installed.
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git GIT_TAG v1.15.2 GIT_SHALLOW ON SYSTEM
  FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(GTest)

add_executable(arcweld_tests
  conv_test.cpp delta_rule_test.cpp dense_test.cpp experts_test.cpp fp8_test.cpp head_distill_test.cpp
  head_stats_test.cpp gated_delta_test.cpp head_test.cpp loss_test.cpp math_test.cpp nvfp4_test.cpp policy_test.cpp
  tensor_test.cpp norm_test.cpp pointwise_test.cpp rotary_test.cpp routing_test.cpp topk_test.cpp)
target_link_libraries(arcweld_tests PRIVATE arcweld arcweld_internal GTest::gtest_main)
set_property(SOURCE math_test.cpp PROPERTY COMPILE_OPTIONS -fopenmp-simd)
if(ARCWELD_HAS_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_sources(arcweld_tests PRIVATE
    cluster_launch_test.cu gated_delta_launch_test.cu norm_launch_test.cu nvfp4_cuda_test.cu rotary_launch_test.cu
    routing_launch_test.cu topk_launch_test.cu)
  target_link_libraries(arcweld_tests PRIVATE CUDA::cudart_static)
endif()
if(ARCWELD_HAS_HOPPER)
  # The contracts pass by compiling. The library doesn't export its runtime, so the GEMM's tests have their own.
  add_library(arcweld_gemm_tests OBJECT gemm_contracts.cu gemm_test.cu ../../src/cuda/runtime.cu)
  target_link_libraries(arcweld_gemm_tests PRIVATE arcweld_internal GTest::gtest)
  set_target_properties(arcweld_gemm_tests PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_link_libraries(arcweld_tests PRIVATE arcweld_gemm_tests)
endif()

include(GoogleTest)
gtest_discover_tests(arcweld_tests DISCOVERY_MODE PRE_TEST)
