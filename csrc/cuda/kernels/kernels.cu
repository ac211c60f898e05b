// All kernels make one module, which is loaded before any of them can be waiting.

#include "cut_kernel.cuh"
#include "mailbox_kernel.cuh"
#include "packet_kernel.cuh"
#include "plan_kernel.cuh"
#include "relay_kernel.cuh"
#include "stage_kernel.cuh"
