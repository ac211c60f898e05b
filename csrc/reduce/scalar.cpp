#include <type_traits>

#include "base/error.h"
#include "reduce/formats.h"
#include "reduce/kernel.h"

namespace accl::reduce {
namespace {

template <typename Element>
void average(const Task& task, std::int64_t divisor, bool wraps) {
  using Wide = std::conditional_t<sizeof(Element) < 8, std::int64_t, __int128>;
  for (std::size_t offset = 0; offset < task.bytes; offset += sizeof(Element)) {
    Wide total = 0;
    for (std::size_t i = 0; i < task.input_count; ++i) {
      total += read<Element>(task.inputs[i] + offset);
    }
    const Wide dividend = wraps ? static_cast<Element>(total) : total;
    write(task.output + offset, static_cast<Element>(dividend / divisor));
  }
}

template <typename Real>
struct Complex {
  Real real;
  Real imaginary;
};

template <typename Real>
struct WideComplex {
  using Value = Complex<Real>;
  static constexpr std::size_t kBytes = sizeof(Value);

  static Value load(const std::byte* address) { return read<Value>(address); }
  static void store(std::byte* address, Value value) {
    const Vector<Real> parts = with_standard_nan<Real>(Vector<Real>{value.real, value.imaginary});
    write(address, Value{parts[0], parts[1]});
  }
};

struct HalfComplex {
  using Value = Complex<float>;
  using Codes = Complex<std::uint16_t>;
  static constexpr std::size_t kBytes = sizeof(Codes);

  static Value load(const std::byte* address) {
    const auto codes = read<Codes>(address);
    const Floats parts = Float16Codec::decode(Bits{codes.real, codes.imaginary});
    return {parts[0], parts[1]};
  }
  static void store(std::byte* address, Value value) {
    const Bits codes = Float16Codec::encode(Floats{value.real, value.imaginary});
    write(address,
          Codes{static_cast<std::uint16_t>(codes[0]), static_cast<std::uint16_t>(codes[1])});
  }
};

// The schoolbook product. std::complex would try to recover infinities, each library in its own
// way.
template <typename Format>
void multiply(const Task& task) {
  for (std::size_t offset = 0; offset < task.bytes; offset += Format::kBytes) {
    auto total = Format::load(task.inputs[0] + offset);
    for (std::size_t i = 1; i < task.input_count; ++i) {
      const auto next = Format::load(task.inputs[i] + offset);
      total = {total.real * next.real - total.imaginary * next.imaginary,
               total.real * next.imaginary + total.imaginary * next.real};
    }
    Format::store(task.output + offset, total);
  }
}

}  // namespace

void average_integers(DataType type, const Task& task, std::int64_t divisor, bool wraps) {
  switch (type) {
    case DataType::kInt8:
      return average<std::int8_t>(task, divisor, wraps);
    case DataType::kUInt8:
      return average<std::uint8_t>(task, divisor, wraps);
    case DataType::kInt16:
      return average<std::int16_t>(task, divisor, wraps);
    case DataType::kUInt16:
      return average<std::uint16_t>(task, divisor, wraps);
    case DataType::kInt32:
      return average<std::int32_t>(task, divisor, wraps);
    case DataType::kUInt32:
      return average<std::uint32_t>(task, divisor, wraps);
    case DataType::kInt64:
      return average<std::int64_t>(task, divisor, wraps);
    case DataType::kUInt64:
      return average<std::uint64_t>(task, divisor, wraps);
    default:
      require(false, "the type is an integer");
  }
}

void multiply_complex(DataType type, const Task& task) {
  switch (type) {
    case DataType::kComplex32:
      return multiply<HalfComplex>(task);
    case DataType::kComplex64:
      return multiply<WideComplex<float>>(task);
    case DataType::kComplex128:
      return multiply<WideComplex<double>>(task);
    default:
      require(false, "the type is complex");
  }
}

}  // namespace accl::reduce
