#include "gradient_group.h"

#include <c10/util/ScopeExit.h>

#include <utility>

namespace accl::torch_adapter {
namespace {

thread_local Compression gradient_compression = Compression::kNone;
thread_local std::shared_ptr<ErrorFeedback> gradient_feedback;

}  // namespace

void ask_for_compression(Compression compression, std::shared_ptr<ErrorFeedback> feedback) {
  gradient_compression = compression;
  gradient_feedback = std::move(feedback);
}

void compress_if_asked(Reduction& reduction) {
  reduction.compression = gradient_compression;
  reduction.feedback = gradient_feedback;
}

GradientGroup::GradientGroup(c10::intrusive_ptr<c10d::ProcessGroup> group, Compression compression)
    : c10d::ProcessGroup(group->getRank(), group->getSize()),
      group_(std::move(group)),
      compression_(compression) {}

WorkPtr GradientGroup::allreduce(Tensors& tensors, const c10d::AllreduceOptions& opts) {
  const auto restore = c10::make_scope_exit([] { ask_for_compression(Compression::kNone); });
  if (tensors.front().scalar_type() == at::kFloat) ask_for_compression(compression_);
  return group_->allreduce(tensors, opts);
}

WorkPtr GradientGroup::broadcast(Tensors& tensors, const c10d::BroadcastOptions& opts) {
  return group_->broadcast(tensors, opts);
}

}  // namespace accl::torch_adapter
