#include "profiling.h"

#include <torch/csrc/profiler/orchestration/observer.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>
#include <tuple>
#include <utility>

#include "callback_pool.h"

namespace accl::torch_adapter {
namespace {

using Subject = ProfiledCall::Subject;

std::string title_of(const Subject& subject) {
  if (subject.collective) return "accl:" + std::string(name_of(*subject.collective));
  if (subject.type == c10d::OpType::COALESCED) return "accl:coalesced";
  if (subject.type == c10d::OpType::RECVANYSOURCE) return "accl:recvAnySource";
  return subject.type == c10d::OpType::SEND ? "accl:send" : "accl:recv";
}

// What torch's NCCL backend gives as the "Collective name".
std::string nccl_name_of(const Subject& subject) {
  switch (subject.type) {
    case c10d::OpType::ALLREDUCE:
    case c10d::OpType::_ALLREDUCE_SPARSE:
      return "allreduce";
    case c10d::OpType::ALLREDUCE_COALESCED:
      return "allreduce_coalesced";
    case c10d::OpType::_ALLGATHER_BASE:
      return "_allgather_base";
    case c10d::OpType::_REDUCE_SCATTER_BASE:
      return "_reduce_scatter_base";
    case c10d::OpType::ALLTOALL_BASE:
      return "all_to_allv";
    case c10d::OpType::RECVANYSOURCE:
      return "recv";
    default:
      break;
  }
  if (subject.type == c10d::OpType::COALESCED && subject.collective) {
    return subject.collective == Collective::kAllGather ? "allgather_into_tensor_coalesced"
                                                        : "reduce_scatter_tensor_coalesced";
  }
  return title_of(subject).substr(std::string_view("accl:").size());
}

// The first global rank and the step to the next, or -1 for both if they are not evenly spaced.
std::pair<int, int> progression_of(const std::vector<std::uint64_t>& ranks) {
  if (ranks.empty()) return {0, 1};
  const auto step = [&](std::size_t to) { return static_cast<int>(ranks[to] - ranks[to - 1]); };
  for (std::size_t index = 2; index < ranks.size(); ++index) {
    if (step(index) != step(1)) return {-1, -1};
  }
  return {static_cast<int>(ranks.front()), ranks.size() == 1 ? 0 : step(1)};
}

std::int64_t elements_in(const Tensors& tensors) {
  std::int64_t elements = 0;
  for (const at::Tensor& tensor : tensors) elements += tensor.numel();
  return elements;
}

// Later versions of torch have two more fields.
template <typename Info>
void complete_parameters(Info& info, std::vector<c10::IValue>& arguments, std::int64_t number,
                         bool is_transfer) {
  if constexpr (requires { info.setSequenceInfo(number, is_transfer); }) {
    info.setSequenceInfo(number, is_transfer);
  }
  if constexpr (requires { info.isAsynchronizedOp(); }) {
    arguments.emplace_back(info.isAsynchronizedOp());
  }
}

// A profiler that has stopped has freed its events, and has no public way to say so.
template <typename State>
struct ProfilerProbe : State {
  static bool has_stopped() {
    if constexpr (requires { (*State::get(false)).*(&ProfilerProbe::handle_) == 0; }) {
      const auto state = State::get(/*global=*/false);
      return state && (*state).*(&ProfilerProbe::handle_) == 0;
    }
    return false;
  }
};

}  // namespace

// An event that any thread may end.
class ProfiledCall::Span {
 public:
  Span(const std::string& title, const Tensors& tensors) {
    if (!record_->isActive()) return;
    const std::vector<c10::IValue> arguments(tensors.begin(), tensors.end());
    record_->_setAsync();
    record_->before(title, &arguments);
  }

  void end() {
    const std::lock_guard lock(mutex_);
    if (!record_) return;
    const c10::DebugInfoGuard as_caller(profiler_);
    if (ProfilerProbe<torch::profiler::impl::ProfilerStateBase>::has_stopped()) {
      std::ignore = record_.release();  // Destroying it would write to its event.
    }
    record_.reset();
  }

  // Not for the thread that moves data: the profiler's destructor may wait for the GIL.
  void let_go() {
    end();
    const std::lock_guard lock(mutex_);
    profiler_.reset();
  }

 private:
  std::mutex mutex_;
  std::shared_ptr<c10::ThreadLocalDebugInfo> profiler_ = c10::ThreadLocalDebugInfo::current();
  std::unique_ptr<at::RecordFunction> record_ =
      std::make_unique<at::RecordFunction>(at::RecordScope::USER_SCOPE);
};

ProfiledCall::ProfiledCall(const Subject& subject) : subject_(subject) {}

ProfiledCall::~ProfiledCall() {
  if (span_) span_->end();
}

void ProfiledCall::begin() {
  if (std::exchange(begun_, true)) return;
  // Torch counts such a tensor on both sides, whichever way it goes on this rank.
  const bool has_one_tensor = !subject_.collective ||
                              subject_.collective == Collective::kBroadcast ||
                              subject_.collective == Collective::kReduce;
  if (has_one_tensor && inputs.empty()) inputs = outputs;
  if (has_one_tensor && outputs.empty()) outputs = inputs;
  if (parameters_.isActive()) record_parameters();
  span_ = std::make_shared<Span>(title_of(subject_), inputs);
}

void ProfiledCall::record_parameters() {
  const c10d::Backend& backend = subject_.backend;
  const std::tuple group(backend.getGroupUid(), backend.getGroupDesc());
  const std::string name = nccl_name_of(subject_);
  const auto [first, step] = progression_of(subject_.global_ranks);
  const auto number = static_cast<std::int64_t>(subject_.number);
  const bool is_transfer = !subject_.collective;
  const Tensors& typed = inputs.empty() ? outputs : inputs;

  const auto info = std::make_shared<torch::ParamCommsDebugInfo>(
      group, static_cast<int>(subject_.rank), std::string(name), elements_in(inputs),
      elements_in(outputs), typed.empty() ? at::kByte : typed.front().scalar_type(), input_splits,
      output_splits, first, step, backend.getSize());
  arguments_ = {inputs,        std::tuple(number, is_transfer),
                group,         subject_.rank,
                name,          input_splits,
                output_splits, first,
                step,          backend.getSize()};
  complete_parameters(*info, arguments_, number, is_transfer);
  info_.emplace(c10::DebugInfoKind::PARAM_COMMS_INFO, info);
  parameters_.before(at::kParamCommsCallName, &arguments_);
  if (parameters_.needsOutputs()) parameters_.setOutputs(std::vector<c10::IValue>{outputs});
}

void ProfiledCall::extend_over(const std::vector<Work>& works) {
  if (!span_ || all_done(works)) return;
  works.back().then([span = span_](const std::exception_ptr&) { span->end(); });
  CallbackPool::instance().run_after(works, [span = std::move(span_)] { span->let_go(); });
}

}  // namespace accl::torch_adapter
