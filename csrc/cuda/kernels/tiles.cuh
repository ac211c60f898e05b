#pragma once

#include <cstring>
#include <type_traits>

#include "plan_kernel.h"
#include "primitives.cuh"

// What one warp does with one tile of an instruction. The arithmetic matches csrc/reduce bit for
// bit: sources in order, fp32 for narrower floats, nothing fused, and one pattern for every NaN.
namespace accl::cuda {

constexpr unsigned kWord = sizeof(uint4);
// Words that a thread has in flight: this many for a copy, and for a reduction, from each of
// kSourcesAtOnce sources.
constexpr unsigned kCopyWords = 8;
constexpr unsigned kReduceWords = 2;
constexpr unsigned kSourcesAtOnce = 4;

struct Tile {
  const std::uint64_t* addresses;  // The sources', then the targets'.
  Instruction instruction;
  std::uint32_t begin;
  std::uint32_t end;
};

template <typename To, typename From>
__device__ To reinterpret(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Up to a word, at any alignment.
inline __device__ __noinline__ uint4 load_loose(std::uint64_t address, unsigned bytes) {
  unsigned parts[4] = {};
#pragma unroll
  for (unsigned part = 0; part < 4; ++part) {
    const std::uint64_t at = address + 4 * part;
    if (at % 4 == 0 && 4 * part + 4 <= bytes) {
      parts[part] = *reinterpret_cast<const volatile unsigned*>(at);
      continue;
    }
    for (unsigned byte = 0; byte < 4 && 4 * part + byte < bytes; ++byte) {
      parts[part] |= unsigned{*reinterpret_cast<const volatile unsigned char*>(at + byte)}
                     << 8 * byte;
    }
  }
  return {parts[0], parts[1], parts[2], parts[3]};
}

inline __device__ __noinline__ void store_loose(std::uint64_t address, unsigned bytes, uint4 word) {
  const unsigned parts[4] = {word.x, word.y, word.z, word.w};
#pragma unroll
  for (unsigned part = 0; part < 4; ++part) {
    const std::uint64_t at = address + 4 * part;
    if (at % 4 == 0 && 4 * part + 4 <= bytes) {
      *reinterpret_cast<unsigned*>(at) = parts[part];
      continue;
    }
    for (unsigned byte = 0; byte < 4 && 4 * part + byte < bytes; ++byte) {
      *reinterpret_cast<unsigned char*>(at + byte) = parts[part] >> 8 * byte;
    }
  }
}

// A word, or the `left` bytes of one.
inline __device__ uint4 load_up_to(std::uint64_t address, unsigned left) {
  return address % kWord == 0 && left >= kWord ? load_fresh(address) : load_loose(address, left);
}

inline __device__ void store_up_to(std::uint64_t address, unsigned left, uint4 word) {
  if (address % kWord == 0 && left >= kWord) return store_word(address, word);
  store_loose(address, left, word);
}

template <bool kAligned>
__device__ uint4 load(const Tile& tile, unsigned operand, std::uint32_t at) {
  if (at >= tile.end) return {};
  const std::uint64_t address = tile.addresses[operand] + at;
  return kAligned ? load_fresh(address) : load_loose(address, tile.end - at);
}

template <bool kAligned, unsigned kWords>
__device__ void store_to_targets(const Tile& tile, std::uint32_t first,
                                 const uint4 (&words)[kWords]) {
  const Instruction& instruction = tile.instruction;
  for (unsigned target = 0; target < instruction.targets; ++target) {
    const std::uint64_t address = tile.addresses[instruction.sources + target];
    if (instruction.code == Code::kCopy && address == tile.addresses[0]) continue;
#pragma unroll
    for (unsigned word = 0; word < kWords; ++word) {
      const std::uint32_t at = first + word * kWarp * kWord;
      if (at >= tile.end) continue;
      if (kAligned) {
        store_word(address + at, words[word]);
      } else {
        store_loose(address + at, tile.end - at, words[word]);
      }
    }
  }
}

template <bool kAligned>
__device__ void copy_tile(const Tile& tile) {
  constexpr unsigned kWords = kAligned ? kCopyWords : 1;
  for (std::uint32_t first = tile.begin + threadIdx.x % kWarp * kWord; first < tile.end;
       first += kWords * kWarp * kWord) {
    uint4 words[kWords];
#pragma unroll
    for (unsigned word = 0; word < kWords; ++word) {
      words[word] = load<kAligned>(tile, 0, first + word * kWarp * kWord);
    }
    store_to_targets<kAligned>(tile, first, words);
  }
}

// A format turns a Stored element into the Lane that arithmetic uses, and back.
template <typename Type>
struct Plain {
  using Stored = Type;
  using Lane = Type;
  static __device__ Lane decode(Stored stored) { return stored; }
  static __device__ Stored encode(Lane lane) {
    if constexpr (std::is_same_v<Type, float>) {
      if (lane != lane) return reinterpret<float>(0x7fc00000U);
    } else if constexpr (std::is_same_v<Type, double>) {
      if (lane != lane) return reinterpret<double>(0x7ff8000000000000ULL);
    }
    return lane;
  }
};

struct Half {
  using Stored = std::uint16_t;
  using Lane = float;
  static __device__ Lane decode(Stored stored) { return from_half(stored); }
  static __device__ Stored encode(Lane lane) { return lane != lane ? 0x7e00 : to_half(lane); }
};

struct BFloat {
  using Stored = std::uint16_t;
  using Lane = float;
  static __device__ Lane decode(Stored stored) {
    return reinterpret<float>(unsigned{stored} << 16);
  }
  static __device__ Stored encode(Lane lane) {
    const auto bits = reinterpret<unsigned>(lane);
    return lane != lane ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// Integers wrap, which only unsigned arithmetic promises.
template <typename Lane>
using Wrapping = std::conditional_t<std::is_floating_point_v<Lane>, Lane,
                                    std::conditional_t<sizeof(Lane) == 8, std::uint64_t, unsigned>>;

// For floats, keeps a NaN from either side, and puts -0 below +0.
template <typename Lane>
__device__ Lane extreme(Lane a, Lane b, bool least) {
  if constexpr (std::is_floating_point_v<Lane>) {
    using Bits = std::conditional_t<sizeof(Lane) == 8, std::uint64_t, unsigned>;
    if (a != a || b != b) return a + b;
    const auto x = reinterpret<Bits>(a);
    const auto y = reinterpret<Bits>(b);
    if (a == b) return reinterpret<Lane>(least ? x | y : x & y);
  }
  return (a < b) == least ? a : b;
}

template <bool kSum, typename Lane>
__device__ Lane apply(Fold fold, Lane a, Lane b) {
  if (kSum) return static_cast<Wrapping<Lane>>(a) + static_cast<Wrapping<Lane>>(b);
  if (fold == Fold::kProduct)
    return static_cast<Wrapping<Lane>>(a) * static_cast<Wrapping<Lane>>(b);
  if constexpr (std::is_integral_v<Lane>) {
    if (fold == Fold::kAnd) return a & b;
    if (fold == Fold::kOr) return a | b;
    if (fold == Fold::kXor) return a ^ b;
  }
  return extreme(a, b, fold == Fold::kMin);
}

// A word's elements, unpacked.
template <typename Format>
struct Lanes {
  using Lane = typename Format::Lane;
  static constexpr unsigned kCount = kWord / sizeof(typename Format::Stored);
  struct Packed {
    typename Format::Stored at[kCount];
  };

  template <typename Update>
  __device__ void take(uint4 word, const Update& update) {
    const auto packed = reinterpret<Packed>(word);
#pragma unroll
    for (unsigned i = 0; i < kCount; ++i) at[i] = update(at[i], Format::decode(packed.at[i]));
  }

  __device__ void start(uint4 word) {
    take(word, [](Lane, Lane b) { return b; });
  }

  __device__ void fold_in(Fold fold, uint4 word) {
    if (fold == Fold::kSum) {
      take(word, [=](Lane a, Lane b) { return apply<true>(fold, a, b); });
    } else {
      take(word, [=](Lane a, Lane b) { return apply<false>(fold, a, b); });
    }
  }

  template <typename Finish>
  __device__ uint4 pack(const Finish& finish) const {
    Packed packed;
#pragma unroll
    for (unsigned i = 0; i < kCount; ++i) packed.at[i] = Format::encode(finish(at[i]));
    return reinterpret<uint4>(packed);
  }

  __device__ uint4 divided_by(Lane divisor) const {
    return divisor == 1 ? pack([](Lane x) { return x; })
                        : pack([=](Lane x) -> Lane { return x / divisor; });
  }

  __device__ uint4 finish(const Instruction& instruction, const Arithmetic& arithmetic) const {
    if constexpr (std::is_floating_point_v<Lane>) {
      const Lane factor = arithmetic.factor;
      const Lane divisor = arithmetic.divisors[instruction.division];
      if (instruction.code == Code::kScale) return pack([=](Lane x) { return x * factor; });
      if (divisor != 1) return pack([=](Lane x) { return x / divisor; });
    } else if (instruction.code == Code::kScale) {
      const auto factor = static_cast<Wrapping<Lane>>(arithmetic.integer_factor);
      return pack([=](Lane x) -> Lane { return static_cast<Wrapping<Lane>>(x) * factor; });
    }
    return pack([](Lane x) { return x; });
  }

  Lane at[kCount];
};

// Only sums, which are what training spends its time on, are unrolled.
template <typename Format, bool kAligned, bool kUnrolled>
__device__ void reduce_tile(const Tile& tile, const Arithmetic& arithmetic) {
  constexpr unsigned kWords = kUnrolled ? kReduceWords : 1;
  constexpr unsigned kSources = kUnrolled ? kSourcesAtOnce : 1;
  const unsigned sources = tile.instruction.sources;
  const Fold fold = arithmetic.fold;
  for (std::uint32_t first = tile.begin + threadIdx.x % kWarp * kWord; first < tile.end;
       first += kWords * kWarp * kWord) {
    Lanes<Format> totals[kWords] = {};
    for (unsigned batch = 0; batch < sources; batch += kSources) {
      uint4 words[kSources][kWords];
#pragma unroll
      for (unsigned i = 0; i < kSources * kWords; ++i) {
        if (batch + i / kWords >= sources) continue;
        words[i / kWords][i % kWords] =
            load<kAligned>(tile, batch + i / kWords, first + i % kWords * kWarp * kWord);
      }
#pragma unroll
      for (unsigned i = 0; i < kSources * kWords; ++i) {
        if (batch + i / kWords >= sources) continue;
        const uint4 word = words[i / kWords][i % kWords];
        Lanes<Format>& total = totals[i % kWords];
        if (batch + i / kWords == 0) {
          total.start(word);
        } else {
          total.fold_in(kUnrolled ? Fold::kSum : fold, word);
        }
      }
    }
    uint4 results[kWords];
#pragma unroll
    for (unsigned word = 0; word < kWords; ++word) {
      results[word] = totals[word].finish(tile.instruction, arithmetic);
    }
    store_to_targets<kAligned>(tile, first, results);
  }
}

template <typename Format, bool kAligned>
__device__ void reduce_as(const Tile& tile, const Arithmetic& arithmetic) {
  if constexpr (kAligned && std::is_same_v<typename Format::Lane, float>) {
    if (arithmetic.fold == Fold::kSum) return reduce_tile<Format, true, true>(tile, arithmetic);
  }
  reduce_tile<Format, kAligned, false>(tile, arithmetic);
}

// Calls `visit` with a value of the element's format.
template <typename Visit>
__device__ __forceinline__ void with_format(Element element, const Visit& visit) {
  switch (element) {
    case Element::kInt8:
      return visit(Plain<std::int8_t>());
    case Element::kUInt8:
      return visit(Plain<std::uint8_t>());
    case Element::kInt32:
      return visit(Plain<std::int32_t>());
    case Element::kUInt32:
      return visit(Plain<std::uint32_t>());
    case Element::kInt64:
      return visit(Plain<std::int64_t>());
    case Element::kUInt64:
      return visit(Plain<std::uint64_t>());
    case Element::kFloat16:
      return visit(Half());
    case Element::kBFloat16:
      return visit(BFloat());
    case Element::kFloat32:
      return visit(Plain<float>());
    case Element::kFloat64:
      return visit(Plain<double>());
  }
}

template <bool kAligned>
__device__ void run_tile(const Tile& tile, const Arithmetic& arithmetic) {
  if (tile.instruction.code == Code::kCopy) return copy_tile<kAligned>(tile);
  with_format(arithmetic.element,
              [&](auto format) { reduce_as<decltype(format), kAligned>(tile, arithmetic); });
}

}  // namespace accl::cuda
