// Communicator's sends, receives and probes.

#include <pybind11/numpy.h>

#include <utility>
#include <vector>

#include "bind.h"
#include "define.h"

namespace accl::python {
namespace {

using py::handle;
using Fit = Transfer::Fit;

int read_peer(handle peer) {
  const int rank = read_int(peer, "peer");
  if (rank < 0) refuse("peer " + std::to_string(rank) + " is not a rank");
  return rank;
}

// None stands for any peer, and for any tag.
Transfer read_receive(handle peer, handle tag, Fit fit) {
  return {.direction = Transfer::Direction::kReceive,
          .peer = peer.is_none() ? kAnySource : read_peer(peer),
          .tag = tag.is_none() ? 0 : read_int(tag, "tag"),
          .fit = fit,
          .any_tag = tag.is_none()};
}

Transfer add_array(Call& call, Transfer transfer, handle array, Access access) {
  call.allow(Contents::kAnyTypes);
  transfer.buffer = call.add(array, access, "array");
  transfer.format = call.format();
  return transfer;
}

Transfer add_send(Call& call, handle array, handle peer, handle tag) {
  return add_array(call, {.peer = read_peer(peer), .tag = read_int(tag, "tag")}, array,
                   Access::kRead);
}

Transfer add_receive(Call& call, handle array, handle peer, handle tag, handle partial) {
  // A strided array's stand-in must hold the elements that a shorter message leaves alone.
  const bool is_partial = read_flag(partial);
  return add_array(call, read_receive(peer, tag, is_partial ? Fit::kAtMost : Fit::kExact), array,
                   is_partial ? Access::kReadWrite : Access::kWrite);
}

void add_status(Call& call, handle status) {
  if (status.is_none()) return;
  if (!py::isinstance(status, py::module_::import("accl.transfers").attr("Status"))) {
    refuse("status must be an accl.Status, not " + std::string(py::repr(status)));
  }
  if (call.on_gpu()) refuse("status goes only with host arrays");
  call.status_to_fill = py::reinterpret_borrow<py::object>(status);
}

auto start_one(const Transfer& transfer) {
  return [transfer](Communicator& core, const CallOptions& options) {
    return core.transfer({&transfer, 1}, options);
  };
}

auto send(Group&, Call& call, handle array, handle peer, handle tag) {
  return start_one(add_send(call, array, peer, tag));
}

auto send_pickle(Group&, Call& call, handle data, handle peer, handle tag) {
  const auto owner = py::reinterpret_borrow<py::bytes>(data);
  const std::string_view bytes = owner;
  const py::array_t<std::uint8_t> array(std::ssize(bytes),
                                        reinterpret_cast<const std::uint8_t*>(bytes.data()), data);
  Transfer transfer = add_send(call, array, peer, tag);
  transfer.format = {Format::kObject};
  return start_one(transfer);
}

auto recv(Group&, Call& call, handle array, handle peer, handle tag, handle partial,
          handle status) {
  const Transfer transfer = add_receive(call, array, peer, tag, partial);
  add_status(call, status);
  return start_one(transfer);
}

// `dtype` is a number's name, or else None, which with format 0 takes any type of number.
auto recv_new(Group&, Call& call, handle peer, handle tag, handle dtype, handle format,
              handle item_bytes, handle decode, handle status) {
  Transfer transfer = read_receive(peer, tag, dtype.is_none() ? Fit::kNewAnyType : Fit::kNew);
  if (!dtype.is_none()) transfer.buffer.type = type_named(dtype.cast<std::string>());
  transfer.format = {format.cast<std::uint32_t>(), item_bytes.cast<std::size_t>()};
  add_status(call, status);
  call.decode = py::reinterpret_borrow<py::object>(decode);
  return start_one(transfer);
}

auto probe(Group&, Call& call, handle peer, handle tag) {
  call.decode = py::cpp_function([](py::object status, handle /*data*/) { return status; });
  return start_one(read_receive(peer, tag, Fit::kProbe));
}

py::object iprobe(Group& group, handle peer, handle tag) {
  const Transfer wanted = read_receive(peer, tag, Fit::kProbe);
  std::optional<Message> message;
  group.use([&](Communicator& core) {
    message =
        core.try_probe(wanted.peer, wanted.any_tag ? std::nullopt : std::optional(wanted.tag));
  });
  return status_of(message);
}

auto batch(Group&, Call& call, handle transfers, handle status) {
  const auto module = py::module_::import("accl.transfers");
  std::vector<Transfer> list;
  int receives = 0;
  for (const handle item : transfers) {
    if (py::isinstance(item, module.attr("Send"))) {
      list.push_back(add_send(call, item.attr("array"), item.attr("peer"), item.attr("tag")));
    } else if (py::isinstance(item, module.attr("Recv"))) {
      list.push_back(add_receive(call, item.attr("array"), item.attr("peer"), item.attr("tag"),
                                 item.attr("partial")));
      ++receives;
    } else {
      refuse("a batch holds only accl.Send and accl.Recv, not " + std::string(py::repr(item)));
    }
  }
  if (!status.is_none() && receives != 1) refuse("status needs a batch with exactly one Recv");
  add_status(call, status);
  return [list = std::move(list)](Communicator& core, const CallOptions& options) {
    return core.transfer(list, options);
  };
}

}  // namespace

void bind_transfers(py::class_<Group>& type) {
  const Parameter array{"array"};
  const Parameter peer{"peer"};
  const Parameter any_peer = none_by_default("peer");
  const Parameter tag{"tag", py::int_(0)};
  const Parameter status = none_by_default("status");

  define<send>(type, "send", {}, "Sends the array to one rank.", {array, peer, tag});
  define<recv>(type, "recv", {},
               "Fills the array from one rank, or from any. Returns the sender of a host array.",
               {array, any_peer, tag}, {{"partial", py::bool_(false)}, status});
  define<batch>(type, "batch", {},
                "Starts Sends and Recvs together, so that their order cannot deadlock.",
                {Parameter{"transfers"}}, {status});
  define<probe>(type, "probe", {},
                "Waits for a host message, and returns its Status without receiving it.",
                {any_peer, none_by_default("tag")});
  type.def("iprobe", iprobe, py::arg("peer") = py::none(), py::arg("tag") = py::none(),
           "As probe, but returns None at once if there is no such message yet.");
  define<send_pickle>(type, "_send_pickle", {}, "", {array, peer, tag});
  define<recv_new>(type, "_recv_new", {}, "",
                   {peer, {"tag"}, {"dtype"}, {"format"}, {"item_bytes"}, {"decode"}, status});
}

}  // namespace accl::python
