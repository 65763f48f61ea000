#include "head/gradient_launches.cuh"
#include "head/kernels_portable.cuh"

template class arcweld::head::GradientProducts<arcweld::head::PortableKernels>;
