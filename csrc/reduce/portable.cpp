#include "reduce/fold.h"

constinit const accl::reduce::KernelTable accl::reduce::kPortableKernels = make_table();
