#pragma once

#include <memory>

#include "abi.h"
#include "comm.h"

// The process's live communicators. A handle is a number that is never used again, so a stale or
// made-up one is an error, and a call in progress keeps its communicator through an abort.
namespace accl::nccl::handles {

Handle add(std::shared_ptr<Comm> comm);
// Refuses a handle that is not live.
std::shared_ptr<Comm> find(Handle handle);
void remove(Handle handle);

}  // namespace accl::nccl::handles
