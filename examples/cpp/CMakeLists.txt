# A project of its own, which finds an installed Arcweld through CMAKE_PREFIX_PATH.
cmake_minimum_required(VERSION 3.20)
project(train_head LANGUAGES CXX)

option(WITH_CUDA "Run on the GPU" OFF)

find_package(arcweld 0.2 REQUIRED)
add_executable(train_head train_head.cpp)
target_link_libraries(train_head PRIVATE arcweld::arcweld)

# Only to allocate GPU memory. Calling Arcweld needs neither nvcc nor CUDA's headers.
if(WITH_CUDA)
  find_package(CUDAToolkit REQUIRED)
  target_link_libraries(train_head PRIVATE CUDA::cudart_static)
  target_compile_definitions(train_head PRIVATE WITH_CUDA)
endif()
