#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/hash.h>

#include <array>
#include <cstdint>

#include "arguments.h"
#include "backend.h"
#include "convert.h"

namespace accl::torch_adapter {
namespace {

// Every rank's `mine`, joined along the first dimension, where rank r has `rows[r]` rows.
at::Tensor gather_rows(Communicator& communicator, const at::Tensor& mine,
                       const std::vector<std::int64_t>& rows, const CallOptions& options) {
  std::vector<std::int64_t> shape = mine.sizes().vec();
  shape.front() = c10::sum_integers(rows);
  at::Tensor all = at::empty(shape, mine.options());
  std::vector<Buffer> blocks;
  for (const at::Tensor& block : all.split_with_sizes(rows)) blocks.push_back(to_buffer(block));
  communicator.all_to_all(std::vector(rows.size(), to_buffer(mine)), blocks, options).wait();
  return all;
}

// Every rank's number of entries. All ranks see the same headers, so all throw or none does.
std::vector<std::int64_t> gather_counts(Communicator& communicator, const at::Tensor& mine,
                                        const CallOptions& options) {
  const auto shape = static_cast<std::int64_t>(c10::get_hash(mine.sizes(), mine.sparse_dim()));
  std::array<std::int64_t, 2> header{mine._nnz(), shape};
  std::vector<decltype(header)> headers(communicator.size());
  const Buffer all{headers.data(), headers.size() * header.size(), DataType::kInt64};
  communicator.all_gather({header.data(), header.size(), DataType::kInt64}, {&all, 1}, options)
      .wait();
  std::vector<std::int64_t> counts;
  for (const auto& [count, their_shape] : headers) {
    if (their_shape != shape) {
      throw Error(
          ErrorCode::kMismatch,
          c10::str("sparse all_reduce in group \"", communicator.name(), "\": rank ",
                   communicator.global_ranks()[communicator.rank()], " passed shape ", mine.sizes(),
                   " with ", mine.sparse_dim(), " sparse dimensions, and rank ",
                   communicator.global_ranks()[counts.size()], " passed another"));
    }
    counts.push_back(count);
  }
  return counts;
}

// Gathers all ranks' entries and adds them up on each. The sizes of the later steps come from the
// first, so the call blocks even when it is asynchronous, and CUDA tensors go by way of the CPU.
void sum_sparse(Communicator& communicator, Call& call, const at::Tensor& tensor) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const at::Tensor mine = tensor.cpu().coalesce();
  const at::Tensor my_indices = mine._indices().t().contiguous();
  const at::Tensor my_values = mine._values().contiguous();
  call.note_in_place(tensor);
  const CallOptions blocking{.timeout = call.options().timeout};

  call.add(Work());  // From here on, it is too late to reject the call.
  const std::vector<std::int64_t> counts = gather_counts(communicator, mine, blocking);
  const at::Tensor indices = gather_rows(communicator, my_indices, counts, blocking);
  const at::Tensor values = gather_rows(communicator, my_values, counts, blocking);
  const at::Tensor sum =
      at::_sparse_coo_tensor_unsafe(indices.t(), values, mine.sizes(), mine.options()).coalesce();
  tensor.copy_(sum.to(tensor.device()));
  call.use(tensor._values());
}

}  // namespace

WorkPtr Backend::allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  const auto type = c10d::OpType::_ALLREDUCE_SPARSE;
  return run(Collective::kAllReduce, type, opts, tensors, [&](Call& call) {
    TORCH_CHECK(only(tensors).is_sparse(), "expected a sparse (COO) tensor");
    TORCH_CHECK(opts.reduceOp.op_ == c10d::ReduceOp::SUM, "sparse tensors can only be summed");
    sum_sparse(communicator(), call, tensors.front());
  });
}

}  // namespace accl::torch_adapter
