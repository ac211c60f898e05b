#include "reduce/reduce.h"

#include <doctest/doctest.h>

#include <algorithm>
#include <cfenv>
#include <limits>
#include <random>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

#include "accl/error.h"
#include "reduce/simd.h"

// tests/python/test_reduce_local.py checks the values against NumPy. These tests check that the
// instruction sets agree, and the corners where NumPy has other rules.
namespace {

using accl::available_simd;
using accl::DataType;
using accl::ReduceOp;
using accl::Simd;
using Bytes = std::vector<std::byte>;

// Reduces one element from each input, repeated to cover the unrolled, single and partial vectors.
template <typename Element>
void expect(DataType type, ReduceOp op, const std::vector<Element>& elements, Element wanted) {
  constexpr std::size_t kCount = 256 + 64 + 3;
  std::vector<std::vector<Element>> arrays;
  std::vector<const std::byte*> inputs;
  for (const Element element : elements) {
    inputs.push_back(reinterpret_cast<std::byte*>(arrays.emplace_back(kCount, element).data()));
  }
  for (const Simd simd : available_simd()) {
    std::vector<Element> output(kCount);
    accl::reduce::combine({type, op, inputs, reinterpret_cast<std::byte*>(output.data()), kCount,
                           static_cast<double>(inputs.size())},
                          simd);
    INFO(name_of(type), " ", name_of(op), " ", name_of(simd), " gave ", +output[0]);
    CHECK(output == std::vector<Element>(kCount, wanted));
  }
}

// Half the bytes come from the edges, so that NaNs, infinities, zeros and denormals are common.
Bytes awkward_bytes(std::mt19937& random, std::size_t size) {
  constexpr std::uint8_t kEdges[] = {0x00, 0x00, 0x00, 0x01, 0x7C, 0x7F, 0x80, 0xFF};
  Bytes bytes(size);
  for (std::byte& byte : bytes) {
    byte = static_cast<std::byte>(random() % 2 != 0 ? kEdges[random() % 8] : random());
  }
  return bytes;
}

}  // namespace

TEST_CASE("reduce: a long sum of two inputs, which goes in parts, adds each element once") {
  for (const Simd simd : available_simd()) {
    for (const std::size_t count : {4096, 4097, 5000, 8191}) {
      std::vector<std::uint32_t> total(count + 1);
      std::vector<std::uint32_t> term(count + 1);
      std::vector<std::uint32_t> wanted(count + 1);
      for (std::uint32_t index = 0; index < count; ++index) {
        wanted[index] = (total[index] = index) + (term[index] = 1 + (index << 16));
      }
      auto* output = reinterpret_cast<std::byte*>(total.data());
      const std::vector<const std::byte*> inputs{output, reinterpret_cast<std::byte*>(term.data())};
      accl::reduce::combine({DataType::kUInt32, ReduceOp::kSum, inputs, output, count}, simd);
      CHECK(total == wanted);
    }
  }
}

TEST_CASE("reduce: instruction sets agree, in place and unaligned, and stay within the output") {
  std::mt19937 random(1);
  for (int t = 0; t < accl::kDataTypeCount; ++t) {
    for (int o = 0; o < accl::kReduceOpCount; ++o) {
      const auto type = static_cast<DataType>(t);
      const auto op = static_cast<ReduceOp>(o);
      if (!supports(type, op)) continue;
      for (const std::size_t count : {0, 1, 7, 64, 333, 2051}) {
        constexpr std::size_t kMargin = 67;
        const std::size_t bytes = count * size_of(type);
        std::vector<Bytes> arrays(1 + random() % 9);
        for (Bytes& array : arrays) array = awkward_bytes(random, bytes + 2 * kMargin);
        std::vector<const std::byte*> inputs;
        for (const Bytes& array : arrays) inputs.push_back(array.data() + kMargin);
        const auto run = [&](Simd simd, std::byte* output) {
          const auto divisor = static_cast<double>(inputs.size());
          accl::reduce::combine({type, op, inputs, output, count, divisor}, simd);
          if (op == ReduceOp::kPremulSum)
            accl::reduce::scale(type, output, output, count, -3, simd);
        };

        const std::size_t replaced = random() % arrays.size();
        Bytes result(bytes);
        run(Simd::kPortable, result.data());
        Bytes wanted = arrays[replaced];
        std::ranges::copy(result, wanted.begin() + kMargin);
        for (const Simd simd : available_simd()) {
          Bytes array = arrays[replaced];
          inputs[replaced] = array.data() + kMargin;
          run(simd, array.data() + kMargin);
          INFO(name_of(type), " ", name_of(op), " ", name_of(simd), " count ", count);
          CHECK((array == wanted));
        }
      }
    }
  }
}

TEST_CASE("reduce: min and max propagate one NaN, and order the zeros") {
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    expect<std::uint32_t>(DataType::kFloat32, op, {0xFF800123, 0x3F800000, 0}, 0x7FC00000);
    expect<std::uint32_t>(DataType::kFloat32, op, {0x3F800000, 0, 0x7F800001}, 0x7FC00000);
    expect<std::uint16_t>(DataType::kFloat16, op, {0x3C00, 0xFC01, 0x7C00}, 0x7E00);
    expect<std::uint16_t>(DataType::kBFloat16, op, {0x3F80, 0xFFFF, 0}, 0x7FC0);
    const std::uint32_t zero = op == ReduceOp::kMin ? 0x80000000 : 0;
    expect<std::uint32_t>(DataType::kFloat32, op, {0, 0x80000000}, zero);
    expect<std::uint32_t>(DataType::kFloat32, op, {0x80000000, 0}, zero);
  }
}

TEST_CASE("reduce: narrow floats are rounded once") {
  // 256 + 1 + 1 and 2048 + 1 + 1: each 1 alone would be rounded away.
  expect<std::uint16_t>(DataType::kBFloat16, ReduceOp::kSum, {0x4380, 0x3F80, 0x3F80}, 0x4381);
  expect<std::uint16_t>(DataType::kFloat16, ReduceOp::kSum, {0x6800, 0x3C00, 0x3C00}, 0x6801);
  // The total is beyond fp16, and the average is not.
  expect<std::uint16_t>(DataType::kFloat16, ReduceOp::kAverage, {0x7BFF, 0x7BFF}, 0x7BFF);
  expect<std::uint16_t>(DataType::kFloat16, ReduceOp::kSum, {0x7BFF, 0x7BFF}, 0x7C00);
  expect<std::uint8_t>(DataType::kFloat8E4M3, ReduceOp::kSum, {0xFE, 0xFE}, 0xFE);
  expect<std::uint8_t>(DataType::kFloat8E4M3Fnuz, ReduceOp::kSum, {0x7F, 0x7F}, 0x80);
}

TEST_CASE("reduce: integers wrap, but their averages do not") {
  constexpr auto kLargest = std::numeric_limits<std::int64_t>::max();
  expect<std::int64_t>(DataType::kInt64, ReduceOp::kSum, {kLargest, 1}, -kLargest - 1);
  expect<std::int64_t>(DataType::kInt64, ReduceOp::kAverage, {kLargest, kLargest}, kLargest);
  expect<std::int8_t>(DataType::kInt8, ReduceOp::kAverage, {-128, -127}, -127);
  expect<std::uint8_t>(DataType::kUInt8, ReduceOp::kAverage, {255, 254}, 254);
}

TEST_CASE("reduce: any byte but zero is true") {
  expect<std::uint8_t>(DataType::kBool, ReduceOp::kBitAnd, {2, 4}, 1);
  expect<std::uint8_t>(DataType::kBool, ReduceOp::kBitXor, {2, 1}, 0);
  expect<std::uint8_t>(DataType::kBool, ReduceOp::kSum, {128, 128}, 1);
}

TEST_CASE("reduce: the caller's float mode is neither used nor changed") {
  std::fenv_t saved;
  std::fegetenv(&saved);
  std::fesetround(FE_UPWARD);
#ifdef __x86_64__
  constexpr unsigned kFlushDenormals = 0x8040;
  _mm_setcsr(_mm_getcsr() | kFlushDenormals);
#endif
  expect<std::uint32_t>(DataType::kFloat32, ReduceOp::kSum, {1, 2}, 3);
  expect<std::uint16_t>(DataType::kBFloat16, ReduceOp::kSum, {1, 2}, 3);
  expect<std::uint32_t>(DataType::kFloat32, ReduceOp::kSum, {0x3F800000, 0x30000000}, 0x3F800000);
#ifdef __x86_64__
  CHECK((_mm_getcsr() & kFlushDenormals) == kFlushDenormals);
#endif
  CHECK(std::fegetround() == FE_UPWARD);
  std::fesetenv(&saved);
}

TEST_CASE("reduce: an op or a factor with no meaning is an error") {
  std::byte data[8] = {};
  const std::byte* inputs[] = {data};
  CHECK_THROWS_AS(accl::reduce::combine({DataType::kFloat32, ReduceOp::kBitOr, inputs, data, 1}),
                  accl::Error);
  CHECK_THROWS_AS(accl::reduce::scale(DataType::kBool, data, data, 1, 2), accl::Error);
  CHECK_THROWS_AS(accl::reduce::scale(DataType::kInt32, data, data, 1, 0.5), accl::Error);
}
