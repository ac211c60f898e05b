#include "calls.h"

#include <atomic>
#include <string>

#include "accl/nccl_result.h"
#include "base/settings.h"
#include "context.h"
#include "ll128.h"

namespace accl::plugin::calls {
namespace {

using Region = std::span<const std::byte>;

std::atomic<abi::Logger> nccl_logger = nullptr;

// NCCL keeps its last warning for ncclGetLastError.
Result warn(Result result, const char* call, const char* cause) {
  if (const abi::Logger logger = nccl_logger) {
    logger(abi::LogLevel::kWarn, abi::kLogAll, "accl", 0, "NET/ACCL : %s: %s", call, cause);
  }
  return result;
}

template <typename Body>
Result guard(const char* call, const Body& body) noexcept {
  try {
    body();
    return Result::kSuccess;
  } catch (const Error& error) {
    return warn(nccl_result_of<Result>(error.code()), call, error.what());
  } catch (const std::exception& error) {
    return warn(Result::kSystemError, call, error.what());
  }
}

template <typename Value>
Value* given(Value* pointer, const char* name) {
  if (pointer == nullptr) fail(ErrorCode::kInvalidArgument, name, " is null");
  return pointer;
}

void check_device(int index) {
  if (index != 0) fail(ErrorCode::kInvalidArgument, "there is no device ", index, ", only 0");
}

std::span<std::byte, abi::kHandleBytes> handle_at(void* handle) {
  return std::span<std::byte, abi::kHandleBytes>(
      static_cast<std::byte*>(given(handle, "the handle")), abi::kHandleBytes);
}

Connection& connection_at(void* comm) { return *static_cast<Connection*>(given(comm, "the comm")); }

template <typename Kind>
Request* post(void* comm, void* data, std::size_t bytes) {
  auto* connection = dynamic_cast<Kind*>(&connection_at(comm));
  if (connection == nullptr)
    fail(ErrorCode::kInvalidArgument, "the comm is for the other direction");
  if (bytes > kMostMessageBytes) {
    fail(ErrorCode::kInvalidArgument, "a size of ", static_cast<std::int64_t>(bytes),
         " is not from 0 to ", kMostMessageBytes);
  }
  if (bytes != 0) given(data, "the buffer");
  return connection->post({static_cast<std::byte*>(data), bytes});
}

Context& context_at(void* context) {
  static auto* const kShared = new Context;
  return context == nullptr ? *kShared : *static_cast<Context*>(context);
}

}  // namespace

Result init(abi::Logger logger) noexcept {
  if (logger != nullptr) nccl_logger = logger;
  return guard("init", [&] {
    check_settings();
    const Device& own = device();
    rule_out_ll128();
    if (logger != nullptr) {
      logger(abi::LogLevel::kInfo, abi::kLogInit | abi::kLogNet, "accl", 0,
             "NET/ACCL : Using %s, %d Mbit/s", own.name.c_str(), own.megabits);
    }
  });
}

Result init(void** context, abi::Logger logger) noexcept {
  if (const Result result = init(logger); result != Result::kSuccess) return result;
  return guard("init", [&] {
    void*& place = *given(context, "the place for the context");
    place = std::make_unique<Context>().release();
  });
}

Result finalize(void* context) noexcept {
  return guard("finalize", [&] { delete static_cast<Context*>(given(context, "the context")); });
}

Result devices(int* count) noexcept {
  return guard("devices", [&] { *given(count, "the place for the count") = 1; });
}

Result find_device(int index, const void* properties, const Device*& found) noexcept {
  return guard("getProperties", [&] {
    check_device(index);
    given(properties, "the place for the properties");
    found = &device();
  });
}

Result listen(void* /*context*/, int index, void* handle, void** listener) noexcept {
  return guard("listen", [&] {
    *given(listener, "the place for the comm") = nullptr;
    check_device(index);
    *listener = plugin::listen(handle_at(handle)).release();
  });
}

Result connect(void* context, int index, void* handle, void** sender,
               abi::OffloadHandle** /*offload*/) noexcept {
  return guard("connect", [&] {
    *given(sender, "the place for the comm") = nullptr;
    check_device(index);
    *sender = context_at(context).connect(Handle::read(handle_at(handle))).release();
  });
}

Result accept(void* listener, void** receiver, abi::OffloadHandle** /*offload*/) noexcept {
  return guard("accept", [&] {
    *given(receiver, "the place for the comm") = nullptr;
    *receiver = plugin::accept(*static_cast<Listener*>(given(listener, "the listener"))).release();
  });
}

// NCCL's own networks let it close a null comm, as it may when it cleans up after a failure.
Result close_listener(void* listener) noexcept {
  return guard("closeListen", [&] {
    if (listener != nullptr) Closer()(static_cast<Listener*>(listener));
  });
}

Result close_comm(void* comm) noexcept {
  return guard("close", [&] {
    if (comm != nullptr) Closer()(static_cast<Connection*>(comm));
  });
}

Result register_memory(void* comm, void* data, std::size_t bytes, int kind,
                       void** region) noexcept {
  return guard("regMr", [&] {
    *given(region, "the place for the region") = nullptr;
    given(comm, "the comm");
    if (kind != abi::kHostMemory) fail(ErrorCode::kInvalidArgument, "only host memory is taken");
    *region = std::make_unique<Region>(static_cast<std::byte*>(data), bytes).release();
  });
}

// When NCCL aborts, it frees a comm's buffers after this call, and only then closes the comm.
Result deregister_memory(void* comm, void* region) noexcept {
  return guard("deregMr", [&] {
    if (region == nullptr) return;
    release_memory(connection_at(comm), *static_cast<Region*>(region));
    delete static_cast<Region*>(region);
  });
}

Result send(void* sender, void* data, std::size_t bytes, void** request) noexcept {
  return guard("isend", [&] {
    *given(request, "the place for the request") = nullptr;
    Request* posted = post<Sender>(sender, data, bytes);
    if (posted != nullptr) posted->connection->worker->on_send(*posted->connection, bytes);
    *request = posted;
  });
}

// NCCL may put a 1 in `request`, to say that it can do without the completion. It gets one anyway.
Result receive(void* receiver, int count, void** data, const std::size_t* bytes,
               void** request) noexcept {
  return guard("irecv", [&] {
    *given(request, "the place for the request") = nullptr;
    if (count != 1)
      fail(ErrorCode::kInvalidArgument, count, " receives are grouped; the most is 1");
    Request* posted =
        post<Receiver>(receiver, *given(data, "the buffer"), *given(bytes, "the size"));
    if (posted != nullptr) posted->connection->worker->on_receive();
    *request = posted;
  });
}

// Host memory is visible once a receive is done, and a null request says so.
Result flush(void* receiver, int /*count*/, void** /*data*/, int* /*bytes*/, void** /*regions*/,
             void** request) noexcept {
  return guard("iflush", [&] {
    *given(request, "the place for the request") = nullptr;
    given(receiver, "the comm");
  });
}

Result test(void* request, int* done, int* bytes) noexcept {
  return guard("test", [&] {
    *given(done, "the place for the answer") = 0;
    Request& pending = *static_cast<Request*>(given(request, "the request"));
    Connection& connection = *pending.connection;
    if (pending.state.load(std::memory_order_relaxed) == Request::State::kPending) {
      connection.worker->try_progress(connection);
    }
    const std::optional<std::size_t> moved = connection.collect(pending);
    *done = moved ? 1 : 0;
    if (moved && bytes != nullptr) *bytes = static_cast<int>(*moved);
  });
}

}  // namespace accl::plugin::calls
