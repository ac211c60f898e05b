#pragma once

#include <cstddef>

// What the dispatcher and the instruction sets' files share. It is plain data for the reason that
// reduce/kernel.h gives.
namespace accl::codec {

inline constexpr std::size_t kBlockValues = 256;

// For whole blocks of values of `width` bytes.
struct BlockCoder {
  // As codec::encode().
  std::size_t (*encode)(unsigned width, const std::byte* data, std::size_t blocks, std::byte* code);
  // Returns whether the code was that of so many blocks, with nothing left over.
  bool (*decode)(unsigned width, const std::byte* code, std::size_t code_bytes, std::size_t blocks,
                 std::byte* data);
};

extern const BlockCoder kPortableCoder;
#ifdef __x86_64__
extern const BlockCoder kAvx2Coder;
extern const BlockCoder kAvx512Coder;
#endif

}  // namespace accl::codec
