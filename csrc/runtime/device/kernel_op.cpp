#include "runtime/device/kernel_op.h"

#include <algorithm>
#include <utility>

#include "runtime/core/counted_blocks.h"

namespace accl::runtime {

KernelOp::KernelOp(ExecContext& context, cuda::KernelLog log, Call call, std::uint32_t rounds,
                   bool awaits_kernel)
    : Operation(call.timeout),
      context_(context),
      log_(log),
      call_(std::move(call)),
      rounds_(rounds),
      awaits_kernel_(awaits_kernel) {}

std::string KernelOp::describe() const {
  return describe_call(call_.signature, MemoryType::kDevice, number);
}

bool KernelOp::has_retired(int rank) const {
  return context_.segment.flags(rank, MemoryType::kDevice).retired.reached(number + 1, 0);
}

std::vector<int> KernelOp::needed() const {
  std::vector<int> ranks;
  for (const int rank : context_.members.local_ranks()) {
    if (agreement_ && !has_retired(rank)) ranks.push_back(rank);
  }
  return ranks;
}

Awaited KernelOp::awaited() const {
  if (!agreement_->reached() || pipe->released() == run_) return agreement_->awaited();
  for (const int rank : context_.members.local_ranks()) {
    if (!has_run(rank)) return {rank};
  }
  return {};
}

// In an all_to_all, a rank with less to move has fewer rounds.
bool KernelOp::has_run(int rank) const {
  return context_.segment.flags(rank, MemoryType::kDevice).signals[0].reached(number, run_) ||
         has_retired(rank);
}

bool KernelOp::advance_rounds() {
  const std::uint32_t before = run_ + pipe->released();
  if (run_ == pipe->released() && pipe->copied_out() > run_) {
    context_.segment.flags(context_.members.rank(), MemoryType::kDevice)
        .signals[0]
        .set(number, ++run_);
  }
  const auto is_done = [&](int rank) { return has_run(rank); };
  // A neighbour that has failed may have put its slots to another use under us.
  if (pipe->released() < run_ && agreement_->agreed() &&
      std::ranges::all_of(context_.members.local_ranks(), is_done) &&
      !context_.segment.neighbour_failed()) {
    pipe->release_next();
    pipe->free_up_to(run_ + 1);
  }
  finished = pipe->copied_in() == rounds_;
  return run_ + pipe->released() != before;
}

bool KernelOp::advance() {
  bool progressed = !agreement_;
  if (!agreement_) agreement_.emplace(context_, *this, Tally{call_.balance, 0}, false);
  // Once the stream is past this call, a refusal is a later one's.
  if (call_.counted && call_.counted->is_refused() &&
      (rounds_ == 0 ? !log_.front_has_ended() : pipe->released() == 0)) {
    call_.counted->fail_when_due(context_.members, *this);
    return progressed;
  }
  progressed |= agreement_->advance();
  if (rounds_ != 0) {
    progressed |= advance_rounds();
  } else {
    // A rank may exit as soon as its stream is done, before its CPU has posted a header. A kernel
    // ends only if its peers' greetings agreed.
    const bool has_ended = log_.front_has_ended();
    finished = agreement_->agreed() ? has_ended || !awaits_kernel_
                                    : has_ended && !context_.members.departures().empty();
  }
  if (finished)
    context_.segment.flags(context_.members.rank(), MemoryType::kDevice).retired.set(number + 1, 0);
  if (progressed || finished) context_.segment.ring_neighbours();
  return progressed || finished;
}

}  // namespace accl::runtime
