#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __F16C__
#include <immintrin.h>
#endif

// How each element type is unpacked into the vectors that arithmetic uses, and packed again.
//
// A format turns one vector of stored bytes into kParts vectors of Lane. Arithmetic is lane by
// lane, so a format may deal the elements out among the parts in whichever order is cheapest.
// Every NaN is packed as one pattern, as CPUs differ in which operand's payload they keep.
//
// This file is compiled once for each instruction set. The unnamed namespace keeps the copies
// apart, and for the same reason nothing here may call into the standard library.
namespace accl::reduce {
namespace {  // NOLINT(misc-anonymous-namespace-in-header, google-build-namespaces)

#if defined(__AVX512BW__)
constexpr std::size_t kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr std::size_t kVectorBytes = 32;
#else
constexpr std::size_t kVectorBytes = 16;
#endif

template <typename Lane>
struct VectorOf {
  using Type [[gnu::vector_size(kVectorBytes)]] = Lane;
};
template <typename Lane>
using Vector = typename VectorOf<Lane>::Type;

using Bits = Vector<std::uint32_t>;
using Ints = Vector<std::int32_t>;
using Floats = Vector<float>;

template <typename To, typename From>
[[gnu::always_inline]] inline To reinterpret(From from) {
  return __builtin_bit_cast(To, from);
}

template <typename Value>
[[gnu::always_inline]] inline Value read(const std::byte* address) {
  Value value;
  __builtin_memcpy(&value, address, sizeof value);
  return value;
}

template <typename Value>
[[gnu::always_inline]] inline void write(std::byte* address, Value value) {
  __builtin_memcpy(address, &value, sizeof value);
}

template <typename Lane>
constexpr bool kIsFloat = static_cast<Lane>(0.5) != 0;

template <typename Real>
[[gnu::always_inline]] inline Vector<Real> with_standard_nan(Vector<Real> value) {
  return value == value ? value : static_cast<Real>(__builtin_nan(""));
}

// A type that the CPU computes in.
template <typename Element>
struct Native {
  using Lane = Element;
  static constexpr int kParts = 1;

  static void load(const std::byte* address, Vector<Lane>* parts) {
    parts[0] = read<Vector<Lane>>(address);
  }
  static void store(std::byte* address, const Vector<Lane>* parts) {
    if constexpr (kIsFloat<Lane>) {
      write(address, with_standard_nan<Lane>(parts[0]));
    } else {
      write(address, parts[0]);
    }
  }
};

struct Bool : Native<std::uint8_t> {
  static void load(const std::byte* address, Vector<Lane>* parts) {
    parts[0] = reinterpret<Vector<Lane>>(read<Vector<Lane>>(address) != 0) & 1;
  }
};

// A float narrower than fp32. Part p holds the p-th element of each 32-bit word, which takes
// shifts and no shuffles. Codec converts between fp32 and a code in a lane's low bits.
template <typename Codec>
struct Narrow {
  using Lane = float;
  static constexpr int kParts = 32 / Codec::kBits;

  [[gnu::always_inline]] static void load(const std::byte* address, Floats* parts) {
    const Bits words = read<Bits>(address);
    for (int p = 0; p < kParts; ++p) {
      parts[p] = Codec::decode((words >> (p * Codec::kBits)) & ((1U << Codec::kBits) - 1));
    }
  }
  [[gnu::always_inline]] static void store(std::byte* address, const Floats* parts) {
    Bits words{};
    for (int p = 0; p < kParts; ++p) words |= Codec::encode(parts[p]) << (p * Codec::kBits);
    write(address, words);
  }
};

// Drops `count` low bits, rounding to nearest and ties to even.
[[gnu::always_inline]] inline Bits round_off(Bits bits, int count) {
  return (bits + ((1U << (count - 1)) - 1) + ((bits >> count) & 1)) >> count;
}

// Not vcvtneps2bf16, which flushes denormals.
struct BFloat16Codec {
  static constexpr int kBits = 16;

  static Floats decode(Bits code) { return reinterpret<Floats>(code << 16); }
  static Bits encode(Floats value) {
    return round_off(reinterpret<Bits>(with_standard_nan<float>(value)), 16);
  }
};

// What a format does with its highest codes, and so with a value too large for it.
enum class Top : std::uint8_t {
  kInfinity,   // As IEEE 754.
  kSaturate,   // "fn": all ones is NaN, and overflow gives the largest number.
  kSignIsNan,  // "fnuz": NaN takes the place of -0, and overflow gives NaN.
};

template <int kExponentBits, int kMantissaBits, int kBias, Top kTop, std::int32_t kNan>
struct SmallFloatCodec {
  static constexpr int kBits = 1 + kExponentBits + kMantissaBits;
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr std::int32_t kSign = 1 << (kBits - 1);
  static constexpr std::int32_t kInfinity = kSign - (1 << kMantissaBits);
  static constexpr std::int32_t kRebias = (127 - kBias) << 23;
  static constexpr std::int32_t kLeastNormal = kRebias + (1 << 23);  // As fp32 bits.
  // The fp32 whose last place is worth this format's least denormal: adding it rounds a small
  // value to a whole number of denormals, and leaves that number in the low bits.
  static constexpr std::int32_t kAnchorBits = kLeastNormal + (kDropped << 23);
  static constexpr float kAnchor = __builtin_bit_cast(float, kAnchorBits);

  static Floats decode(Bits unsigned_code) {
    const Ints code = reinterpret<Ints>(unsigned_code);
    const Ints magnitude = code & (kSign - 1);
    const Ints denormal = reinterpret<Ints>(reinterpret<Floats>(magnitude + kAnchorBits) - kAnchor);
    Ints bits = magnitude < (1 << kMantissaBits) ? denormal : (magnitude << kDropped) + kRebias;
    if constexpr (kTop == Top::kInfinity) {
      bits = magnitude >= kInfinity ? bits | 0x7F800000 : bits;
    } else {
      bits = (kTop == Top::kSaturate ? magnitude : code) == kNan ? 0x7FC00000 : bits;
    }
    return reinterpret<Floats>(reinterpret<Bits>(bits) | (unsigned_code >> (kBits - 1) << 31));
  }

  static Bits encode(Floats value) {
    constexpr std::int32_t kOverflow = kTop == Top::kInfinity   ? kInfinity
                                       : kTop == Top::kSaturate ? kNan - 1
                                                                : kNan;
    const Ints magnitude = reinterpret<Ints>(value) & 0x7FFFFFFF;
    const Ints normal =
        reinterpret<Ints>(round_off(reinterpret<Bits>(magnitude - kRebias), kDropped));
    const Ints denormal = reinterpret<Ints>(reinterpret<Floats>(magnitude) + kAnchor) - kAnchorBits;
    Ints code = magnitude < kLeastNormal ? denormal : normal;
    code = code > kOverflow ? kOverflow : code;
    Ints sign = (reinterpret<Ints>(value) >> 31) & kSign;
    if constexpr (kTop == Top::kSignIsNan) sign = code == 0 ? 0 : sign;
    return reinterpret<Bits>(magnitude > 0x7F800000 ? kNan : code | sign);
  }
};

// An exponent alone. As in torch, the sign is dropped and zero becomes the least value, 2^-127.
struct ExponentCodec {
  static constexpr int kBits = 8;

  static Floats decode(Bits code) {
    const Bits bits = code << 23;
    return reinterpret<Floats>(((code == 0) | (code == 0xFF)) ? bits | 0x400000 : bits);
  }
  static Bits encode(Floats value) {
    const Bits magnitude = reinterpret<Bits>(value) & 0x7FFFFFFF;
    const Bits code = (magnitude + 0x400000) >> 23;
    return magnitude == 0x400000 ? 0 : code > 0xFF ? 0xFF : code;
  }
};

using Float16Codec = SmallFloatCodec<5, 10, 15, Top::kInfinity, 0x7E00>;

#if defined(__F16C__) && defined(__AVX2__)
struct Float16 {
  using Lane = float;
  static constexpr int kParts = 2;
  static constexpr int kRounding = _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;

  static void load(const std::byte* address, Floats* parts) {
    for (int p = 0; p < kParts; ++p) parts[p] = widen(address + p * kVectorBytes / 2);
  }
  static void store(std::byte* address, const Floats* parts) {
    for (int p = 0; p < kParts; ++p) {
      write(address + p * kVectorBytes / 2, narrow(with_standard_nan<float>(parts[p])));
    }
  }

#ifdef __AVX512BW__
  // The unmasked forms draw a false warning about an uninitialized value from GCC 12.
  static Floats widen(const std::byte* at) {
    return _mm512_maskz_cvtph_ps(0xFFFF, read<__m256i>(at));
  }
  static __m256i narrow(Floats value) { return _mm512_maskz_cvtps_ph(0xFFFF, value, kRounding); }
#else
  static Floats widen(const std::byte* at) { return _mm256_cvtph_ps(read<__m128i>(at)); }
  static __m128i narrow(Floats value) { return _mm256_cvtps_ph(value, kRounding); }
#endif
};
#else
using Float16 = Narrow<Float16Codec>;
#endif

using BFloat16 = Narrow<BFloat16Codec>;
using Float8E4M3 = Narrow<SmallFloatCodec<4, 3, 7, Top::kSaturate, 0x7F>>;
using Float8E5M2 = Narrow<SmallFloatCodec<5, 2, 15, Top::kInfinity, 0x7F>>;
using Float8E4M3Fnuz = Narrow<SmallFloatCodec<4, 3, 8, Top::kSignIsNan, 0x80>>;
using Float8E5M2Fnuz = Narrow<SmallFloatCodec<5, 2, 16, Top::kSignIsNan, 0x80>>;
using Float8E8M0 = Narrow<ExponentCodec>;

}  // namespace
}  // namespace accl::reduce
