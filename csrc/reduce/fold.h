#pragma once

#include <cstddef>
#include <cstdint>

#include "reduce/formats.h"
#include "reduce/kernel.h"
#include "reduce/narrow_fold.h"

// The one loop behind every vector kernel. Like formats.h, it is compiled once for each
// instruction set and must not call into the standard library.
namespace accl::reduce {
namespace {  // NOLINT(misc-anonymous-namespace-in-header, google-build-namespaces)

// Each of the two selections yields its second operand on a tie or a NaN. Merging their bits thus
// keeps a NaN from either side, and puts -0 below +0 whatever the order of the inputs.
[[gnu::always_inline]] inline auto float_min(auto a, auto b) {
  return reinterpret<decltype(a)>(reinterpret<Bits>(a < b ? a : b) |
                                  reinterpret<Bits>(b < a ? b : a));
}

template <ReduceOp kOp, typename Lane>
[[gnu::always_inline]] inline Vector<Lane> apply(Vector<Lane> a, Vector<Lane> b) {
  if constexpr (kOp == ReduceOp::kSum) return a + b;
  if constexpr (kOp == ReduceOp::kProduct) return a * b;
  if constexpr (kIsFloat<Lane>) {
    if constexpr (kOp == ReduceOp::kMin) return float_min(a, b);
    if constexpr (kOp == ReduceOp::kMax) return -float_min(-a, -b);
  } else {
    if constexpr (kOp == ReduceOp::kMin) return a < b ? a : b;
    if constexpr (kOp == ReduceOp::kMax) return a > b ? a : b;
    if constexpr (kOp == ReduceOp::kBitAnd) return a & b;
    if constexpr (kOp == ReduceOp::kBitOr) return a | b;
    if constexpr (kOp == ReduceOp::kBitXor) return a ^ b;
  }
}

// Folds kVectors vectors from each input. `source(i)` gives input i's first.
template <typename Format, ReduceOp kOp, int kVectors>
[[gnu::always_inline]] inline void fold_block(const Task& task, std::byte* output, auto source) {
  using Lane = typename Format::Lane;
  constexpr int kParts = Format::kParts;
  Vector<Lane> totals[kVectors][kParts];

  const std::byte* first = source(0);
  for (int v = 0; v < kVectors; ++v) Format::load(first + v * kVectorBytes, totals[v]);
  for (std::size_t i = 1; i < task.input_count; ++i) {
    const std::byte* input = source(i);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      Vector<Lane> parts[kParts];
      Format::load(input + v * kVectorBytes, parts);
      for (int p = 0; p < kParts; ++p) totals[v][p] = apply<kOp, Lane>(totals[v][p], parts[p]);
    }
  }

#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    if (kOp == ReduceOp::kSum && task.finish != Finish::kNone) {
      for (Vector<Lane>& total : totals[v]) {
        if constexpr (kIsFloat<Lane>) {
          const auto operand = static_cast<Lane>(task.real_operand);
          total = task.finish == Finish::kDivide ? total / operand : total * operand;
        } else {
          total *= static_cast<Lane>(task.integer_operand);
        }
      }
    }
    Format::store(output + v * kVectorBytes, totals[v]);
  }
}

// There is no software prefetch: on AMD EPYC it cost 8 inputs from memory up to half their speed.
template <typename Format, ReduceOp kOp>
void fold(const Task& shared) {
  const Task task = shared;  // A copy, which stores to the output cannot alias.
  std::size_t offset = 0;

  // 8-bit floats are bound by their conversions, so unrolling them would only add code.
  if constexpr (Format::kParts <= 2) {
    constexpr int kVectors = 4;
    constexpr std::size_t kBlock = kVectors * kVectorBytes;
    // The CPU fetches only so far ahead in each run of addresses. With few inputs, working on four
    // parts of each in turn keeps more lines coming.
    constexpr std::size_t kLeastInParts = 16384;
    const std::size_t parts = task.input_count <= 2 && task.bytes >= kLeastInParts ? 4 : 1;
    const std::size_t part = task.bytes / (parts * kBlock) * kBlock;
    offset = parts * part;
    for (std::size_t within = 0; within < part; within += kBlock) {
      for (std::size_t at = within; at < offset; at += part) {
        fold_block<Format, kOp, kVectors>(task, task.output + at,
                                          [&](std::size_t i) { return task.inputs[i] + at; });
      }
    }
  }

  // A last, partial vector goes through a padded copy, and so through the same arithmetic.
  std::byte padded[kVectorBytes] = {};
  for (; offset < task.bytes; offset += kVectorBytes) {
    const std::size_t left = task.bytes - offset;
    const bool whole = left >= kVectorBytes;
    fold_block<Format, kOp, 1>(task, whole ? task.output + offset : padded, [&](std::size_t i) {
      const std::byte* input = task.inputs[i] + offset;
      return whole ? input : static_cast<const std::byte*>(__builtin_memcpy(padded, input, left));
    });
    if (!whole) __builtin_memcpy(task.output + offset, padded, left);
  }
}

constexpr void set(KernelTable& table, DataType type, ReduceOp op, Kernel kernel) {
  table.at[static_cast<int>(type)][static_cast<int>(op)] = kernel;
}

template <typename Format>
constexpr void add_sums(KernelTable& table, DataType type) {
  set(table, type, ReduceOp::kSum, fold<Format, ReduceOp::kSum>);
  set(table, type, ReduceOp::kPremulSum, fold<Format, ReduceOp::kSum>);
  set(table, type, ReduceOp::kAverage, fold<Format, ReduceOp::kSum>);
}

template <typename Format>
constexpr void add_float(KernelTable& table, DataType type) {
  add_sums<Format>(table, type);
  set(table, type, ReduceOp::kProduct, fold<Format, ReduceOp::kProduct>);
  set(table, type, ReduceOp::kMin, fold<Format, ReduceOp::kMin>);
  set(table, type, ReduceOp::kMax, fold<Format, ReduceOp::kMax>);
}

// Sums and products are unsigned, which wraps, and has the same bits as two's complement.
template <typename Element, typename Unsigned>
constexpr void add_integer(KernelTable& table, DataType type) {
  add_sums<Native<Unsigned>>(table, type);
  set(table, type, ReduceOp::kAverage, nullptr);  // It must not wrap: see average_integers().
  set(table, type, ReduceOp::kProduct, fold<Native<Unsigned>, ReduceOp::kProduct>);
  set(table, type, ReduceOp::kMin, fold<Native<Element>, ReduceOp::kMin>);
  set(table, type, ReduceOp::kMax, fold<Native<Element>, ReduceOp::kMax>);
  set(table, type, ReduceOp::kBitAnd, fold<Native<std::uint8_t>, ReduceOp::kBitAnd>);
  set(table, type, ReduceOp::kBitOr, fold<Native<std::uint8_t>, ReduceOp::kBitOr>);
  set(table, type, ReduceOp::kBitXor, fold<Native<std::uint8_t>, ReduceOp::kBitXor>);
}

constexpr KernelTable make_table() {
  KernelTable table{};
  using enum DataType;
  set(table, kBool, ReduceOp::kSum, fold<Bool, ReduceOp::kBitOr>);
  set(table, kBool, ReduceOp::kMax, fold<Bool, ReduceOp::kBitOr>);
  set(table, kBool, ReduceOp::kBitOr, fold<Bool, ReduceOp::kBitOr>);
  set(table, kBool, ReduceOp::kProduct, fold<Bool, ReduceOp::kBitAnd>);
  set(table, kBool, ReduceOp::kMin, fold<Bool, ReduceOp::kBitAnd>);
  set(table, kBool, ReduceOp::kBitAnd, fold<Bool, ReduceOp::kBitAnd>);
  set(table, kBool, ReduceOp::kBitXor, fold<Bool, ReduceOp::kBitXor>);
  add_integer<std::int8_t, std::uint8_t>(table, kInt8);
  add_integer<std::uint8_t, std::uint8_t>(table, kUInt8);
  add_integer<std::int16_t, std::uint16_t>(table, kInt16);
  add_integer<std::uint16_t, std::uint16_t>(table, kUInt16);
  add_integer<std::int32_t, std::uint32_t>(table, kInt32);
  add_integer<std::uint32_t, std::uint32_t>(table, kUInt32);
  add_integer<std::int64_t, std::uint64_t>(table, kInt64);
  add_integer<std::uint64_t, std::uint64_t>(table, kUInt64);
  add_float<Float8E4M3>(table, kFloat8E4M3);
  add_float<Float8E5M2>(table, kFloat8E5M2);
  add_float<Float8E4M3Fnuz>(table, kFloat8E4M3Fnuz);
  add_float<Float8E5M2Fnuz>(table, kFloat8E5M2Fnuz);
  add_float<Float8E8M0>(table, kFloat8E8M0);
  add_float<Float16>(table, kFloat16);
  add_float<BFloat16>(table, kBFloat16);
  add_float<Native<float>>(table, kFloat32);
  add_float<Native<double>>(table, kFloat64);
  add_sums<Float16>(table, kComplex32);
  add_sums<Native<float>>(table, kComplex64);
  add_sums<Native<double>>(table, kComplex128);
  add_narrow<Float16Run>(table, Compression::kFloat16);
  add_narrow<BFloat16Run>(table, Compression::kBFloat16);
  add_narrow<Int8Run>(table, Compression::kInt8);
  return table;
}

}  // namespace
}  // namespace accl::reduce
