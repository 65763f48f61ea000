find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -m tvm_ffi.config --cmakedir
  OUTPUT_VARIABLE tvm_ffi_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(tvm_ffi CONFIG REQUIRED)

add_library(arcweld_binding MODULE
  convert.cpp
  experts.cpp
  gated_delta.cpp
  head.cpp
  info.cpp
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
target_link_libraries(arcweld_binding PRIVATE arcweld arcweld_warnings tvm_ffi::header tvm_ffi::shared)
set_target_properties(arcweld_binding PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS arcweld_binding)
