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

// Lets go of a closed communicator. Freeing one waits for every stream of its GPU, so it is put off
// while another communicator has failed, or, unless `may_wait`, has a call pending: the program may
// be about to abort that one.
void dispose(std::shared_ptr<Comm> comm, bool may_wait);

}  // namespace accl::nccl::handles
