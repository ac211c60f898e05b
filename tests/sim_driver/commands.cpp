// What streams run: copies, memory operations and kernels.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string_view>

#include "graph.h"
#include "memory.h"
#include "stream.h"

namespace sim {
namespace {

constexpr unsigned kMostBlockThreads = 1024;

struct Function {
  const Context& context;
  const Kernel& kernel;
};
using Functions = Handles<CUfunction, Function>;

std::uintptr_t number(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }
void* pointer(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

bool is_mapped(std::uintptr_t address, std::size_t bytes) {
  const Region* region = Region::at(address);
  return region != nullptr && region->holds(address, bytes);
}

// For memory that was there when the command was enqueued.
bool is_still_mapped(Context& context, std::uintptr_t address, std::size_t bytes) {
  if (is_mapped(address, bytes)) return true;
  context.fault(CUDA_ERROR_ILLEGAL_ADDRESS, "a stream touches memory that has been freed");
  return false;
}

// One end of a copy.
struct End {
  std::uintptr_t address;
  bool may_be_pageable = false;
  std::size_t pitch = 0;

  std::size_t extent(std::size_t bytes, std::size_t rows) const {
    return ((rows - 1) * pitch) + bytes;
  }
  bool is_pageable() const { return may_be_pageable && Region::at(address) == nullptr; }
};

// Copy engines reach any GPU, through host memory if they must. With pageable memory the caller
// waits, as it may in CUDA.
void copy(End target, End source, std::size_t bytes, std::size_t rows, CUstream handle) {
  Stream& stream = Stream::find(handle);
  if (bytes == 0) return;
  std::vector<End> mapped;
  for (const End& end : {target, source}) {
    if (end.is_pageable()) continue;
    refuse_if(!is_mapped(end.address, end.extent(bytes, rows)), CUDA_ERROR_INVALID_VALUE);
    mapped.push_back(end);
  }
  stream.enqueue({.attempt = [=](Context& context) {
    for (const End& end : mapped) {
      if (!is_still_mapped(context, end.address, end.extent(bytes, rows))) return true;
    }
    for (std::size_t row = 0; row < rows; ++row) {
      std::memmove(pointer(target.address + (row * target.pitch)),
                   pointer(source.address + (row * source.pitch)), bytes);
    }
    return true;
  }});
  if (mapped.size() < 2 && !stream.capture()) stream.synchronize();
}

End end_of(CUmemorytype type, const void* host, CUdeviceptr device, std::size_t pitch) {
  const bool on_host = type == CU_MEMORYTYPE_HOST;
  return {on_host ? number(host) : device, on_host, pitch};
}

Command memory_operation(const Context& owner, const CUstreamBatchMemOpParams& operation) {
  const bool waits = operation.operation == CU_STREAM_MEM_OP_WAIT_VALUE_32;
  const CUdeviceptr address = waits ? operation.waitValue.address : operation.writeValue.address;
  const std::uint32_t value = waits ? operation.waitValue.value : operation.writeValue.value;
  const unsigned comparison = waits ? operation.waitValue.flags : 0;
  refuse_if((!waits && operation.operation != CU_STREAM_MEM_OP_WRITE_VALUE_32) ||
                comparison > CU_STREAM_WAIT_VALUE_EQ,
            CUDA_ERROR_NOT_SUPPORTED);
  refuse_if(address % sizeof value != 0 || !is_mapped(address, sizeof value) ||
                !Region::at(address)->is_open_to_kernels_of(owner),
            CUDA_ERROR_INVALID_VALUE);
  return {.attempt = [=](Context& context) {
    if (!is_still_mapped(context, address, sizeof value)) return true;
    const std::atomic_ref word(*static_cast<std::uint32_t*>(pointer(address)));
    if (!waits) {
      word.store(value);
      return true;
    }
    const auto ahead = static_cast<std::int32_t>(word.load() - value);
    return comparison == CU_STREAM_WAIT_VALUE_EQ ? ahead == 0 : ahead >= 0;
  }};
}

}  // namespace
}  // namespace sim

using sim::Context;
using sim::entry;
using sim::number;
using sim::refuse_if;
using sim::Stream;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, std::size_t bytes, CUstream stream) {
  return entry(__func__, [&] { sim::copy({target, true}, {source, true}, bytes, 1, stream); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, std::size_t bytes,
                           CUstream stream) {
  return entry(__func__, [&] { sim::copy({target}, {number(source), true}, bytes, 1, stream); });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, std::size_t bytes, CUstream stream) {
  return entry(__func__, [&] { sim::copy({number(target), true}, {source}, bytes, 1, stream); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, std::size_t bytes,
                           CUstream stream) {
  return entry(__func__, [&] { sim::copy({target}, {source}, bytes, 1, stream); });
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* rectangle, CUstream stream) {
  return entry(__func__, [&] {
    const CUDA_MEMCPY2D& r = *rectangle;
    refuse_if((r.srcXInBytes | r.srcY | r.dstXInBytes | r.dstY) != 0, CUDA_ERROR_NOT_SUPPORTED);
    refuse_if(std::min(r.srcPitch, r.dstPitch) < r.WidthInBytes, CUDA_ERROR_INVALID_VALUE);
    sim::copy(sim::end_of(r.dstMemoryType, r.dstHost, r.dstDevice, r.dstPitch),
              sim::end_of(r.srcMemoryType, r.srcHost, r.srcDevice, r.srcPitch), r.WidthInBytes,
              r.Height, stream);
  });
}

#if CUDA_VERSION >= 13000
// A batch's copies may run in any order, so here they run backwards.
CUresult cuMemcpyBatchAsync(CUdeviceptr* targets, CUdeviceptr* sources, std::size_t* sizes,
                            std::size_t count, CUmemcpyAttributes* /*attributes*/,
                            std::size_t* /*firsts*/, std::size_t /*attribute_count*/,
                            CUstream stream) {
  return entry(__func__, [&] {
    refuse_if(stream == nullptr || stream == CU_STREAM_LEGACY, CUDA_ERROR_INVALID_VALUE);
    refuse_if(Stream::find(stream).capture() != nullptr, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    for (std::size_t i = count; i-- > 0;) {
      sim::copy({targets[i], true}, {sources[i], true}, sizes[i], 1, stream);
    }
  });
}
#endif

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, std::size_t bytes,
                         CUstream stream) {
  return entry(__func__, [&] {
    refuse_if(!sim::is_mapped(target, bytes), CUDA_ERROR_INVALID_VALUE);
    Stream::find(stream).enqueue({.attempt = [=](Context& context) {
      if (sim::is_still_mapped(context, target, bytes)) {
        std::memset(sim::pointer(target), value, bytes);
      }
      return true;
    }});
  });
}

CUresult cuStreamBatchMemOp(CUstream handle, unsigned count, CUstreamBatchMemOpParams* operations,
                            unsigned /*flags*/) {
  return entry(__func__, [&] {
    Stream& stream = Stream::find(handle);
    for (unsigned i = 0; i < count; ++i) {
      stream.enqueue(sim::memory_operation(stream.context, operations[i]));
    }
  });
}

// The image is not read: the kernels are those of kernels.cpp. Like CUDA, it waits for the device.
CUresult cuModuleLoadData(CUmodule* module, const void* /*image*/) {
  return entry(__func__, [&] {
    sim::refuse_during_capture();
    sim::Scheduler::get().synchronize(Context::current());
    *module = reinterpret_cast<CUmodule>(&Context::current());
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return entry(__func__, [&] {
    const auto kernel =
        std::ranges::find(sim::kKernels, std::string_view(name), &sim::Kernel::name);
    refuse_if(kernel == sim::kKernels.end(), CUDA_ERROR_NOT_FOUND);
    *function = sim::Functions::add(std::make_shared<sim::Function>(
        sim::Function{*reinterpret_cast<const Context*>(module), *kernel}));
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return entry(__func__, [&] {
    sim::Functions::find(function);
    refuse_if(attribute != CU_FUNC_ATTRIBUTE_NUM_REGS, CUDA_ERROR_NOT_SUPPORTED);
    *value = 64;  // With which one block of 1,024 threads fills a multiprocessor.
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned shared_bytes, CUstream stream_handle, void** parameters,
                        void** /*extra*/) {
  return entry(__func__, [&] {
    Stream& stream = Stream::find(stream_handle);
    const std::shared_ptr<sim::Function> function = sim::Functions::find(handle);
    refuse_if(&function->context != &stream.context, CUDA_ERROR_INVALID_HANDLE);
    refuse_if(blocks == 0 || threads == 0 || threads > sim::kMostBlockThreads,
              CUDA_ERROR_INVALID_VALUE);
    refuse_if(blocks_y * blocks_z * threads_y * threads_z != 1 || shared_bytes != 0,
              CUDA_ERROR_NOT_SUPPORTED);
    const auto* arguments = static_cast<const std::byte*>(parameters[0]);
    const sim::Kernel& kernel = function->kernel;
    stream.enqueue(
        {.launch = std::make_shared<sim::Launch>(sim::Launch{
             &kernel, blocks, threads, {arguments, arguments + kernel.argument_bytes}})});
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
