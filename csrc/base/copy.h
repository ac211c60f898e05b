#pragma once

#include <cstddef>

namespace accl {

// As memcpy. On AMD's Zen 3, the instruction that glibc uses for that is twenty times slower if the
// target is 1 to 31 bytes further into its page than the source. So it is, from a slot to any large
// array from malloc.
void copy_bytes(std::byte* target, const std::byte* source, std::size_t bytes);

// Copies into memory that another core has read before and will read next.
//
// An ordinary store must first take each line back from that core's cache. That is cheap where the
// two share a cache, and makes a copy five times slower where they do not, as on CPUs made of
// chiplets. Threads move, so each times a few ways of copying now and then, one of which goes
// around the caches. The bytes are always ordered before any later store.
void copy_for_peer(std::byte* target, const std::byte* source, std::size_t bytes);

// Copies into part of a buffer that no cache could hold, without first reading what is there.
void copy_to_memory(std::byte* target, const std::byte* source, std::size_t bytes);

}  // namespace accl
