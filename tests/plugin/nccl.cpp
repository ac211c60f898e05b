#include "nccl.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <thread>
#include <utility>

#include "abi/v10.h"
#include "abi/v11.h"
#include "abi/v8.h"
#include "abi/v9.h"

namespace accl::plugin::test {
namespace {

thread_local std::string last_warning;

// NOLINTNEXTLINE(modernize-avoid-variadic-functions): the ABI's.
void record(abi::LogLevel level, unsigned long, const char*, int, const char* format, ...) {
  std::array<char, 1024> line{};
  va_list arguments;
  va_start(arguments, format);
  (void)std::vsnprintf(line.data(), line.size(), format, arguments);
  va_end(arguments);
  if (level == abi::LogLevel::kWarn) last_warning = line.data();
}

template <typename Old>
abi::v12::Properties upgrade(const Old& old) {
  abi::v12::Properties now{.name = old.name,
                           .pci_path = old.pci_path,
                           .memory_kinds = old.memory_kinds,
                           .megabits = old.megabits,
                           .most_comms = old.most_comms,
                           .most_grouped_receives = old.most_grouped_receives,
                           .offload = old.offload};
  if constexpr (requires { old.parts; }) {
    now.parts = {old.parts.count, {old.parts.devices[0]}};
    now.most_transfer_bytes = old.most_transfer_bytes;
    now.most_collective_bytes = old.most_collective_bytes;
  }
  if constexpr (requires { old.most_grouped_requests; }) {
    now.most_grouped_requests = old.most_grouped_requests;
  }
  if constexpr (requires { old.rail; }) {
    now.rail = old.rail;
    now.plane = old.plane;
  }
  return now;
}

}  // namespace

std::string take_warning() { return std::exchange(last_warning, {}); }

Failure::Failure(Result code) : std::runtime_error(take_warning()), result(code) {}

void check(Result result) {
  if (result != Result::kSuccess) throw Failure(result);
}

bool fails(Result result, const std::string& words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Failure& failure) {
    if (failure.result != result || std::strstr(failure.what(), words.c_str()) == nullptr) throw;
    return true;
  }
  return false;
}

void poll_until(const std::function<bool()>& done) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (!done()) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("timed out");
    std::this_thread::yield();
  }
}

void* find_symbol(const std::string& name) {
  static void* const kPlugin = dlopen(PLUGIN_FILE, RTLD_NOW | RTLD_LOCAL);
  if (kPlugin == nullptr) throw std::runtime_error("cannot load " PLUGIN_FILE);
  return dlsym(kPlugin, name.c_str());
}

template <typename Net, typename Properties>
void Nccl::load(int version) {
  const auto* net = static_cast<Net*>(find_symbol("ncclNetPlugin_v" + std::to_string(version)));
  if (net == nullptr) throw std::runtime_error("the plugin lacks this version");
  constexpr bool kIsV8 = std::is_same_v<Net, abi::v8::Net>;
  constexpr bool kIsV10 = std::is_same_v<Net, abi::v10::Net>;
  constexpr bool kHasContext = requires { net->finalize; };
  raw.same = {.name = net->name,
              .devices = net->devices,
              .accept = net->accept,
              .register_memory = net->register_memory,
              .deregister_memory = net->deregister_memory,
              .flush = net->flush,
              .test = net->test,
              .close_sender = net->close_sender,
              .close_receiver = net->close_receiver,
              .close_listener = net->close_listener};

  if constexpr (kHasContext) {
    std::conditional_t<std::is_same_v<Net, abi::v11::Net>, abi::v11::Config, abi::v12::Config>
        config{-1};
    check(net->init(&context_, 1, &config, record, nullptr));
    raw.same.finalize = net->finalize;
  } else if constexpr (kIsV10) {
    check(net->init(record, nullptr));
  } else {
    check(net->init(record));
  }
  raw.get_properties = [net](int device, abi::v12::Properties* properties) {
    Properties own;
    std::memset(&own, 0x55, sizeof own);  // NCCL does not clear it either.
    const Result result = net->get_properties(device, properties != nullptr ? &own : nullptr);
    if (result == Result::kSuccess) *properties = upgrade(own);
    return result;
  };
  raw.listen = [&, net](int device, void* handle, void** listener) {
    if constexpr (kHasContext) {
      return net->listen(context_, device, handle, listener);
    } else {
      return net->listen(device, handle, listener);
    }
  };
  raw.connect = [&, net](int device, void* handle, void** sender) {
    abi::OffloadHandle* offload = nullptr;
    if constexpr (kHasContext) {
      return net->connect(context_, device, handle, sender, &offload);
    } else if constexpr (kIsV10) {
      abi::v10::Config config{-1};
      return net->connect(device, &config, handle, sender, &offload);
    } else {
      return net->connect(device, handle, sender, &offload);
    }
  };
  raw.send = [net](void* sender, void* data, std::size_t bytes, void** request) {
    if constexpr (kHasContext || kIsV10) {
      return net->send(sender, data, bytes, 3, nullptr, nullptr, request);
    } else {
      return net->send(sender, data, bytes, 3, nullptr, request);
    }
  };
  raw.receive = [net](void* receiver, int count, void** data, std::size_t room, void** request) {
    std::array<std::conditional_t<kIsV8, int, std::size_t>, 2> bytes{};
    bytes.fill(room);
    std::array tags{3, 4};
    std::array<void*, 2> regions{};
    if constexpr (kHasContext || kIsV10) {
      return net->receive(receiver, count, data, bytes.data(), tags.data(), regions.data(), nullptr,
                          request);
    } else {
      return net->receive(receiver, count, data, bytes.data(), tags.data(), regions.data(),
                          request);
    }
  };
}

Nccl::Nccl(int version) {
  if (version == 8) load<abi::v8::Net, abi::v8::Properties>(version);
  if (version == 9) load<abi::v9::Net, abi::v9::Properties>(version);
  if (version == 10) load<abi::v10::Net, abi::v10::Properties>(version);
  if (version == 11) load<abi::v11::Net, abi::v11::Properties>(version);
  if (version == 12) load<abi::v12::Net, abi::v12::Properties>(version);
}

Nccl::~Nccl() {
  for (const auto& [comm, closer] : open_) closer(comm);
  if (context_ != nullptr) raw.same.finalize(context_);
}

void* Nccl::own(void* comm, Result (*closer)(void*)) {
  if (comm != nullptr) open_.emplace_back(comm, closer);
  return comm;
}

void Nccl::close(void* comm) {
  const auto entry = std::ranges::find(open_, comm, [](const auto& one) { return one.first; });
  const auto closer = entry->second;
  open_.erase(entry);
  check(closer(comm));
}

void* Nccl::listen(Handle& handle) {
  void* listener = nullptr;
  check(raw.listen(0, handle.data(), &listener));
  return own(listener, raw.same.close_listener);
}

void* Nccl::connect(Handle& handle) {
  void* sender = nullptr;
  check(raw.connect(0, handle.data(), &sender));
  return own(sender, raw.same.close_sender);
}

void* Nccl::accept(void* listener) {
  void* receiver = nullptr;
  check(raw.same.accept(listener, &receiver, nullptr));
  return own(receiver, raw.same.close_receiver);
}

void* Nccl::send(void* sender, std::span<std::byte> data) {
  void* request = nullptr;
  check(raw.send(sender, data.data(), data.size(), &request));
  return request;
}

void* Nccl::receive(void* receiver, std::span<std::byte> data, bool needs_completion) {
  void* request = needs_completion ? nullptr : reinterpret_cast<void*>(1);
  void* buffer = data.data();
  check(raw.receive(receiver, 1, &buffer, data.size(), &request));
  return request;
}

bool Nccl::test(void* request, int* bytes) {
  int done = -1;
  check(raw.same.test(request, &done, bytes));
  return done != 0;
}

std::size_t Nccl::wait(void* request) {
  int bytes = -1;
  poll_until([&] { return test(request, &bytes); });
  return bytes;
}

Nccl::Connection Nccl::join(Handle& next, void* listener) {
  Connection made;
  poll_until([&] {
    if (made.sender == nullptr) made.sender = connect(next);
    if (made.receiver == nullptr) made.receiver = accept(listener);
    return made.sender != nullptr && made.receiver != nullptr;
  });
  close(listener);
  return made;
}

Nccl::Connection Nccl::connect_to_self() {
  Handle handle{};
  void* listener = listen(handle);
  return join(handle, listener);
}

}  // namespace accl::plugin::test
