#pragma once

#include <cstddef>

namespace accl {

// Copies into memory that another core has read before and will read next.
//
// An ordinary store must first take each line back from that core's cache. That is cheap where the
// two share a cache, and makes a copy five times slower where they do not, as on CPUs made of
// chiplets. Threads move, so each times its copies, and goes around the caches while that is much
// quicker. Either way the bytes are ordered before any later store.
void copy_for_peer(std::byte* target, const std::byte* source, std::size_t bytes);

}  // namespace accl
