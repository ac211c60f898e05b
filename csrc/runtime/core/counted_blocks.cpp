#include "runtime/core/counted_blocks.h"

#include <algorithm>
#include <atomic>
#include <memory>

#include "base/error.h"
#include "runtime/core/operation.h"

namespace accl::runtime {

using cuda::BadCounts;

CountedBlocks::CountedBlocks(const Counted& input, const Counted& output, std::size_t row,
                             int ranks)
    : input_(input), output_(output), row_(row), ranks_(ranks) {
  constexpr ErrorCode kCode = ErrorCode::kInvalidArgument;
  for (const auto& [role, side] : {std::pair("input", input), {"output", output}}) {
    if (row == 0 || side.data.count % row != 0)
      fail(kCode, "the ", role, "'s ", side.data.count, " elements are not rows of ", row);
    if (side.counts.type != DataType::kInt32 && side.counts.type != DataType::kInt64)
      fail(kCode, "the counts must be int32 or int64, not ", name_of(side.counts.type));
    if (side.counts.count != ranks_)
      fail(kCode, "the ", role, " has ", side.counts.count, " counts for ", ranks, " ranks");
    if (side.counts.device != side.data.device)
      fail(kCode, "the ", role, " and its counts must be on one device");
    if (reinterpret_cast<std::uintptr_t>(side.counts.data) % size_of(side.counts.type) != 0)
      fail(kCode, "the ", role, "'s counts are not aligned");
  }
}

std::string CountedBlocks::explain(const cuda::Refusal& refusal) const {
  if (refusal.reason == BadCounts::kNegative) return "a count is negative";
  const bool sends = refusal.reason == BadCounts::kPastInput;
  return concat(refusal.rows, refusal.rows >= cuda::kMostCount ? " or more" : "",
                " rows are to be ",
                sends ? "sent, but the input has " : "received, but the output has ",
                (sends ? input_ : output_).data.count / row_);
}

std::vector<Buffer> CountedBlocks::cut(const Counted& side, BadCounts if_too_many) const {
  std::vector<std::size_t> counts;
  std::size_t rows = 0;
  for (std::size_t rank = 0; rank < ranks_; ++rank) {
    const std::int64_t count = side.counts.type == DataType::kInt64
                                   ? static_cast<const std::int64_t*>(side.counts.data)[rank]
                                   : static_cast<const std::int32_t*>(side.counts.data)[rank];
    if (count < 0) fail(ErrorCode::kInvalidArgument, explain({.reason = BadCounts::kNegative}));
    rows += counts.emplace_back(std::min(count, cuda::kMostCount));
  }
  if (rows > side.data.count / row_)
    fail(ErrorCode::kInvalidArgument, explain({if_too_many, rows}));
  std::vector<Buffer> blocks;
  blocks.reserve(ranks_);
  auto* next = static_cast<std::byte*>(side.data.data);
  for (const std::size_t count : counts)
    next += blocks.emplace_back(Buffer{next, count * row_, side.data.type}).bytes();
  return blocks;
}

std::vector<Buffer> CountedBlocks::input_blocks() const {
  return cut(input_, BadCounts::kPastInput);
}

std::vector<Buffer> CountedBlocks::output_blocks() const {
  return cut(output_, BadCounts::kPastOutput);
}

// Until the counts are known, equal blocks stand in for the records and statistics.
Call CountedBlocks::make_call() const {
  return {
      .signature = {.count = row_, .collective = Collective::kAllToAll, .type = input_.data.type},
      .input = {input_.data.data, input_.data.bytes() / ranks_},
      .output = {output_.data.data, output_.data.bytes() / ranks_},
      .block_bytes = std::max(input_.data.bytes(), output_.data.bytes()),
      .counted = std::make_shared<CountedBlocks>(*this),
      .device = input_.data.device};
}

std::size_t CountedBlocks::report_bytes() const {
  return sizeof(cuda::Refusal) + (2 * ranks_ * sizeof(cuda::ListedBlock));
}

cuda::CutArguments CountedBlocks::report_to(std::span<std::byte> report, std::uint64_t address) {
  report_ = reinterpret_cast<cuda::Refusal*>(report.data());
  const auto side_of = [&](const Counted& side, std::size_t first_block) {
    return cuda::CutSide{
        .address = reinterpret_cast<std::uint64_t>(side.data.data),
        .rows = side.data.count / row_,
        .counts = reinterpret_cast<std::uint64_t>(side.counts.data),
        .list = address + sizeof(cuda::Refusal) + (first_block * sizeof(cuda::ListedBlock))};
  };
  return {.input = side_of(input_, 0),
          .output = side_of(output_, ranks_),
          .row_bytes = row_ * size_of(input_.data.type),
          .refusal = address,
          .ranks = static_cast<std::uint32_t>(ranks_),
          .has_long_counts = input_.counts.type == DataType::kInt64};
}

bool CountedBlocks::is_refused() const {
  return std::atomic_ref(report_->reason).load(std::memory_order_acquire) != BadCounts::kNone;
}

// Too many rows may come from a sender that does not have them, whose own error should be the
// first.
void CountedBlocks::fail_when_due(const Membership& members, const Operation& operation) {
  constexpr auto kSendersTime = std::chrono::seconds(1);
  if (!refused_at_) refused_at_ = Clock::now();
  if (report_->reason == BadCounts::kPastOutput && Clock::now() - *refused_at_ < kSendersTime)
    return;
  fail_for({members.rank()}, ErrorCode::kInvalidArgument, members.place(operation.describe()), ": ",
           members.describe(members.rank()), " made a bad call (", explain(*report_), ")");
}

void CountedBlocks::give_blocks_to(Call& call) const {
  const std::span lists(reinterpret_cast<const cuda::ListedBlock*>(report_ + 1), 2 * ranks_);
  std::vector<Buffer> blocks(lists.size());
  std::ranges::transform(lists, blocks.begin(), [](const cuda::ListedBlock& block) {
    return Buffer{reinterpret_cast<void*>(block.address), block.bytes};
  });
  call.input = BlockList(std::span(blocks).first(ranks_));
  call.output = BlockList(std::span(blocks).last(ranks_));
}

}  // namespace accl::runtime
