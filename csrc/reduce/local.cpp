#include <vector>

#include "accl/reduce.h"
#include "base/error.h"
#include "reduce/reduce.h"

namespace accl {
namespace {

bool overlap_partly(const Buffer& a, const Buffer& b) {
  const auto first = reinterpret_cast<std::uintptr_t>(a.data);
  const auto second = reinterpret_cast<std::uintptr_t>(b.data);
  return first != second && first < second + b.bytes() && second < first + a.bytes();
}

}  // namespace

void reduce_local(std::span<const Buffer> inputs, const Buffer& output,
                  const Reduction& reduction) {
  const auto refuse = [](const auto&... parts) {
    fail(ErrorCode::kInvalidArgument, "reduce_local: ", parts...);
  };
  if (inputs.empty()) refuse("there must be at least one input");
  if (!supports(output.type, reduction.op)) {
    refuse(name_of(reduction.op), " has no meaning for ", name_of(output.type));
  }
  std::vector<const std::byte*> addresses;
  addresses.reserve(inputs.size());
  for (const Buffer& input : inputs) {
    if (input.device != kHostMemory || output.device != kHostMemory) {
      refuse("the buffers must be in host memory");
    }
    if (input.type != output.type || input.count != output.count) {
      refuse("input ", addresses.size(), " has ", input.count, " elements of ", name_of(input.type),
             ", but the output has ", output.count, " of ", name_of(output.type));
    }
    if (overlap_partly(input, output)) {
      refuse("input ", addresses.size(), " overlaps the output without being the same memory");
    }
    addresses.push_back(static_cast<const std::byte*>(input.data));
  }

  // Each product is rounded before the sum, as it is when it comes from another rank.
  std::vector<std::byte> products;
  if (reduction.op == ReduceOp::kPremulSum) {
    products.resize(inputs.size() * output.bytes());
    for (std::size_t i = 0; i < addresses.size(); ++i) {
      std::byte* product = products.data() + i * output.bytes();
      reduce::scale(output.type, addresses[i], product, output.count, reduction.factor);
      addresses[i] = product;
    }
  }
  reduce::combine({output.type, reduction.op, addresses, static_cast<std::byte*>(output.data),
                   output.count, static_cast<double>(inputs.size()), reduction.wraps});
}

}  // namespace accl
