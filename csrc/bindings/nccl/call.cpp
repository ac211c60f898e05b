#include "call.h"

#include <cstdint>
#include <utility>

#include "errors.h"

namespace accl::nccl {
namespace {

int device_of(const Buffer& buffer, const char* role, const Comm& comm, Stream stream) {
  const int own = comm.traits().device;
  const gpu::Memory memory = gpu::locate(non_null(buffer.data, role));
  switch (memory.kind) {
    case gpu::Memory::Kind::kDevice:
      // Without a GPU of its own the communicator may be of a host-only build, which will say so.
      if (own != kHostMemory && memory.device != own) {
        refuse(role, " is on GPU ", memory.device, ", but the communicator is on GPU ", own);
      }
      return memory.device;
    case gpu::Memory::Kind::kReachable:
      return own;  // NCCL orders these on the stream too.
    case gpu::Memory::Kind::kHost:
      break;
  }
  // CUDA may not know memory that a graph allocates until the graph runs.
  return own != kHostMemory && gpu::is_capturing(own, stream) ? own : kHostMemory;
}

// Pageable memory is used by the CPU, at once. Where kernels can use it too, those that the stream
// holds must have run by then.
void await_users_of_pageable(const Call& call) {
  const int own = call.comm->traits().device;
  if (own != kHostMemory && gpu::reaches_pageable(own)) gpu::synchronize(own, call.stream);
}

Factor read_late_factor(const Call& call) {
  const DataType type = call.input.type;
  const int device = call.comm->traits().device;
  const void* scalar = call.fold.late_factor;
  if (device == kHostMemory || gpu::locate(scalar).kind == gpu::Memory::Kind::kHost) {
    if (call.device != kHostMemory) await_users_of_pageable(call);
    return factor_at(scalar, type);
  }
  std::uint64_t copy = 0;
  gpu::read_after(device, call.stream, &copy, scalar, size_of(type));
  return factor_at(&copy, type);
}

}  // namespace

void Call::place_buffers() {
  const bool sends = transfer.direction == Transfer::Direction::kSend;
  const Buffer& source = collective ? input : sends ? transfer.buffer : Buffer{};
  const Buffer& target = collective ? output : sends ? Buffer{} : transfer.buffer;
  std::optional<int> found;
  if (source.count != 0) found = device_of(source, "the send buffer", *comm, stream);
  if (target.count != 0 && (!found || target.data != source.data)) {
    const int other = device_of(target, "the receive buffer", *comm, stream);
    if (found && *found != other) {
      refuse("the ", other == kHostMemory ? "receive" : "send", " buffer is in pageable host ",
             "memory, but the call's other buffer is in CUDA's");
    }
    found = other;
  }
  // An empty call's pointers say nothing, yet all ranks must place it alike.
  device = found.value_or(comm->all_have_gpus() ? comm->traits().device : kHostMemory);
  input.device = output.device = transfer.buffer.device = device;
  if (fold.late_factor != nullptr && device != kHostMemory && gpu::is_capturing(device, stream)) {
    fail(Result::kInvalidUsage, "ACCL cannot capture a premultiplied sum whose scalar is on the ",
         "device; use ncclScalarHostImmediate");
  }
}

void Call::await_stream() const {
  if (device == kHostMemory) await_users_of_pageable(*this);
}

CallOptions Call::core_options(bool async) const {
  return {.async = async, .stream = device == kHostMemory ? nullptr : stream};
}

Work Call::start(bool async) const {
  Communicator& core = comm->core();
  const CallOptions options = core_options(async);
  if (!collective) return core.transfer({&transfer, 1}, options);
  Reduction reduction = fold.reduction;
  try {
    if (fold.late_factor != nullptr) reduction.factor = read_late_factor(*this);
  } catch (...) {
    comm->reject(*collective, std::current_exception());
    throw;
  }
  const Blocks inputs(&input, 1);
  const Blocks outputs(&output, 1);
  switch (*collective) {
    case Collective::kAllReduce:
      return core.all_reduce(input, output, reduction, options);
    case Collective::kAllGather:
      return core.all_gather(input, outputs, options);
    case Collective::kReduceScatter:
      return core.reduce_scatter(inputs, output, reduction, options);
    case Collective::kBroadcast:
      return core.broadcast(input, output, root, options);
    case Collective::kReduce:
      return core.reduce(input, output, root, reduction, options);
    case Collective::kGather:
      return core.gather(input, outputs, root, options);
    case Collective::kScatter:
      return core.scatter(inputs, output, root, options);
    case Collective::kAllToAll:
      return core.all_to_all(inputs, outputs, options);
    case Collective::kBarrier:
      break;
  }
  fail(Result::kInternalError, "ACCL bug: NCCL has no ", name_of(*collective));
}

void Call::run() const {
  try {
    await_stream();
  } catch (...) {
    if (collective) comm->reject(*collective, std::current_exception());
    throw;
  }
  Work work = start(false);
  if (device != kHostMemory) comm->note_cuda_call(std::move(work), stream);
}

}  // namespace accl::nccl
