#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "cuda_loader.h"

// The few calls of the CUDA driver that the benchmark makes. They are declared here and looked up
// at run time, so the driver program builds without a toolkit and starts without a GPU.
namespace accl::bench::cuda {

using accl::cuda::loader::Function;
using Handle = void*;  // A context, stream, graph or executable graph.
using Address = std::uint64_t;
using Owned = std::unique_ptr<void, std::function<void(void*)>>;

struct Driver {
  Function<int*> device_count{"cuDeviceGetCount"};
  Function<int*, int> device{"cuDeviceGet"};
  Function<char*, int, int> device_name{"cuDeviceGetName"};
  Function<Handle*, int> retain_context{"cuDevicePrimaryCtxRetain"};
  Function<Handle> set_context{"cuCtxSetCurrent"};
  Function<Address*, std::size_t> allocate{"cuMemAlloc_v2"};
  Function<Address> free{"cuMemFree_v2"};
  Function<void**, std::size_t, unsigned> allocate_pinned{"cuMemHostAlloc"};
  Function<void*> free_pinned{"cuMemFreeHost"};
  Function<Address, const void*, std::size_t, Handle> to_device{"cuMemcpyHtoDAsync_v2"};
  Function<void*, Address, std::size_t, Handle> to_host{"cuMemcpyDtoHAsync_v2"};
  Function<Address, Address, std::size_t, Handle> within_device{"cuMemcpyDtoDAsync_v2"};
  Function<Address, unsigned char, std::size_t, Handle> set_bytes{"cuMemsetD8Async"};
  Function<Handle*, unsigned> create_stream{"cuStreamCreate"};
  Function<Handle> destroy_stream{"cuStreamDestroy_v2"};
  Function<Handle> synchronize{"cuStreamSynchronize"};
  Function<Handle, int> begin_capture{"cuStreamBeginCapture_v2"};
  Function<Handle, Handle*> end_capture{"cuStreamEndCapture"};
  Function<Handle*, Handle, std::uint64_t> instantiate{"cuGraphInstantiateWithFlags"};
  Function<Handle, Handle> upload_graph{"cuGraphUpload"};
  Function<Handle, Handle> launch_graph{"cuGraphLaunch"};
  Function<Handle> destroy_graph{"cuGraphDestroy"};
  Function<Handle> destroy_executable{"cuGraphExecDestroy"};
};

const Driver& driver();

inline Address address(const void* pointer) { return reinterpret_cast<Address>(pointer); }

// Makes the GPU's primary context, which the libraries use too, current on this thread.
void use_gpu(int ordinal);
std::string gpu_name(int ordinal);

Owned device_memory(std::size_t bytes);
Owned pinned_memory(std::size_t bytes);
Owned make_stream();

}  // namespace accl::bench::cuda
