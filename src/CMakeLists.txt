find_package(OpenMP REQUIRED COMPONENTS CXX)
# A Python build gets Eigen from the cmeel-eigen wheel, which unpacks into this folder of site-packages.
find_path(ARCWELD_EIGEN_DIR Eigen/Core PATH_SUFFIXES cmeel.prefix/include/eigen3 eigen3 REQUIRED)
arcweld_add_headers(arcweld_eigen ${ARCWELD_EIGEN_DIR})

# What all the library's own sources are compiled with.
add_library(arcweld_internal INTERFACE)
target_include_directories(arcweld_internal INTERFACE . ../include)
target_link_libraries(arcweld_internal INTERFACE arcweld_eigen arcweld_warnings)
target_compile_definitions(arcweld_internal INTERFACE
  ARCWELD_HAS_CUDA=${ARCWELD_HAS_CUDA} ARCWELD_HAS_HOPPER=${ARCWELD_HAS_HOPPER} EIGEN_DONT_PARALLELIZE)
# GCC vectorises a loop that selects between floats only if nothing traps, if its passes leave the selections whole, and
# if it hoists those that don't depend on the element.
target_compile_options(arcweld_internal INTERFACE
  $<$<COMPILE_LANGUAGE:CXX>:-fno-trapping-math -ffp-contract=fast>
  $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-fno-thread-jumps -fno-tree-pre --param=max-unswitch-insns=200>
  $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)

add_library(arcweld SHARED
  core/checks.cpp
  core/cpu.cpp
  core/cpu_convert.cpp
  core/overlap.cpp
  core/rows.cpp
  core/tensor.cpp
  decode/nvfp4.cpp
  decode/nvfp4_cpu.cpp
  decode/topk.cpp
  decode/topk_cpu.cpp
  dense/adapters.cpp
  dense/attention.cpp
  dense/linear.cpp
  dense/operands.cpp
  dense/quantize.cpp
  dense/thin_products.cpp
  gemm/cpu/multiply.cpp
  head/arguments.cpp
  head/distill/distill.cpp
  head/distill/distill_cpu.cpp
  head/gradient_products_cpu.cpp
  head/head.cpp
  head/head_cpu.cpp
  head/operand_checks.cpp
  head/scale_gradient.cpp
  head/slab_walk.cpp
  head/stats/stats.cpp
  head/stats/stats_cpu.cpp
  head/stats/support_cpu.cpp
  info.cpp
  layer/elementwise.cpp
  layer/elementwise_cpu.cpp
  layer/pointwise.cpp
  layer/norm.cpp
  layer/norm_cpu.cpp
  layer/rotary.cpp
  layer/rotary_cpu.cpp
  linear_attention/chunked/delta_rule.cpp
  linear_attention/conv.cpp
  linear_attention/conv_cpu.cpp
  linear_attention/gated_delta.cpp
  linear_attention/gated_delta_cpu.cpp
  loss/logit_losses.cpp
  loss/logit_losses_cpu.cpp
  loss/policy.cpp
  loss/policy_loss.cpp
  loss/policy_loss_cpu.cpp
  moe/expert_weights.cpp
  moe/gate_backward_cpu.cpp
  moe/grouped_linear.cpp
  moe/groups.cpp
  moe/mlp.cpp
  moe/plan.cpp
  moe/plan_cpu.cpp
  moe/products.cpp
  moe/products_cpu.cpp
  moe/routing.cpp
  moe/routing_cpu.cpp
  softmax/options.cpp
  softmax/reduction.cpp)
add_library(arcweld::arcweld ALIAS arcweld)
target_compile_features(arcweld PUBLIC cxx_std_20)
target_include_directories(arcweld PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(arcweld PRIVATE arcweld_internal OpenMP::OpenMP_CXX)
# Our CUDA runtime must not be mixed up with the one that PyTorch loads.
target_link_options(arcweld PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
set_property(SOURCE info.cpp PROPERTY COMPILE_DEFINITIONS
  ARCWELD_VERSION="${PROJECT_VERSION}"
  ARCWELD_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  ARCWELD_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}"
  ARCWELD_CUDA_TARGETS="${ARCWELD_CUDA_TARGETS}")

# Adds sources that need flags of their own to the library, as the target `name`.
function(arcweld_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE arcweld_internal)
  target_link_libraries(arcweld PRIVATE ${name})
endfunction()

function(arcweld_add_cpu_product isa)
  arcweld_add_objects(arcweld_product_${isa} gemm/cpu/multiply_kernel.cpp)
  target_compile_definitions(arcweld_product_${isa} PRIVATE ARCWELD_ISA=${isa} Eigen=Eigen_${isa})
  target_compile_options(arcweld_product_${isa} PRIVATE -fopenmp-simd ${ARGN})
  if(ARCWELD_SANITIZE)
    # Watching their scopes would keep Eigen's accumulators in memory, at a tenth of the speed.
    target_compile_options(arcweld_product_${isa} PRIVATE -fno-sanitize-address-use-after-scope)
  endif()
endfunction()

# The baseline comes first: of an inline function that several objects hold, the linker keeps the first copy.
arcweld_add_cpu_product(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  arcweld_add_cpu_product(avx2 -mavx2 -mfma)
  # GCC 12 warns about its own AVX-512 intrinsics.
  arcweld_add_cpu_product(avx512 -mavx512f -mavx512dq -mfma $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
endif()

if(ARCWELD_HAS_CUDA)
  target_sources(arcweld PRIVATE
    cuda/move_bytes.cu
    cuda/runtime.cu
    decode/nvfp4_cuda.cu
    decode/topk_cuda.cu
    head/backward_cuda.cu
    head/distill/distill_cuda.cu
    head/distill/kept.cu
    head/distill/tokens.cu
    head/forward_cuda.cu
    head/gradient_products_cuda.cu
    head/gradient_sums.cu
    head/kept_exponentials.cu
    head/kept_logs.cu
    head/listed_dz.cu
    head/live_tokens.cu
    head/reductions.cu
    head/scale_gradient_cuda.cu
    head/stats/candidates.cu
    head/stats/inspection_cuda.cu
    head/stats/pick_ids.cu
    head/stats/stats_cuda.cu
    head/stats/support_gradients.cu
    head/stats/support_scores.cu
    head/stats/tails.cu
    head/stats/term_columns.cu
    head/token_rows.cu
    layer/elementwise_cuda.cu
    layer/norm_cuda.cu
    layer/rotary_cuda.cu
    linear_attention/conv_cuda.cu
    linear_attention/gated_delta_cuda.cu
    loss/logit_losses_cuda.cu
    loss/policy_cuda.cu
    moe/gate_backward_cuda.cu
    moe/plan_cuda.cu
    moe/products_cuda.cu
    moe/routing_cuda.cu
    moe/row_sums_cuda.cu
    moe/segments.cu
    softmax/reduction_cuda.cu)
endif()
# Several kernels inline the same arithmetic, and must round it alike.
set_property(SOURCE dense/gate_backward_sm90.cu dense/gate_sm90.cu dense/heads_sm90.cu
  dense/quantize_gate_sm90.cu PROPERTY COMPILE_OPTIONS --fmad=false)
set_property(SOURCE head/distill/distill_cuda.cu head/distill/distill_sm90.cu head/distill/kept.cu
  head/distill/tokens.cu PROPERTY COMPILE_OPTIONS --fmad=false)
set_property(SOURCE layer/elementwise_cuda.cu PROPERTY COMPILE_OPTIONS --fmad=false)
set_property(SOURCE loss/logit_losses_cuda.cu loss/logit_losses_sm90.cu PROPERTY COMPILE_OPTIONS --fmad=false)
set_property(SOURCE layer/norm_cuda.cu linear_attention/conv_cuda.cu PROPERTY COMPILE_OPTIONS --fmad=false)

if(ARCWELD_HAS_HOPPER)
  arcweld_add_objects(arcweld_sm90
    dense/adapters_sm90.cu
    dense/gate_backward_sm90.cu
    dense/gate_sm90.cu
    dense/heads_backward_sm90.cu
    dense/heads_sm90.cu
    dense/linear_sm90.cu
    dense/quantize_gate_sm90.cu
    dense/quantize_rows_sm90.cu
    dense/quantize_tiles_sm90.cu
    dense/thin_products_sm90.cu
    head/backward_sm90.cu
    head/distill/distill_sm90.cu
    head/forward_sm90.cu
    head/gradient_products_sm90.cu
    head/stats/inspection_sm90.cu
    linear_attention/chunked/gradients_sm90.cu
    linear_attention/chunked/passes_sm90.cu
    linear_attention/chunked/plan_sm90.cu
    linear_attention/chunked/prepare_sm90.cu
    linear_attention/chunked/scan_sm90.cu
    loss/logit_losses_sm90.cu
    moe/gate_backward_sm90.cu
    moe/gate_sm90.cu
    moe/products_sm90.cu
    moe/row_sources_sm90.cu)
  # These keep their long sums' totals in local memory.
  arcweld_add_objects(arcweld_sm90_fp32 head/fp32_sm90.cu)
  set_target_properties(arcweld_sm90 arcweld_sm90_fp32 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_compile_options(arcweld_sm90 PRIVATE -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
endif()
