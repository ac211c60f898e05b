#ifdef __x86_64__

#ifndef __AVX2__
#error "this file needs the options in cmake/simd.cmake"
#endif

#include <immintrin.h>

#include "codec/blocks.h"

namespace accl::codec {
namespace {

struct Avx2Bitmaps {
  static constexpr std::size_t kBytes = 32;
  using Bytes = VectorOf<std::uint8_t, kBytes>::Type;

  static std::uint64_t gather(Bytes bytes) {
    return static_cast<std::uint32_t>(_mm256_movemask_epi8(__builtin_bit_cast(__m256i, bytes)));
  }

  static Bytes spread(std::uint64_t bitmap) {
    constexpr std::int64_t kEachByte = 0x0101010101010101;
    const __m256i own_byte =
        _mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(bitmap)),
                            _mm256_setr_epi64x(0, kEachByte, 2 * kEachByte, 3 * kEachByte));
    const __m256i own_bit = _mm256_set1_epi64x(static_cast<std::int64_t>(0x8040201008040201));
    return __builtin_bit_cast(Bytes, _mm256_cmpeq_epi8(own_byte & own_bit, own_bit));
  }
};

}  // namespace

constinit const BlockCoder kAvx2Coder = make_coder<Avx2Bitmaps>();

}  // namespace accl::codec

#endif
