#include "calls.h"

namespace accl::test {
namespace {

using enum Collective;

bool takes_blocks(Collective c) { return c == kReduceScatter || c == kScatter || c == kAllToAll; }
bool gives_blocks(Collective c) { return c == kAllGather || c == kGather || c == kAllToAll; }

}  // namespace

CheckedCall::CheckedCall(Rank& me, const CallShape& shape) : me_(me), shape_(shape) {
  const auto make = [&](bool blocks) {
    return &me.array(shape.count * (blocks ? me.size : 1), DataType::kInt32, shape.misalignment);
  };
  shape_.in_place &= takes_blocks(shape.collective) == gives_blocks(shape.collective);
  input_ = make(takes_blocks(shape.collective));
  output_ = shape_.in_place ? input_ : make(gives_blocks(shape.collective));
}

void CheckedCall::write_input(int round, CUstream stream) {
  input_->write(values_of(me_.rank, round), stream);
}

Work CheckedCall::enqueue(CUstream stream) const {
  Communicator& comm = *me_.comm;
  const Buffer in = input_->all();
  const Buffer out = output_->all();
  const CallOptions options{.stream = stream};
  switch (shape_.collective) {
    case kAllReduce:
      return comm.all_reduce(in, out, {}, options);
    case kAllGather:
      return comm.all_gather(in, {&out, 1}, options);
    case kReduceScatter:
      return comm.reduce_scatter({&in, 1}, out, {}, options);
    case kBroadcast:
      return comm.broadcast(in, out, shape_.root, options);
    case kReduce:
      return comm.reduce(in, out, shape_.root, {}, options);
    case kGather:
      return comm.gather(in, {&out, 1}, shape_.root, options);
    case kScatter:
      return comm.scatter({&in, 1}, out, shape_.root, options);
    default:
      return comm.all_to_all({&in, 1}, {&out, 1}, options);
  }
}

void CheckedCall::check(int round) const {
  const Collective collective = shape_.collective;
  if ((collective == kReduce || collective == kGather) && me_.rank != shape_.root) return;
  const std::size_t count = shape_.count;
  const std::size_t own = takes_blocks(collective) ? me_.rank * count : 0;
  std::vector<Values> sources;  // Of each block of the output.
  if (gives_blocks(collective)) {
    for (int rank = 0; rank < me_.size; ++rank) sources.push_back(values_of(rank, round));
  } else if (collective == kBroadcast || collective == kScatter) {
    sources.push_back(values_of(shape_.root, round));
  } else {
    sources.push_back(sums_of(me_.size, round));
  }
  output_->expect_values([&](std::size_t i) { return sources[i / count](own + (i % count)); },
                         text(name_of(collective), shape_.in_place ? " in place" : "",
                              " with root ", shape_.root, " in round ", round));
}

void run_and_check(Rank& me, std::span<CheckedCall> calls, int round) {
  for (CheckedCall& call : calls) call.write_input(round, me.stream);
  for (const CheckedCall& call : calls) call.enqueue(me.stream);
  for (const CheckedCall& call : calls) call.fetch_output(me.stream);
  me.comm->synchronize();
  me.await_stream();
  for (const CheckedCall& call : calls) call.check(round);
}

}  // namespace accl::test
