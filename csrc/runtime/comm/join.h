#pragma once

#include <memory>

#include "accl/communicator.h"

namespace accl::runtime {

class CommImpl;
class Worker;

// How the start-up of a grown group differs from any other.
struct Growing {
  std::shared_ptr<Worker> worker;
  std::chrono::milliseconds patience{};  // For each step, in place of the group's timeout.
  std::span<const int> gpu_indices;      // The members'.
  std::function<void()> interrupt;       // At the rendezvous server.
};

// Takes this thread through a group's start-up. Whatever stops it, the other ranks hear at once.
std::unique_ptr<CommImpl> join(const UniqueId& id, int rank, int size, const Config& config,
                               const Growing* growing = nullptr);

}  // namespace accl::runtime
