#include <pybind11/pybind11.h>

#include <cstdio>
#include <cstdlib>
#include <memory>

#include "accl/info.h"
#include "accl/reduce.h"
#include "bind.h"
#include "group.h"
#include "method.h"
#include "signals.h"

namespace accl::python {
namespace {

// A group that has been joined. It lets Python pick the class of the object that will own it.
struct Joined {
  std::optional<Communicator> communicator;
};

void translate_error(std::exception_ptr thrown) {
  try {
    if (thrown) std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    set_error(error);
  }
}

Config make_config(py::handle name, py::handle timeout, bool holds_streams,
                   const std::string& machine) {
  if (!py::isinstance<py::str>(name)) refuse("name must be a string");
  Config config{.name = name.cast<std::string>(),
                .interrupt = interrupt_on_ctrl_c,
                .holds_streams = holds_streams,
                .machine = machine};
  config.timeout = read_timeout(timeout).value_or(config.timeout);
  return config;
}

// Until the result is dropped. The core keeps its Config for longer.
std::shared_ptr<bool> run_handlers_during_start_up(Config& config) {
  auto joining = std::make_shared<bool>();
  config.interrupt = [joining = std::weak_ptr(joining)] {
    joining.expired() ? interrupt_on_ctrl_c() : interrupt_on_any_signal();
  };
  return joining;
}

Joined join(py::handle id_bytes, py::handle rank, py::handle size, py::handle name,
            py::handle timeout, bool holds_streams, const std::string& machine) {
  const UniqueId id = read_id(id_bytes);
  Config config = make_config(name, timeout, holds_streams, machine);
  const std::shared_ptr<bool> joining = run_handlers_during_start_up(config);
  Joined joined;
  without_gil([&, rank = read_int(rank, "rank"), size = read_int(size, "size")] {
    joined.communicator.emplace(id, rank, size, config);
  });
  return joined;
}

py::object split(Group& group, py::handle color_argument, py::handle key_argument, py::handle name,
                 py::handle timeout, bool holds_streams, const std::string& machine) {
  int color = -1;
  int key = 0;
  Config config;
  try {
    if (!color_argument.is_none()) color = read_int(color_argument, "color");
    key = read_int(key_argument, "key");
    config = make_config(name, timeout, holds_streams, machine);
  } catch (...) {
    group.reject(Collective::kAllGather);  // The call that the other ranks' split begins with.
  }
  Joined joined;
  group.use([&](Communicator& core) { joined.communicator = core.split(color, key, config); });
  return joined.communicator ? py::cast(std::move(joined)) : py::none();
}

Joined shrink(Group& group, py::handle exclude, py::handle min_size, py::handle patience,
              py::handle name, py::handle timeout, bool holds_streams, const std::string& machine) {
  ShrinkOptions options{.config = make_config(name, timeout, holds_streams, machine)};
  if (!exclude.is_none()) {
    if (!py::isinstance<py::iterable>(exclude)) refuse("exclude must be a list of ranks, or None");
    options.exclude.emplace();
    for (const py::handle rank : exclude) options.exclude->push_back(read_int(rank, "a rank"));
  }
  if (!min_size.is_none()) options.min_size = read_int(min_size, "min_size");
  options.patience = read_timeout(patience, "patience").value_or(options.patience);
  Joined joined;
  group.use([&](Communicator& core) { joined.communicator = core.shrink(options); });
  return joined;
}

py::tuple global_ranks(const Group& group) {
  py::list ranks;
  for (const int rank : group.global_ranks()) ranks.append(rank);
  return {ranks};
}

std::optional<UniqueId> read_optional_id(py::handle id) {
  return id.is_none() ? std::nullopt : std::optional(read_id(id));
}

int count_newcomers(Group& group, py::handle id_bytes, py::handle seconds) {
  std::optional<UniqueId> id;
  std::optional<std::chrono::milliseconds> timeout;
  try {
    timeout = read_timeout(seconds);
    id = read_optional_id(id_bytes);
  } catch (...) {
    group.reject(Collective::kAllGather);
  }
  int count = 0;
  group.use([&](Communicator& core) { count = core.count_newcomers(id, timeout); });
  return count;
}

Joined grow(Group& group, py::handle count_argument, py::handle id_bytes, py::handle wait,
            py::handle patience, py::handle name, py::handle timeout, bool holds_streams,
            const std::string& machine) {
  int count = 0;
  std::optional<UniqueId> id;
  GrowOptions options;
  try {
    count = read_int(count_argument, "count");
    id = read_optional_id(id_bytes);
    options.wait = read_timeout(wait, "wait");
    options.patience = read_timeout(patience, "patience").value_or(options.patience);
    options.config = make_config(name, timeout, holds_streams, machine);
  } catch (...) {
    group.reject(Collective::kAllGather);
  }
  Joined joined;
  group.use([&](Communicator& core) { joined.communicator = core.grow(count, id, options); });
  return joined;
}

Joined join_as_newcomer(py::handle id_bytes, py::handle rank, py::handle wait, py::handle name,
                        py::handle timeout, bool holds_streams, const std::string& machine) {
  const UniqueId id = read_id(id_bytes);
  JoinOptions options{.wait = read_timeout(wait, "wait"),
                      .config = make_config(name, timeout, holds_streams, machine)};
  if (!rank.is_none()) options.rank = read_int(rank, "rank");
  const std::shared_ptr<bool> joining = run_handlers_during_start_up(options.config);
  Joined joined;
  without_gil([&] { joined.communicator = Communicator::join(id, options); });
  return joined;
}

py::tuple parent_ranks(const Joined& joined) {
  py::list ranks;
  for (const int rank : joined.communicator.value().parent_ranks()) ranks.append(rank);
  return {ranks};
}

void bind_group(py::module_& module) {
  py::class_<Joined>(module, "Joined").def_property_readonly("parent_ranks", parent_ranks);
  module.def("join", join);
  module.def("join_as_newcomer", join_as_newcomer);

  py::class_<Group> group(module, "Group");
  group
      .def(py::init([](Joined& from) {
        return std::make_unique<Group>(std::exchange(from.communicator, std::nullopt).value());
      }))
      .def_property_readonly("rank", &Group::rank)
      .def_property_readonly("size", &Group::size)
      .def_property_readonly("name", &Group::name)
      .def_property_readonly("global_ranks", global_ranks,
                             "Each rank's number in the job, by which messages name it.")
      .def_property_readonly("closed", &Group::closed)
      .def_property_readonly(
          "hosts",
          [](const Group& self) {
            py::list hosts;
            for (const int host : self.hosts()) hosts.append(host);
            return py::tuple(hosts);
          },
          "For each rank, the number of its host, from 0.")
      .def("_split", split)
      .def("_shrink", shrink)
      .def("_grow", grow)
      .def("_count_newcomers", count_newcomers)
      .def("_register",
           [](Group& self, std::uintptr_t address, std::size_t bytes, int device) {
             const Buffer buffer{reinterpret_cast<void*>(address), bytes, DataType::kUInt8, device};
             std::uint64_t id = 0;
             self.use([&](Communicator& core) { id = core.register_buffer(buffer); });
             return id;
           })
      .def("_deregister",
           [](Group& self, std::uint64_t id) {
             self.use([&](Communicator& core) { core.deregister_buffer(id); });
           })
      .def(
          "attach_device",
          [](Group& self, py::handle device) {
            const int ordinal = device.is_none() ? kHostMemory : read_int(device, "device");
            self.use([&](Communicator& core) { core.attach_device(ordinal); });
          },
          py::arg("device"),
          "A collective. Finds out now, and not at the first CUDA collective, which of the ranks' "
          "GPUs can reach each other. A rank without a GPU passes None.")
      .def("synchronize", &Group::synchronize,
           "Blocks until every call made so far has ended, and raises the group's error.")
      .def("abort", &Group::abort, py::arg("reason") = "",
           "Fails the group on all ranks and ends every wait. Any thread may call it.")
      .def("_close", [](Group& self, bool at_exit, std::string failure) {
        using enum CloseOptions::Occasion;
        self.close({at_exit ? kExit : kCall, std::move(failure)});
      });
  bind_collectives(group);
  bind_scans(group);
  bind_exchange(group);
  bind_transfers(group);
}

void reduce_arrays(py::handle arrays, py::handle out, py::handle op, py::handle factor) {
  const Reduction reduction = read_reduction(op, factor);
  Call call;
  std::vector<Buffer> inputs;
  for (const py::handle array : arrays) inputs.push_back(call.add(array, Access::kRead, "arrays"));
  const Buffer output = call.add(out, Access::kWrite, "out");
  without_gil([&] { reduce_local(inputs, output, reduction); });
  call.wait();
  call.raise_put_off();
}

// Python's own exit handlers cannot change the status.
void fail_at_exit() {
  on_exit(
      [](int status, void* /*unused*/) {
        if (status != 0) return;
        (void)std::fflush(nullptr);
        std::_Exit(EXIT_FAILURE);
      },
      nullptr);
}

void bind_info(py::module_& module) {
  py::class_<BuildInfo>(module, "BuildInfo")
      .def_readonly("version", &BuildInfo::version)
      .def_readonly("compiler", &BuildInfo::compiler)
      .def_readonly("cuda_toolkit", &BuildInfo::cuda_toolkit)
      .def_readonly("cuda_architectures", &BuildInfo::cuda_architectures)
      .def_readonly("simd", &BuildInfo::simd);
  py::class_<SettingInfo>(module, "SettingInfo")
      .def_readonly("name", &SettingInfo::name)
      .def_readonly("values", &SettingInfo::values)
      .def_readonly("default", &SettingInfo::default_value)
      .def_readonly("help", &SettingInfo::help)
      .def_readonly("value", &SettingInfo::value);
  module.def("build_info", build_info, "How this copy of ACCL was built.");
  module.def("setting", setting, py::arg("name"), "One setting's checked value.");
  module.def(
      "list_settings",
      [] {
        py::list rows;
        for (SettingInfo& row : list_settings()) rows.append(std::move(row));
        return rows;
      },
      "Every setting, with its checked value.");
}

}  // namespace
}  // namespace accl::python

PYBIND11_MODULE(_core, module) {
  using namespace accl::python;
  py::register_local_exception_translator(translate_error);
  bind_info(module);
  bind_work(module);
  bind_group(module);
  bind_dlpack(module);
  bind_error_feedback(module);
  bind_explain(module);
  bind_diagnosis(module);
  bind_rendezvous(module);
  bind_monitor(module);
  bind_tuning(module);
  module.def("check_ctrl_c", check_ctrl_c);  // For the torch adapter.
  module.def("fail_at_exit", fail_at_exit);
  py::list dtypes;
  for (int type = 0; type < accl::kDataTypeCount; ++type) {
    dtypes.append(name_of(static_cast<accl::DataType>(type)));
  }
  module.attr("DTYPES") = py::frozenset(dtypes);
  module.attr("OBJECT_FORMAT") = accl::Format::kObject;
  module.attr("FORMATS") = accl::Format::kCodes;
  module.attr("VERSION") = ACCL_VERSION;
  module.def("reduce_local", reduce_arrays, py::arg("arrays"), py::arg("out"),
             py::arg("op") = "sum", py::kw_only(), py::arg("factor") = py::none(),
             "Reduces host arrays into `out` as all_reduce would, were array r on rank r.");
}
