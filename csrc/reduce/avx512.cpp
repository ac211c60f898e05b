#ifdef __x86_64__

#if !defined(__AVX512BW__) || !defined(__F16C__)
#error "this file needs the options in cmake/simd.cmake"
#endif

#include "reduce/fold.h"

constinit const accl::reduce::KernelTable accl::reduce::kAvx512Kernels = make_table();

#endif
