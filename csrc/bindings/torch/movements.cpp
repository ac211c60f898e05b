#include <cstddef>
#include <span>
#include <utility>

#include "arguments.h"
#include "backend.h"
#include "overlap.h"

namespace accl::torch_adapter {
namespace {

using c10d::OpType;

// An all-gather into a list of tensors, whose sizes may differ.
class ListGather {
 public:
  // `blocks` are the buffers of `outputs`, and `written` is all that the call writes.
  ListGather(Call& call, const Tensors& outputs, std::vector<Buffer> blocks, const Extents& written,
             const at::Tensor& input, int rank)
      : blocks_(std::move(blocks)) {
    for (const at::Tensor& output : outputs) check_same_type(output, input);
    check_blocks(outputs[rank], input, 1, "output for this rank");
    // All-to-all does not let an input that goes to every rank be one of its outputs.
    const Extent in_place = are_even(blocks_) ? Extent::of(outputs[rank]) : Extent();
    input_ = call.input(input, written.clashes(Extent::of(input), in_place));
  }

  Work start(Communicator& communicator, const CallOptions& options) const {
    if (are_even(blocks_)) return communicator.all_gather(input_, blocks_, options);
    return communicator.all_to_all(std::vector(blocks_.size(), input_), blocks_, options);
  }

 private:
  std::vector<Buffer> blocks_;
  Buffer input_;
};

// Cuts `whole`, the buffer of `tensor`, along the first dimension: evenly if there are no `splits`.
std::vector<Buffer> split_rows(const Buffer& whole, const at::Tensor& tensor,
                               std::vector<std::int64_t> splits, int size, const char* what) {
  TORCH_CHECK(tensor.dim() > 0, "the ", what, " has no dimension to split");
  const std::int64_t rows = tensor.size(0);
  if (splits.empty()) {
    TORCH_CHECK(rows % size == 0, "the ", what, " has ", rows, " rows, which do not divide among ",
                size, " ranks; pass split sizes");
    splits.assign(size, rows / size);
  }
  TORCH_CHECK(std::ssize(splits) == size, "there are ", splits.size(), " ", what,
              " split sizes, but the group has ", size, " ranks");
  const std::size_t row_count = rows == 0 ? 0 : whole.count / rows;
  std::vector<Buffer> blocks;
  blocks.reserve(size);
  std::int64_t used = 0;
  const auto check_sum = [&](bool fits) {
    TORCH_CHECK(fits, "the ", what, " split sizes ", c10::IntArrayRef(splits),
                " must be at least 0 and add up to its ", rows, " rows");
  };
  for (const std::int64_t split : splits) {
    check_sum(split >= 0 && split <= rows - used);
    Buffer& block = blocks.emplace_back(whole);
    block.data = static_cast<std::byte*>(whole.data) + used * row_count * size_of(whole.type);
    block.count = split * row_count;
    used += split;
  }
  check_sum(used == rows);
  return blocks;
}

}  // namespace

WorkPtr Backend::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return run(Collective::kBroadcast, OpType::BROADCAST, opts, tensors, [&](Call& call) {
    call.moves_only();
    const int root = checked_root(opts.rootRank, size_);
    const Buffer buffer = rank_ == root ? call.input(only(tensors)) : call.output(only(tensors));
    call.add(communicator().broadcast(buffer, buffer, root, call.options()));
  });
}

WorkPtr Backend::allgather(TensorLists& outputs, Tensors& inputs,
                           const c10d::AllgatherOptions& opts) {
  return run(Collective::kAllGather, OpType::ALLGATHER, opts, flattened(outputs), [&](Call& call) {
    call.moves_only();
    const Tensors& list = one_per_rank(only(outputs), size_, "output");
    const ListGather gather(call, list, call.outputs(list), Extents(list), only(inputs), rank_);
    call.add(gather.start(communicator(), call.options()));
  });
}

// outputs[r][i] receives rank r's inputs[i].
WorkPtr Backend::allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                                     const c10d::AllgatherOptions& opts) {
  const auto type = OpType::ALLGATHER_COALESCED;
  const Tensors all = flattened(outputs);
  return run(Collective::kAllGather, type, opts, all, [&](Call& call) {
    call.moves_only();
    for (const Tensors& list : one_per_rank(outputs, size_, "output")) check_pairs(list, inputs);
    const std::vector<Buffer> buffers = call.outputs(all);
    const Extents written(all);
    std::vector<ListGather> gathers;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      Tensors column;
      std::vector<Buffer> blocks;
      for (std::size_t place = i; place < all.size(); place += inputs.size()) {
        column.push_back(all[place]);
        blocks.push_back(buffers[place]);
      }
      gathers.emplace_back(call, column, std::move(blocks), written, inputs[i], rank_);
    }
    for (const ListGather& gather : gathers) call.add(gather.start(communicator(), call.options()));
  });
}

WorkPtr Backend::all_gather_single(at::Tensor& output, at::Tensor& input,
                                   const c10d::AllgatherOptions& opts) {
  return run(Collective::kAllGather, OpType::_ALLGATHER_BASE, opts, {output}, [&](Call& call) {
    check_same_type(output, input);
    check_blocks(output, input, size_, "output");
    call.moves_only();
    const Extent written = Extent::of(output);
    const bool separate = written.clashes(Extent::of(input), written.block(rank_, size_));
    if (!separate) call.may_overlap(input, output);
    const Buffer block = call.input(input, separate);
    const Buffer whole = call.output(output);
    call.add(communicator().all_gather(block, {&whole, 1}, call.options()));
  });
}

WorkPtr Backend::all_gather_single_coalesced(Tensors& outputs, Tensors& inputs,
                                             const c10d::AllgatherOptions& opts) {
  return run(Collective::kAllGather, OpType::COALESCED, opts, outputs, [&](Call& call) {
    check_pairs(outputs, inputs);
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      check_same_type(outputs[i], inputs[i]);
      check_blocks(outputs[i], inputs[i], size_, "output");
    }
    call.moves_only();
    const Extents written(outputs);
    std::vector<Buffer> blocks;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      const Extent in_place = Extent::of(outputs[i]).block(rank_, size_);
      blocks.push_back(call.input(inputs[i], written.clashes(Extent::of(inputs[i]), in_place)));
    }
    const std::vector<Buffer> wholes = call.outputs(outputs);
    communicator().fuse([&] {
      for (std::size_t i = 0; i < blocks.size(); ++i)
        call.add(communicator().all_gather(blocks[i], {&wholes[i], 1}, call.options()));
    });
  });
}

WorkPtr Backend::gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& opts) {
  // A CUDA future takes its device from its tensors, so it cannot be left with none.
  const Tensors results = rank_ == opts.rootRank ? flattened(outputs) : inputs;
  return run(Collective::kGather, OpType::GATHER, opts, results, [&](Call& call) {
    call.moves_only();
    const int root = checked_root(opts.rootRank, size_);
    const at::Tensor& own = only(inputs);
    std::vector<Buffer> blocks;
    bool separate = false;
    if (rank_ == root) {
      const Tensors& list = one_per_rank(only(outputs), size_, "output");
      for (const at::Tensor& output : list) check_same_type(output, own);
      blocks = call.outputs(list);
      separate = Extents(list).clashes(Extent::of(own), Extent::of(list[rank_]));
    }
    const Buffer input = call.input(own, separate);
    call.add(communicator().gather(input, blocks, root, call.options()));
  });
}

WorkPtr Backend::gather_single(at::Tensor& output, at::Tensor& input,
                               const c10d::GatherOptions& opts) {
  const Tensors results = {rank_ == opts.rootRank ? output : input};
  return run(Collective::kGather, OpType::GATHER, opts, results, [&](Call& call) {
    call.moves_only();
    const int root = checked_root(opts.rootRank, size_);
    std::vector<Buffer> whole;
    bool separate = false;
    if (rank_ == root) {
      check_same_type(output, input);
      check_blocks(output, input, size_, "output");
      const Extent written = Extent::of(output);
      separate = written.clashes(Extent::of(input), written.block(rank_, size_));
      whole.push_back(call.output(output));
    }
    const Buffer block = call.input(input, separate);
    call.add(communicator().gather(block, whole, root, call.options()));
  });
}

WorkPtr Backend::scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& opts) {
  return run(Collective::kScatter, OpType::SCATTER, opts, outputs, [&](Call& call) {
    call.moves_only();
    const int root = checked_root(opts.rootRank, size_);
    const at::Tensor& own = only(outputs);
    std::vector<Buffer> blocks;
    bool separate = false;
    if (rank_ == root) {
      const Tensors& list = one_per_rank(only(inputs), size_, "input");
      for (const at::Tensor& input : list) check_same_type(own, input);
      blocks = call.inputs(list);
      separate = clashes_with_blocks(own, list, rank_);
    }
    const Buffer output = call.output(own, separate);
    call.add(communicator().scatter(blocks, output, root, call.options()));
  });
}

WorkPtr Backend::alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& opts) {
  return run(Collective::kAllToAll, OpType::ALLTOALL, opts, outputs, [&](Call& call) {
    call.moves_only();
    one_per_rank(inputs, size_, "input");
    const Extents written(one_per_rank(outputs, size_, "output"));
    std::vector<Buffer> sent;
    for (int peer = 0; peer < size_; ++peer) {
      check_same_type(outputs[peer], inputs[0]);
      check_same_type(outputs[0], inputs[peer]);
      const bool separate = written.clashes(Extent::of(inputs[peer]), Extent::of(outputs[peer]));
      sent.push_back(call.input(inputs[peer], separate));
    }
    const std::vector<Buffer> received = call.outputs(outputs);
    call.add(communicator().all_to_all(sent, received, call.options()));
  });
}

WorkPtr Backend::all_to_all_single(at::Tensor& output, at::Tensor& input,
                                   std::vector<std::int64_t>& output_splits,
                                   std::vector<std::int64_t>& input_splits,
                                   const c10d::AllToAllOptions& opts) {
  return run(Collective::kAllToAll, OpType::ALLTOALL_BASE, opts, {output}, [&](Call& call) {
    check_same_type(output, input);
    call.note_splits(input_splits, output_splits);
    call.moves_only();
    const Extent written = Extent::of(output);
    const Extent in_place = input_splits == output_splits ? written : Extent();
    const Buffer whole = call.input(input, written.clashes(Extent::of(input), in_place));
    const auto sent = split_rows(whole, input, input_splits, size_, "input");
    const auto received = split_rows(call.output(output), output, output_splits, size_, "output");
    call.add(communicator().all_to_all(sent, received, call.options()));
  });
}

WorkPtr Backend::all_to_all_counted(const at::Tensor& output, const at::Tensor& input,
                                    const at::Tensor& output_counts, const at::Tensor& input_counts,
                                    bool async) {
  c10d::AllToAllOptions opts;
  opts.asyncOp = async;
  const Tensors results{output, output_counts};
  return run(Collective::kAllToAll, OpType::ALLTOALL_BASE, opts, results, [&](Call& call) {
    check_same_type(output, input);
    TORCH_CHECK(
        output.dim() != 0 && input.dim() != 0 && output.sizes().slice(1) == input.sizes().slice(1),
        "the input and the output must have rows of one shape, but they are ", input.sizes(),
        " and ", output.sizes());
    const Counted sent{call.input(input), call.input(input_counts)};
    // In place, since its last rows are kept.
    const Counted received{call.in_place(output).output, call.output(output_counts)};
    TORCH_CHECK(received.data.count != 0, "the output has no elements");
    const std::size_t row = received.data.count / output.size(0);
    call.add(communicator().all_to_all_counted(sent, received, row, call.options()));
  });
}

}  // namespace accl::torch_adapter
