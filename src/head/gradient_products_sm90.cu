#include "head/gradient_launches.cuh"
#include "head/kernels_sm90.cuh"

template class arcweld::head::GradientProducts<arcweld::head::HopperKernels>;
