find_package(Python REQUIRED COMPONENTS Interpreter)
# tvm-ffi's own CMake package imports it three times, and PyTorch with it.
set(locate "import importlib.metadata as m; print(m.distribution('apache-tvm-ffi').locate_file('tvm_ffi'))")
execute_process(COMMAND ${Python_EXECUTABLE} -c "${locate}"
  OUTPUT_VARIABLE tvm_ffi_dir OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
arcweld_add_headers(arcweld_tvm_ffi ${tvm_ffi_dir}/include)
target_link_libraries(arcweld_tvm_ffi INTERFACE ${tvm_ffi_dir}/lib/libtvm_ffi.so)

add_library(arcweld_binding MODULE
  call.cpp
  conv.cpp
  delta_rule.cpp
  dense.cpp
  experts.cpp
  gated_delta.cpp
  head.cpp
  head_distill.cpp
  head_stats.cpp
  info.cpp
  lora_backward.cpp
  loss.cpp
  norm.cpp
  nvfp4.cpp
  pointwise.cpp
  policy.cpp
  rotary.cpp
  routing.cpp
  softmax.cpp
  topk.cpp)
if(ARCWELD_HAS_CUDA)
  target_sources(arcweld_binding PRIVATE probe.cpp)
endif()
target_link_libraries(arcweld_binding PRIVATE arcweld arcweld_tvm_ffi arcweld_warnings)
set_target_properties(arcweld_binding PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS arcweld_binding)
