#include "lazy_views.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <algorithm>
#include <span>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "backend.h"

namespace accl::torch_adapter {
namespace {

bool goes_to_accl(std::span<const c10::IValue> arguments, c10::DispatchKeySet keys) {
  const auto group = std::ranges::find_if(arguments, [](const c10::IValue& value) {
    return value.isObject() &&
           *value.type() == *c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>();
  });
  if (group == arguments.end()) return false;
  const bool on_cuda = keys.has(c10::DispatchKey::CUDA);
  if (!on_cuda && !keys.has(c10::DispatchKey::CPU)) return false;
  return group->toCustomClass<c10d::ProcessGroup>()
             ->getBackend(on_cuda ? c10::kCUDA : c10::kCPU)
             ->getBackendName() == kBackendName;
}

// Other backends read a tensor's memory as it is, so they get what torch would have given them.
void resolve_lazy_views(c10::IValue& value) {
  const auto resolved = [](const at::Tensor& view) { return view.resolve_conj().resolve_neg(); };
  if (value.isTensor()) {
    value = resolved(value.toTensor());
  } else if (value.isTensorList()) {
    Tensors tensors = value.toTensorVector();
    std::ranges::transform(tensors, tensors.begin(), resolved);
    value = tensors;
  }
}

void dispatch_lazy_views(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                         torch::jit::Stack* stack) {
  const std::span arguments = std::span(*stack).last(op.schema().arguments().size());
  if (!goes_to_accl(arguments, keys)) std::ranges::for_each(arguments, resolve_lazy_views);
  const c10::DispatchKeySet lazy{c10::DispatchKey::Negative, c10::DispatchKey::Conjugate};
  op.redispatchBoxed(keys - lazy, stack);
}

// The functional collectives that write to an argument, or wait for such a write. They end in the
// c10d operators.
bool needs_the_very_tensor(const c10::OperatorName& name) {
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  return op && (op->schema().is_mutable() || name.name.ends_with("::wait_tensor"));
}

}  // namespace

void pass_lazy_views_through() {
  const std::vector<c10::OperatorName> names = c10::Dispatcher::singleton().getAllOpNames();
  for (const auto key : {c10::DispatchKey::Negative, c10::DispatchKey::Conjugate}) {
    // Never destroyed, which would undo the registrations.
    auto* plain = new torch::Library(torch::Library::IMPL, "c10d", key, __FILE__, __LINE__);
    auto* functional =
        new torch::Library(torch::Library::IMPL, "_c10d_functional", key, __FILE__, __LINE__);
    for (const c10::OperatorName& name : names) {
      const std::string full = c10::toString(name);
      if (full.starts_with("c10d::")) {
        plain->impl(full.c_str(), torch::CppFunction::makeFromBoxedFunction<dispatch_lazy_views>());
      } else if (full.starts_with("_c10d_functional::") && needs_the_very_tensor(name)) {
        functional->impl(full.c_str(), torch::CppFunction::makeFallthrough());
      }
    }
  }
}

}  // namespace accl::torch_adapter
