// What accl.torch needs from DDP's reducer, and torch does not offer to Python. It is a module of
// its own, so that a torch which breaks it still has the backend.

#include <pybind11/stl.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/utils/pybind.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/reducer.hpp>
#include <tuple>
#include <utility>
#include <vector>

namespace accl::torch_adapter {
namespace {

using Layout = std::vector<std::vector<std::size_t>>;  // Each bucket's parameters, by index.

// Never made: a pointer to a protected member may be taken through a derived class.
class ReducerAccess : c10d::Reducer {
 public:
  static const std::vector<at::Tensor>& parameters(const Reducer& reducer) {
    return reducer.*(&ReducerAccess::params_);
  }

  // Also those of parameters that are frozen just now.
  static const auto& accumulators(const Reducer& reducer) {
    return reducer.*(&ReducerAccess::grad_accumulators_);
  }

  static std::vector<bool> sparse(const Reducer& reducer) {
    return reducer.*(&ReducerAccess::expect_sparse_gradients_);
  }

  // Only for a comm hook, under which the reducer is locked. Negative on a rank that has joined.
  static int divisor(const Reducer& reducer) { return reducer.*(&ReducerAccess::div_factor_); }

  // Also only for a comm hook. The index of the bucket that holds `buffer`, whether it is the last,
  // and its parameters. A rank that has joined passes other buffers, but with the right `index`.
  static auto identify(const Reducer& reducer, const at::Tensor& buffer, std::size_t index) {
    const auto& buckets = reducer.*(&ReducerAccess::buckets_);
    for (std::size_t other = 0; other < buckets.size(); ++other) {
      if (buckets[other].gradients.is_same(buffer)) index = other;
    }
    return std::tuple(index, index + 1 == buckets.size(), buckets.at(index).variable_indices);
  }

  static std::vector<at::Tensor> parameters_at(const Reducer& reducer,
                                               const std::vector<std::size_t>& places) {
    std::vector<at::Tensor> found;
    found.reserve(places.size());
    for (const std::size_t place : places) found.push_back(parameters(reducer).at(place));
    return found;
  }

  static Layout layout(Reducer& reducer) {
    const std::lock_guard lock(reducer.*(&ReducerAccess::mutex_));
    Layout layout;
    for (const auto& bucket : reducer.*(&ReducerAccess::buckets_)) {
      layout.push_back(bucket.variable_indices);
    }
    return layout;
  }

  static void set_layout(Reducer& reducer, Layout layout) {
    const std::lock_guard lock(reducer.*(&ReducerAccess::mutex_));
    reducer.initialize_buckets(std::move(layout));
  }

  // Whether DDP has put its buckets in the order in which gradients come, which it does once.
  static bool has_rebuilt(const Reducer& reducer) {
    return reducer.*(&ReducerAccess::has_rebuilt_bucket_);
  }

  static void forgo_rebuilding(Reducer& reducer) {
    const std::lock_guard lock(reducer.*(&ReducerAccess::mutex_));
    reducer.*(&ReducerAccess::has_rebuilt_bucket_) = true;
  }

  // Whether the last bucket has left, and the reducer has yet to collect the results.
  static bool is_finishing(Reducer& reducer) {
    const std::lock_guard lock(reducer.*(&ReducerAccess::mutex_));
    return reducer.*(&ReducerAccess::require_finalize_) &&
           reducer.*(&ReducerAccess::next_bucket_) == (reducer.*(&ReducerAccess::buckets_)).size();
  }
};

class AfterGradient final : public torch::autograd::FunctionPostHook {
 public:
  using Variables = torch::autograd::variable_list;

  explicit AfterGradient(std::function<void()> action) : action_(std::move(action)) {}

  Variables operator()(const Variables& outputs, const Variables& /*inputs*/) override {
    action_();
    return outputs;
  }

 private:
  const std::function<void()> action_;
};

// While it lives, calls `callback` at the end of each backward pass in which the reducer reduced
// its buckets, once the gradients are final. Every rank gets there at the same place among its
// collectives, which is not so of a forward pass: one rank may run those alone.
class StepWatch {
 public:
  StepWatch(const std::shared_ptr<c10d::Reducer>& reducer, py::function callback)
      : callback_(new py::function(std::move(callback)), [](const py::function* function) {
          const py::gil_scoped_acquire gil;
          delete function;
        }) {
    const auto call = [weak = std::weak_ptr(callback_)] {
      const py::gil_scoped_acquire gil;
      if (const auto function = weak.lock()) (*function)();
    };
    // The reducer's hook comes first, and on the last gradient queues its own callback.
    const auto check = [call, weak = std::weak_ptr(reducer)] {
      const auto watched = weak.lock();
      if (!watched || !ReducerAccess::is_finishing(*watched)) return;
      torch::autograd::Engine::get_default_engine().queue_callback(call);
    };
    for (const Node& node : ReducerAccess::accumulators(*reducer)) {
      if (!node) continue;
      hooks_.emplace_back(node, node->add_post_hook(std::make_unique<AfterGradient>(check)));
    }
  }
  StepWatch(const StepWatch&) = delete;
  StepWatch& operator=(const StepWatch&) = delete;
  ~StepWatch() {
    for (const auto& [node, key] : hooks_) node->del_post_hook(key);
  }

 private:
  // The kind of pointer differs between versions of torch.
  using Node = decltype(torch::autograd::impl::grad_accumulator(at::Tensor()));

  std::shared_ptr<py::function> callback_;
  std::vector<std::pair<Node, std::uintptr_t>> hooks_;
};

void define_reducer_module(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> no_gil;
  module.def("parameters", ReducerAccess::parameters);
  module.def("sparse", ReducerAccess::sparse);
  module.def("divisor", ReducerAccess::divisor);
  module.def("identify", ReducerAccess::identify);
  module.def("parameters_at", ReducerAccess::parameters_at);
  module.def("layout", ReducerAccess::layout, no_gil);
  module.def("set_layout", ReducerAccess::set_layout, no_gil);
  module.def("has_rebuilt", ReducerAccess::has_rebuilt);
  module.def("forgo_rebuilding", ReducerAccess::forgo_rebuilding, no_gil);
  py::class_<StepWatch>(module, "StepWatch")
      .def(py::init<const std::shared_ptr<c10d::Reducer>&, py::function>());
}

}  // namespace
}  // namespace accl::torch_adapter

PYBIND11_MODULE(accl_torch_reducer, module) { accl::torch_adapter::define_reducer_module(module); }
