#pragma once

#include <cstddef>
#include <cstdint>

#include "base/narrow.h"
#include "reduce/formats.h"
#include "reduce/kernel.h"

// Sums float32 elements whose inputs or output are stored narrow, a run at a time. Like formats.h,
// it is compiled once for each instruction set. Unlike there, elements keep their order in a
// vector, since they pass between a wide and a narrow array, and between different CPUs.
namespace accl::reduce {
namespace {  // NOLINT(misc-anonymous-namespace-in-header, google-build-namespaces)

constexpr std::size_t kLanes = kVectorBytes / sizeof(float);
constexpr std::size_t kRunVectors = kNarrowRun / kLanes;
using Halves [[gnu::vector_size(kVectorBytes / 2)]] = std::uint16_t;

[[gnu::always_inline]] inline Bits read_codes(const std::byte* address) {
  return __builtin_convertvector(read<Halves>(address), Bits);
}
[[gnu::always_inline]] inline void write_codes(std::byte* address, Bits codes) {
  write(address, __builtin_convertvector(codes, Halves));
}

constexpr std::int32_t kInfinityBits = 0x7F800000;

[[gnu::always_inline]] inline Ints magnitude_bits(Floats value) {
  return reinterpret<Ints>(value) & 0x7FFFFFFF;
}
[[gnu::always_inline]] inline Floats finite_or_zero(Floats value) {
  return magnitude_bits(value) < kInfinityBits ? value : 0.0F;
}

// The largest finite magnitude in a run. The other values pass through at any scale.
[[gnu::always_inline]] inline float largest_finite(const Floats* values) {
  Ints most{};
  for (std::size_t v = 0; v < kRunVectors; ++v) {
    const Ints bits = magnitude_bits(finite_or_zero(values[v]));
    most = bits > most ? bits : most;
  }
  std::int32_t largest = 0;
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    largest = most[lane] > largest ? most[lane] : largest;
  }
  return reinterpret<float>(largest);
}

[[gnu::always_inline]] inline float read_scale(const std::byte* run) {
  return reinterpret<float>(std::uint32_t{read<std::uint16_t>(run)} << 16);
}

// A storage is a header and then kElementBytes for each element. load() hands `take` each vector.
struct WideRun {
  static constexpr std::size_t kHeaderBytes = 0;
  static constexpr std::size_t kElementBytes = 4;

  static void load(const std::byte* run, auto take) {
    for (std::size_t v = 0; v < kRunVectors; ++v) take(v, read<Floats>(run + v * kVectorBytes));
  }
  static void store(std::byte* run, const Floats* values) {
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      write(run + v * kVectorBytes, with_standard_nan<float>(values[v]));
    }
  }
};

struct BFloat16Run {
  static constexpr std::size_t kHeaderBytes = 0;
  static constexpr std::size_t kElementBytes = 2;

  static void load(const std::byte* run, auto take) {
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      take(v, BFloat16Codec::decode(read_codes(run + v * sizeof(Halves))));
    }
  }
  static void store(std::byte* run, const Floats* values) {
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      write_codes(run + v * sizeof(Halves), BFloat16Codec::encode(values[v]));
    }
  }
};

struct Float16Run {
  static constexpr std::size_t kHeaderBytes = kNarrowScaleBytes;
  static constexpr std::size_t kElementBytes = 2;

  static void load(const std::byte* run, auto take) {
    const float scale = read_scale(run);
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      take(v, widen(run + kHeaderBytes + v * sizeof(Halves)) * scale);
    }
  }
  static void store(std::byte* run, const Floats* values) {
    // Both the scale and its inverse must be normal numbers.
    const std::int32_t wanted = (reinterpret<std::int32_t>(largest_finite(values)) >> 23) - 14;
    const std::int32_t exponent = wanted < 1 ? 1 : wanted;
    write(run, static_cast<std::uint16_t>(exponent << 7));
    const auto inverse = reinterpret<float>((254 - exponent) << 23);
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      narrow(run + kHeaderBytes + v * sizeof(Halves), values[v] * inverse);
    }
  }

 private:
#if defined(__F16C__) && defined(__AVX2__)
  static Floats widen(const std::byte* at) { return Float16::widen(at); }
  static void narrow(std::byte* at, Floats value) {
    write(at, Float16::narrow(with_standard_nan<float>(value)));
  }
#else
  static Floats widen(const std::byte* at) { return Float16Codec::decode(read_codes(at)); }
  static void narrow(std::byte* at, Floats value) { write_codes(at, Float16Codec::encode(value)); }
#endif
};

struct Int8Run {
  static constexpr std::size_t kHeaderBytes = kNarrowScaleBytes;
  static constexpr std::size_t kElementBytes = 1;

  static void load(const std::byte* run, auto take) {
    const float scale = read_scale(run);
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      const Ints codes = widen(run + kHeaderBytes + v * kLanes);
      Floats value = __builtin_convertvector(codes, Floats) * scale;
      value = codes == kInfinity ? __builtin_inff() : value;
      value = codes == -kInfinity ? -__builtin_inff() : value;
      take(v, codes == kNan ? __builtin_nanf("") : value);
    }
  }
  static void store(std::byte* run, const Floats* values) {
    // Rounded up, so that the largest value fits. Both it and its inverse must be normal numbers.
    constexpr std::uint32_t kLeastNormal = 0x80;
    const float exact = largest_finite(values) / kInt8Largest;
    const std::uint32_t wanted = (reinterpret<std::uint32_t>(exact) + 0xFFFF) >> 16;
    write(run, static_cast<std::uint16_t>(wanted < kLeastNormal ? kLeastNormal : wanted));
    const float inverse = 1 / read_scale(run);
    // Floats of this size are whole numbers, so adding it rounds to the nearest.
    constexpr float kRounder = 0x1.8p23F;
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      Floats steps = values[v] * inverse;
      steps = steps > float{kInfinity} ? float{kInfinity} : steps;
      steps = steps < -float{kInfinity} ? -float{kInfinity} : steps;
      steps = steps == steps ? steps : float{kNan};
      narrow(run + kHeaderBytes + v * kLanes,
             reinterpret<Ints>(steps + kRounder) - reinterpret<std::int32_t>(kRounder));
    }
  }

 private:
  static constexpr int kInfinity = kInt8Largest + 1;
  static constexpr int kNan = -kInfinity - 1;

  // GCC converts between vectors of bytes and of words a lane at a time.
#if defined(__AVX512BW__)
  static Ints widen(const std::byte* at) {
    return reinterpret<Ints>(_mm512_maskz_cvtepi8_epi32(0xFFFF, read<__m128i>(at)));
  }
  static void narrow(std::byte* at, Ints codes) {
    write(at, _mm512_maskz_cvtepi32_epi8(0xFFFF, reinterpret<__m512i>(codes)));
  }
#elif defined(__F16C__) && defined(__AVX2__)
  static Ints widen(const std::byte* at) {
    return reinterpret<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<std::int64_t>(at))));
  }
  static void narrow(std::byte* at, Ints codes) {
    const auto both = reinterpret<__m256i>(codes);
    const __m128i halves =
        _mm_packs_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1));
    write(at, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
  }
#else
  using Codes [[gnu::vector_size(kLanes)]] = std::int8_t;
  static Ints widen(const std::byte* at) { return __builtin_convertvector(read<Codes>(at), Ints); }
  static void narrow(std::byte* at, Ints codes) {
    write(at, __builtin_convertvector(codes, Codes));
  }
#endif
};

template <typename Run>
constexpr bool kIsWide = Run::kElementBytes == sizeof(float);

// Stores a run with error feedback. `error` holds a whole run of float32.
template <typename From, typename To>
void store_and_carry(std::byte* run, Floats* totals, std::byte* error, const Task& task) {
  const auto carried = [&](std::size_t v) { return read<Floats>(error + (v * kVectorBytes)); };
  if constexpr (kIsWide<From>) {
    const float limit = task.stale_above * largest_finite(totals);
    Ints is_stale{};  // A NaN or an infinity is too, should the program have stored one.
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      is_stale |= magnitude_bits(carried(v)) > reinterpret<std::int32_t>(limit);
    }
    std::int32_t any = 0;
    for (std::size_t lane = 0; lane < kLanes; ++lane) any |= is_stale[lane];
    for (std::size_t v = 0; any == 0 && v < kRunVectors; ++v) totals[v] += carried(v);
  }
  To::store(run, totals);
  const auto divisor = static_cast<float>(task.real_operand);
  To::load(run, [&](std::size_t v, Floats stored) {
    const Floats lost = (totals[v] - stored) * divisor;
    write(error + (v * kVectorBytes), finite_or_zero(kIsWide<From> ? lost : lost + carried(v)));
  });
}

template <typename Run>
constexpr std::size_t bytes_in(std::size_t elements) {
  return Run::kHeaderBytes + (elements * Run::kElementBytes);
}

// The task's `bytes` are those of its elements as float32.
template <typename From, typename To>
void fold_runs(const Task& shared) {
  const Task task = shared;  // A copy, which stores to the output cannot alias.
  const std::size_t count = task.bytes / sizeof(float);
  const auto divisor = static_cast<float>(task.real_operand);
  Floats totals[kRunVectors];
  // A last, partial run goes through a copy padded with zeros, which have no say in its scale.
  std::byte padded[bytes_in<WideRun>(kNarrowRun)];

  for (std::size_t run = 0; run * kNarrowRun < count; ++run) {
    const std::size_t left = count - (run * kNarrowRun);
    const bool whole = left >= kNarrowRun;
    const auto source = [&](std::size_t i) -> const std::byte* {
      const std::byte* input = task.inputs[i] + run * bytes_in<From>(kNarrowRun);
      if (whole) return input;
      __builtin_memset(padded, 0, sizeof padded);
      __builtin_memcpy(padded, input, bytes_in<From>(left));
      return padded;
    };
    From::load(source(0), [&](std::size_t v, Floats value) { totals[v] = value; });
    for (std::size_t i = 1; i < task.input_count; ++i) {
      From::load(source(i), [&](std::size_t v, Floats value) { totals[v] += value; });
    }
    if (task.finish == Finish::kDivide) {
      for (Floats& total : totals) total /= divisor;
    }
    std::byte* output = task.output + run * bytes_in<To>(kNarrowRun);
    if (kIsWide<To> || task.error == nullptr) {
      To::store(whole ? output : padded, totals);
    } else if (auto* error = reinterpret_cast<std::byte*>(task.error + (run * kNarrowRun)); whole) {
      store_and_carry<From, To>(output, totals, error, task);
    } else {
      std::byte padded_error[sizeof padded] = {};
      __builtin_memcpy(padded_error, error, left * sizeof(float));
      store_and_carry<From, To>(padded, totals, padded_error, task);
      __builtin_memcpy(error, padded_error, left * sizeof(float));
    }
    if (!whole) __builtin_memcpy(output, padded, bytes_in<To>(left));
  }
}

template <typename Run>
constexpr void add_narrow(KernelTable& table, Compression compression) {
  const int none = static_cast<int>(Compression::kNone);
  const int narrow = static_cast<int>(compression);
  table.narrow[none][narrow] = fold_runs<WideRun, Run>;
  table.narrow[narrow][narrow] = fold_runs<Run, Run>;
  table.narrow[narrow][none] = fold_runs<Run, WideRun>;
}

}  // namespace
}  // namespace accl::reduce
