// The tables that NCCL looks up: one for each version of the ABI, all over the same calls.

#include "abi/v10.h"
#include "abi/v11.h"
#include "abi/v12.h"
#include "abi/v8.h"
#include "abi/v9.h"
#include "calls.h"
#include "protocol.h"

namespace accl::plugin {
namespace {

using abi::Logger;
using abi::OffloadHandle;
using abi::Result;

template <typename Properties>
Result get_properties(int index, Properties* properties) {
  constexpr int kMostComms = 65536;
  constexpr int kUndefined = -1;
  const Device* found = nullptr;
  if (const Result result = calls::find_device(index, properties, found); found == nullptr) {
    return result;
  }
  Properties& own = *properties;
  own = {.name = found->name.c_str(),
         .pci_path = found->pci_path.empty() ? nullptr : found->pci_path.c_str(),
         .memory_kinds = abi::kHostMemory,
         .megabits = found->megabits,
         .most_comms = kMostComms,
         .most_grouped_receives = 1,
         .offload = abi::Offload::kNone};
  if constexpr (requires { own.parts; }) {
    own.parts = {.count = 1, .devices = {index}};
    own.most_transfer_bytes = own.most_collective_bytes = kMostMessageBytes;
  }
  if constexpr (requires { own.most_grouped_requests; }) own.most_grouped_requests = 1;
  if constexpr (requires { own.rail; }) own.rail = own.plane = kUndefined;
  return Result::kSuccess;
}

// Tags only tell grouped receives apart, and buffers need no region, so neither is passed on.
// `Event` is the profiler's argument, if the version has one. A negative size becomes too large.
template <typename Size, typename... Event>
struct Transfers {
  static Result send(void* sender, void* data, Size bytes, int /*tag*/, void* /*region*/,
                     Event... /*event*/, void** request) {
    return calls::send(sender, data, static_cast<std::size_t>(bytes), request);
  }
  static Result receive(void* receiver, int count, void** data, Size* bytes, int* /*tags*/,
                        void** /*regions*/, Event*... /*events*/, void** request) {
    const bool is_one = count == 1 && bytes != nullptr;
    const std::size_t room = is_one ? static_cast<std::size_t>(*bytes) : 0;
    return calls::receive(receiver, count, data, is_one ? &room : nullptr, request);
  }
};

template <typename... Config>
struct WithoutContext {
  static Result listen(int index, void* handle, void** listener) {
    return calls::listen(nullptr, index, handle, listener);
  }
  static Result connect(int index, Config... /*config*/, void* handle, void** sender,
                        OffloadHandle** offload) {
    return calls::connect(nullptr, index, handle, sender, offload);
  }
};

// Entries that stay null are the optional ones: dma-buf, offload, fused devices and hints.
template <typename Net, typename Moves>
constexpr Net make_table(decltype(Net::init) init, decltype(Net::listen) listen,
                         decltype(Net::connect) connect) {
  Net net{.name = "ACCL",
          .init = init,
          .devices = calls::devices,
          .get_properties = get_properties,
          .listen = listen,
          .connect = connect,
          .accept = calls::accept,
          .register_memory = calls::register_memory,
          .deregister_memory = calls::deregister_memory,
          .send = Moves::send,
          .receive = Moves::receive,
          .flush = calls::flush,
          .test = calls::test,
          .close_sender = calls::close_comm,
          .close_receiver = calls::close_comm,
          .close_listener = calls::close_listener};
  if constexpr (requires { net.finalize; }) net.finalize = calls::finalize;
  return net;
}

template <typename... Profiler>
Result init_once(Logger logger, Profiler... /*profiler*/) {
  return calls::init(logger);
}

template <typename Config>
Result init_context(void** context, std::uint64_t /*communicator*/, Config* /*config*/,
                    Logger logger, abi::Profiler /*profiler*/) {
  return calls::init(context, logger);
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {
constinit abi::v8::Net ncclNetPlugin_v8 = make_table<abi::v8::Net, Transfers<int>>(
    init_once, WithoutContext<>::listen, WithoutContext<>::connect);
constinit abi::v9::Net ncclNetPlugin_v9 = make_table<abi::v9::Net, Transfers<std::size_t>>(
    init_once, WithoutContext<>::listen, WithoutContext<>::connect);
constinit abi::v10::Net ncclNetPlugin_v10 =
    make_table<abi::v10::Net, Transfers<std::size_t, void*>>(
        init_once, WithoutContext<>::listen, WithoutContext<abi::v10::Config*>::connect);
constinit abi::v11::Net ncclNetPlugin_v11 =
    make_table<abi::v11::Net, Transfers<std::size_t, void*>>(init_context, calls::listen,
                                                             calls::connect);
constinit abi::v12::Net ncclNetPlugin_v12 =
    make_table<abi::v12::Net, Transfers<std::size_t, void*>>(init_context, calls::listen,
                                                             calls::connect);
}
#pragma GCC visibility pop

}  // namespace accl::plugin
