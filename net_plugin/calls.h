#pragma once

#include <cstddef>

#include "abi/common.h"
#include "device.h"

// The C boundary, common to all versions of the ABI. Each call checks its arguments, and turns an
// exception into a result and a warning in NCCL's log.
namespace accl::plugin::calls {

using abi::Result;

// The versions that have no contexts use the first, and then pass null for one.
Result init(abi::Logger logger) noexcept;
Result init(void** context, abi::Logger logger) noexcept;
Result finalize(void* context) noexcept;
Result devices(int* count) noexcept;
// Points `found` to device number `index`. `properties` is only checked.
Result find_device(int index, const void* properties, const Device*& found) noexcept;

Result listen(void* context, int index, void* handle, void** listener) noexcept;
Result connect(void* context, int index, void* handle, void** sender,
               abi::OffloadHandle** offload) noexcept;
Result accept(void* listener, void** receiver, abi::OffloadHandle** offload) noexcept;
Result close_listener(void* listener) noexcept;
Result close_comm(void* comm) noexcept;

Result register_memory(void* comm, void* data, std::size_t bytes, int kind, void** region) noexcept;
Result deregister_memory(void* comm, void* region) noexcept;

Result send(void* sender, void* data, std::size_t bytes, void** request) noexcept;
Result receive(void* receiver, int count, void** data, const std::size_t* bytes,
               void** request) noexcept;
Result flush(void* receiver, int count, void** data, int* bytes, void** regions,
             void** request) noexcept;
Result test(void* request, int* done, int* bytes) noexcept;

}  // namespace accl::plugin::calls
