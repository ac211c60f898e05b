#pragma once

#include <pthread.h>

#include <cstddef>
#include <span>

// Both return whether it worked.
namespace accl {

// Pages not yet touched come from `node` while it has room, whichever process touches them.
bool prefer_node(std::span<std::byte> memory, int node);

// Narrows the thread to those of its CPUs that are on `node`, unless none are.
bool confine_to_node(pthread_t thread, int node);

}  // namespace accl
