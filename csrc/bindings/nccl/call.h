#pragma once

#include <memory>
#include <optional>

#include "accl/communicator.h"
#include "comm.h"

namespace accl::nccl {

// A checked collective, send or receive, which can be made later and on another thread.
struct Call {
  std::shared_ptr<Comm> comm;
  std::optional<Collective> collective;  // Empty for a transfer.
  Transfer transfer;
  // Each holds all of its blocks. One that this rank does not use is empty.
  Buffer input;
  Buffer output;
  int root = 0;
  Fold fold;
  int device = kHostMemory;
  Stream stream = nullptr;

  // Throws if the buffers cannot serve, and works out whether they are on the host or the GPU.
  void place_buffers();
  // Orders a host call after its stream. The call then blocks, which orders what follows. In a
  // group, this comes before any call starts, or the stream could be waiting for this very one.
  void await_stream() const;
  CallOptions core_options(bool async) const;
  // Hands it to the core. A host call blocks unless `async`.
  Work start(bool async) const;
  // Makes it as a call of its own.
  void run() const;
};

}  // namespace accl::nccl
