#include "runtime/comm/arguments.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/numbers.h"
#include "base/types.h"
#include "reduce/reduce.h"

namespace accl::runtime {
namespace {

constexpr std::size_t kMostBytes = std::size_t{1} << 46;

template <typename... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(ErrorCode::kInvalidArgument, parts...);
}

std::string describe_memory(int device) {
  return device == kHostMemory ? "in host memory" : concat("on GPU ", device);
}

void check_buffer(const Buffer& buffer, std::string_view role) {
  if (buffer.count > kMostBytes / size_of(buffer.type)) {
    refuse("the ", role, " has ", buffer.count, " elements, which is over the limit of 64 TiB");
  }
  if (buffer.data == nullptr && buffer.count != 0) refuse("the ", role, " is a null pointer");
  if (buffer.device < kHostMemory) refuse("the ", role, " is on device ", buffer.device);
}

void check_rank(int rank, int size, std::string_view role) {
  if (rank < 0 || rank >= size) {
    refuse(role, " ", rank, " is out of range: the group has ranks 0 to ", size - 1);
  }
}

bool overlap(std::span<std::byte> one, std::span<std::byte> other) {
  return !one.empty() && !other.empty() && one.data() < other.data() + other.size() &&
         other.data() < one.data() + one.size();
}

// Visits each pair of an input and an output block that overlap, without comparing all pairs.
template <typename Visit>
void for_each_overlap(const Call& call, int blocks, const Visit& visit) {
  std::vector<int> outputs;
  for (int out = 0; out < blocks; ++out) {
    if (!call.output[out].empty()) outputs.push_back(out);
  }
  const auto start_of = [&](int out) { return call.output[out].data(); };
  std::ranges::sort(outputs, {}, start_of);
  std::vector<std::byte*> furthest_end;  // Of the outputs up to each.
  for (const int out : outputs) {
    std::byte* end = start_of(out) + call.output[out].size();
    furthest_end.push_back(furthest_end.empty() ? end : std::max(end, furthest_end.back()));
  }
  for (int in = 0; in < blocks; ++in) {
    const std::span<std::byte> input = call.input[in];
    if (input.empty()) continue;
    auto place = std::ranges::lower_bound(outputs, input.data() + input.size(), {}, start_of) -
                 outputs.begin();
    for (--place; place >= 0 && furthest_end[place] > input.data(); --place) {
      if (overlap(input, call.output[outputs[place]])) visit(in, outputs[place]);
    }
  }
}

}  // namespace

CallBuilder::CallBuilder(Collective collective, int rank, int size) : rank_(rank), size_(size) {
  call_.signature.collective = collective;
}

void CallBuilder::set_root(int root) {
  check_rank(root, size_, "root");
  call_.signature.root = static_cast<std::int16_t>(root);
}

void CallBuilder::set_reduction(const Reduction& reduction) {
  const DataType type = call_.signature.type;
  if (!supports(type, reduction.op)) {
    refuse("op ", name_of(reduction.op), " has no meaning for ", name_of(type));
  }
  if (reduction.op == ReduceOp::kPremulSum && kind_of(type) == TypeKind::kInteger) {
    reduce::wrapped(reduction.factor);  // For its check, which must come before any data moves.
  }
  call_.signature.op = reduction.op;
  call_.factor = reduction.factor;
  call_.wraps = reduction.wraps;
  if (static_cast<int>(reduction.compression) >= kCompressionCount) {
    refuse(static_cast<int>(reduction.compression), " is not a compression");
  }
  const bool adds = reduction.op == ReduceOp::kSum || reduction.op == ReduceOp::kAverage ||
                    reduction.op == ReduceOp::kPremulSum;
  if (adds && type == DataType::kFloat32 && call_.signature.collective != Collective::kReduce) {
    call_.signature.compression = reduction.compression;
    call_.feedback = reduction.feedback;
  }
  if (reduction.feedback && reduction.compression == Compression::kNone) {
    refuse("error feedback needs a compression");
  }
}

void CallBuilder::adopt(const Buffer& buffer, std::string_view role) {
  check_buffer(buffer, role);
  if (!std::exchange(has_type_, true)) {
    call_.signature.type = buffer.type;
    call_.device = buffer.device;
  } else if (buffer.type != call_.signature.type) {
    refuse("the ", role, " is ", name_of(buffer.type), ", but the call's other data is ",
           name_of(call_.signature.type));
  } else if (buffer.device != call_.device) {
    refuse("the ", role, " is ", describe_memory(buffer.device), ", but the call's other data is ",
           describe_memory(call_.device));
  }
}

void CallBuilder::match_count(std::size_t count, std::string_view role) {
  if (call_.uneven()) return;
  if (!std::exchange(has_count_, true)) call_.signature.count = count;
  if (count != call_.signature.count) {
    refuse("the ", role, " has ", count, " elements, but must have ", call_.signature.count);
  }
}

BlockList CallBuilder::single(const Buffer& buffer, std::string_view role) {
  adopt(buffer, role);
  match_count(buffer.count, role);
  (role == "input" ? input_blocks_ : output_blocks_) = 1;
  return {buffer.data, buffer.bytes()};
}

BlockList CallBuilder::per_rank(Blocks blocks, std::string_view role) {
  (role == "input" ? input_blocks_ : output_blocks_) = size_;
  if (std::cmp_equal(blocks.size(), size_)) {
    for (const Buffer& block : blocks) {
      adopt(block, role);
      match_count(block.count, role == "input" ? "input block" : "output block");
    }
    return BlockList(blocks);
  }
  if (blocks.size() != 1) {
    refuse("the ", role, " has ", blocks.size(), " blocks, but the group has ", size_, " ranks");
  }
  const Buffer& whole = blocks.front();
  adopt(whole, role);
  if (has_count_ && whole.count != call_.signature.count * size_) {
    refuse("the ", role, " has ", whole.count, " elements, but must have ",
           call_.signature.count * size_, ": ", call_.signature.count, " for each of ", size_,
           " ranks");
  }
  if (whole.count % size_ != 0) {
    refuse("the ", role, " has ", whole.count, " elements, which ", size_,
           " ranks cannot share equally");
  }
  return {whole.data, whole.bytes() / size_};
}

// Gives each side a block for every peer, which is empty where nothing flows.
void CallBuilder::spread_blocks() {
  const Collective collective = call_.signature.collective;
  const int root = call_.signature.root;
  const auto buffer_of = [](std::span<std::byte> block) {
    return Buffer{block.data(), block.size()};
  };
  std::vector<Buffer> inputs(size_);
  std::vector<Buffer> outputs(size_);
  for (int peer = 0; peer < size_; ++peer) {
    if (collective == Collective::kScatter) {
      if (rank_ == root) inputs[peer] = buffer_of(call_.input[peer]);
      if (peer == root) outputs[peer] = buffer_of(call_.output[0]);
    } else {
      const bool to_all = collective == Collective::kAllGather;
      if (to_all || peer == root) inputs[peer] = buffer_of(call_.input[0]);
      if (to_all || rank_ == root) outputs[peer] = buffer_of(call_.output[peer]);
    }
  }
  // In place, the rank's own block is where it belongs already.
  if (inputs[rank_].data == outputs[rank_].data && inputs[rank_].count == outputs[rank_].count) {
    inputs[rank_] = outputs[rank_] = {};
  }
  call_.input = BlockList(inputs);
  call_.output = BlockList(outputs);
}

void CallBuilder::balance_blocks() {
  for (int peer = 0; peer < size_; ++peer) {
    const std::size_t sent = call_.input[peer].size();
    const std::size_t expected = call_.output[peer].size();
    if (peer == rank_ && sent != expected) {
      const std::size_t element = size_of(call_.signature.type);
      refuse("this rank sends itself ", sent / element, " elements, but expects ",
             expected / element);
    }
    call_.balance += hash_of(rank_, peer, sent) - hash_of(peer, rank_, expected);
    call_.block_bytes = std::max({call_.block_bytes, sent, expected});
  }
}

void CallBuilder::check_overlap() {
  if (input_blocks_ == 0 || output_blocks_ == 0) return;
  const auto on_overlap = [&](int in, int out) {
    const bool paired = input_blocks_ == output_blocks_ ? in == out : in + out == rank_;
    if (!paired || call_.input[in].data() != call_.output[out].data() ||
        call_.input[in].size() != call_.output[out].size()) {
      refuse("the input and the output overlap, but not as an in-place call's do");
    }
    call_.in_place = call_.signature.collective == Collective::kAllToAll;
  };
  constexpr int kMostBlocksToPair = 16;  // Up to here, sorting them costs more.
  if (std::min(input_blocks_, output_blocks_) > kMostBlocksToPair) {
    for_each_overlap(call_, size_, on_overlap);
    return;
  }
  for (int in = 0; in < input_blocks_; ++in) {
    for (int out = 0; out < output_blocks_; ++out) {
      if (overlap(call_.input[in], call_.output[out])) on_overlap(in, out);
    }
  }
}

Call& CallBuilder::finish() {
  if (call_.signature.as_all_to_all != 0) {
    check_overlap();
    spread_blocks();
    balance_blocks();
    return call_;
  }
  if (call_.uneven()) {
    balance_blocks();
  } else {
    call_.block_bytes = call_.signature.count * size_of(call_.signature.type);
  }
  const std::size_t elements = call_.signature.count * input_blocks_;
  if (call_.feedback && call_.feedback->values().size() != elements) {
    refuse("the error feedback is for ", call_.feedback->values().size(),
           " elements, but the input has ", elements);
  }
  check_overlap();
  return call_;
}

void check_counted(const Counted& input, const Counted& output) {
  const std::array<std::pair<const char*, Buffer>, 4> all{{{"input", input.data},
                                                           {"input's counts", input.counts},
                                                           {"output", output.data},
                                                           {"output's counts", output.counts}}};
  const auto bytes_in = [](const Buffer& buffer) {
    return std::span(static_cast<std::byte*>(buffer.data), buffer.bytes());
  };
  for (const auto& [role, buffer] : all) check_buffer(buffer, role);
  for (std::size_t written = 2; written < all.size(); ++written) {
    for (const auto& [role, buffer] : std::span(all).first(written)) {
      if (overlap(bytes_in(buffer), bytes_in(all[written].second)))
        refuse("the ", role, " and the ", all[written].first, " overlap");
    }
  }
  if (input.data.type != output.data.type) {
    refuse("the input is ", name_of(input.data.type), ", but the output is ",
           name_of(output.data.type));
  }
}

void check_transfers(std::span<const Transfer> transfers, int size) {
  for (const Transfer& transfer : transfers) {
    check_buffer(transfer.buffer, "buffer");
    const int device = transfer.buffer.device;
    if (device != transfers.front().buffer.device) {
      refuse("one buffer of the batch is ", describe_memory(device), ", and another ",
             describe_memory(transfers.front().buffer.device));
    }
    if (transfer.format.code >= Format::kCodes || transfer.format.item_bytes == 0) {
      refuse("a format's code must be below ", Format::kCodes, ", and its items not empty");
    }
    if (transfer.any_tag || transfer.fit != Transfer::Fit::kExact) {
      if (transfer.direction == Transfer::Direction::kSend) refuse("a send must name its tag");
      if (device != kHostMemory) {
        refuse("a receive into a GPU buffer must name its tag, and fit the message exactly");
      }
      const bool has_buffer = transfer.fit <= Transfer::Fit::kAtMost;
      if (!has_buffer && transfers.size() > 1) refuse("every receive of a batch needs a buffer");
    }
    if (transfer.peer != kAnySource || transfer.direction == Transfer::Direction::kSend) {
      check_rank(transfer.peer, size, "peer");
    } else if (device != kHostMemory) {
      refuse("a receive into a GPU buffer must name its source");
    }
  }
}

}  // namespace accl::runtime
