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
    const auto scale = reinterpret<float>(std::uint32_t{read<std::uint16_t>(run)} << 16);
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      take(v, widen(run + kHeaderBytes + v * sizeof(Halves)) * scale);
    }
  }
  static void store(std::byte* run, const Floats* values) {
    // Both the scale and its inverse must be normal numbers.
    const std::int32_t wanted = largest_exponent(values) - 14;
    const std::int32_t exponent = wanted < 1 ? 1 : wanted;
    write(run, static_cast<std::uint16_t>(exponent << 7));
    const auto inverse = reinterpret<float>((254 - exponent) << 23);
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      narrow(run + kHeaderBytes + v * sizeof(Halves), values[v] * inverse);
    }
  }

 private:
  // Biased, and among finite values: the others pass through at any scale.
  static std::int32_t largest_exponent(const Floats* values) {
    constexpr std::int32_t kField = 0x7F800000;
    Ints most{};
    for (std::size_t v = 0; v < kRunVectors; ++v) {
      Ints field = reinterpret<Ints>(values[v]) & kField;
      field = field == kField ? 0 : field;
      most = field > most ? field : most;
    }
    std::int32_t largest = 0;
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      largest = most[lane] > largest ? most[lane] : largest;
    }
    return largest >> 23;
  }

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
    To::store(whole ? output : padded, totals);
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
