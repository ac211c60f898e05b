#include <span>

#include "arguments.h"
#include "backend.h"
#include "gradient_group.h"
#include "overlap.h"

namespace accl::torch_adapter {

using c10d::OpType;

WorkPtr Backend::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (tensors.size() == 1 && tensors.front().is_sparse()) return allreduce_sparse(tensors, opts);
  return run(Collective::kAllReduce, OpType::ALLREDUCE, opts, tensors, [&](Call& call) {
    if (opts.reduceOp != c10d::ReduceOp::PREMUL_SUM) call.may_overlap(only(tensors), only(tensors));
    Reduction reduction = call.reduction(opts.reduceOp, only(tensors));
    compress_if_asked(reduction);
    const auto [input, output] = call.in_place(tensors.front());
    call.add(communicator().all_reduce(input, output, reduction, call.options()));
  });
}

WorkPtr Backend::allreduce_coalesced(Tensors& tensors,
                                     const c10d::AllreduceCoalescedOptions& opts) {
  return run(Collective::kAllReduce, OpType::ALLREDUCE_COALESCED, opts, tensors, [&](Call& call) {
    std::vector<std::pair<Reduction, Call::InPlace>> parts;
    const bool separate = Extents(tensors).overlap_each_other();
    for (const at::Tensor& tensor : tensors) {
      const Reduction reduction = call.reduction(opts.reduceOp, tensor);
      parts.emplace_back(reduction, call.in_place(tensor, separate));
    }
    communicator().fuse([&] {
      for (const auto& [reduction, part] : parts)
        call.add(communicator().all_reduce(part.input, part.output, reduction, call.options()));
    });
  });
}

WorkPtr Backend::reduce(Tensors& tensors, const c10d::ReduceOptions& opts) {
  return run(Collective::kReduce, OpType::REDUCE, opts, tensors, [&](Call& call) {
    const int root = checked_root(opts.rootRank, size_);
    const Reduction reduction = call.reduction(opts.reduceOp, only(tensors));
    Call::InPlace buffers;
    if (rank_ == root) {
      buffers = call.in_place(tensors.front());
    } else {
      buffers.input = buffers.output = call.input(tensors.front());
    }
    call.add(communicator().reduce(buffers.input, buffers.output, root, reduction, call.options()));
  });
}

WorkPtr Backend::reduce_scatter(Tensors& outputs, TensorLists& inputs,
                                const c10d::ReduceScatterOptions& opts) {
  return run(Collective::kReduceScatter, OpType::REDUCE_SCATTER, opts, outputs, [&](Call& call) {
    const at::Tensor& result = only(outputs);
    const Tensors& list = one_per_rank(only(inputs), size_, "input");
    const Reduction reduction = call.reduction(opts.reduceOp, result);
    const std::vector<Buffer> blocks = call.inputs(list);
    for (const at::Tensor& block : list) check_same_type(result, block);
    check_blocks(result, list[rank_], 1, "output");
    if (are_even(blocks)) {
      const Buffer output = call.output(result, clashes_with_blocks(result, list, rank_));
      return call.add(communicator().reduce_scatter(blocks, output, reduction, call.options()));
    }
    // One reduce for each block. An early one must not overwrite the input of a later one.
    const Buffer output = call.output(result, Extents(list).clashes(Extent::of(result)));
    for (int root = 0; root < size_; ++root) {
      const Buffer& block = blocks[root];
      call.add(communicator().reduce(block, root == rank_ ? output : block, root, reduction,
                                     call.options()));
    }
  });
}

WorkPtr Backend::reduce_scatter_single(at::Tensor& output, at::Tensor& input,
                                       const c10d::ReduceScatterOptions& opts) {
  const auto type = OpType::_REDUCE_SCATTER_BASE;
  return run(Collective::kReduceScatter, type, opts, {output}, [&](Call& call) {
    Reduction reduction = call.reduction(opts.reduceOp, input);
    compress_if_asked(reduction);
    check_same_type(output, input);
    check_blocks(input, output, size_, "input");
    const Extent read = Extent::of(input);
    const bool separate = read.clashes(Extent::of(output), read.block(rank_, size_));
    if (!separate && opts.reduceOp != c10d::ReduceOp::PREMUL_SUM) call.may_overlap(input, output);
    const Buffer whole = call.input(input);
    const Buffer block = call.output(output, separate);
    call.add(communicator().reduce_scatter({&whole, 1}, block, reduction, call.options()));
  });
}

WorkPtr Backend::reduce_scatter_single_coalesced(Tensors& outputs, Tensors& inputs,
                                                 const c10d::ReduceScatterOptions& opts) {
  return run(Collective::kReduceScatter, OpType::COALESCED, opts, outputs, [&](Call& call) {
    check_pairs(outputs, inputs);
    struct Part {
      Reduction reduction;
      Buffer whole;
      Buffer block;
    };
    const Extents read(inputs);
    const bool all_separate = read.overlap_each_other() || Extents(outputs).overlap_each_other();
    std::vector<Part> parts;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      check_same_type(outputs[i], inputs[i]);
      check_blocks(inputs[i], outputs[i], size_, "input");
      const Extent in_place = Extent::of(inputs[i]).block(rank_, size_);
      const bool separate = all_separate || read.clashes(Extent::of(outputs[i]), in_place);
      parts.push_back({call.reduction(opts.reduceOp, inputs[i]), call.input(inputs[i]),
                       call.output(outputs[i], separate)});
    }
    communicator().fuse([&] {
      for (const auto& [reduction, whole, block] : parts)
        call.add(communicator().reduce_scatter({&whole, 1}, block, reduction, call.options()));
    });
  });
}

}  // namespace accl::torch_adapter
