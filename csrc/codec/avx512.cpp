#ifdef __x86_64__

#ifndef __AVX512BW__
#error "this file needs the options in cmake/simd.cmake"
#endif

#include <immintrin.h>

#include "codec/blocks.h"

namespace accl::codec {
namespace {

struct Avx512Bitmaps {
  static constexpr std::size_t kBytes = 64;
  using Bytes = VectorOf<std::uint8_t, kBytes>::Type;

  static std::uint64_t gather(Bytes bytes) {
    return _mm512_movepi8_mask(__builtin_bit_cast(__m512i, bytes));
  }
  static Bytes spread(std::uint64_t bitmap) {
    return __builtin_bit_cast(Bytes, _mm512_movm_epi8(bitmap));
  }
};

}  // namespace

constinit const BlockCoder kAvx512Coder = make_coder<Avx512Bitmaps>();

}  // namespace accl::codec

#endif
