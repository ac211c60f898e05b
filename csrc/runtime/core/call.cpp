#include "runtime/core/call.h"

#include "base/error.h"
#include "base/numbers.h"

namespace accl::runtime {

std::uint64_t Signature::hash() const {
  return hash_of(count, root, collective, type, op, rejected, compression, as_all_to_all);
}

BlockList::BlockList(std::span<const Buffer> buffers) {
  listed_.reserve(buffers.size());
  for (const Buffer& buffer : buffers) {
    listed_.emplace_back(static_cast<std::byte*>(buffer.data), buffer.bytes());
  }
}

std::string describe_call(const Signature& signature, MemoryType memory, std::uint64_t number) {
  if (signature.root == Signature::kSetUp) return "set-up for CUDA calls";
  if (signature.root == Signature::kSetRules) return concat("set_rules #", number);
  if (signature.root == Signature::kGrow) return concat("grow or count_newcomers #", number);
  if (signature.root == Signature::kAgree) return concat("call #", number);
  return concat(memory == MemoryType::kDevice ? "CUDA " : "", name_of(signature.collective), " #",
                number);
}

}  // namespace accl::runtime
