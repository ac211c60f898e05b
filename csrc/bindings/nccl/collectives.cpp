// The entry points that move data.

#include <optional>
#include <utility>

#include "group.h"
#include "handles.h"

namespace accl::nccl {
namespace {

// Keeps a count times the ranks from overflowing. The core has the limit in bytes.
constexpr std::size_t kMostCount = std::size_t{1} << 46;

struct Arguments {
  const void* input;
  void* output;
  std::size_t count;
  Type type;
  std::optional<Op> op;
  int root = 0;
};

// How many blocks of `count` elements this rank's input and output hold.
std::pair<int, int> blocks_of(Collective collective, int size, bool is_root) {
  switch (collective) {
    case Collective::kAllGather:
      return {1, size};
    case Collective::kReduceScatter:
      return {size, 1};
    case Collective::kAllToAll:
      return {size, size};
    case Collective::kBroadcast:
      return {is_root ? 1 : 0, 1};
    case Collective::kReduce:
      return {1, is_root ? 1 : 0};
    case Collective::kGather:
      return {1, is_root ? size : 0};
    case Collective::kScatter:
      return {is_root ? size : 0, 1};
    default:
      return {1, 1};
  }
}

Buffer buffer_of(const void* data, std::size_t count, int blocks, DataType type) {
  if (count > kMostCount) refuse("the count ", count, " is over the limit of 64 TiB");
  return {const_cast<void*>(data), count * blocks, type};
}

Result collect(const char* function, Collective collective, const Arguments& given, Handle handle,
               Stream stream) {
  return group::member(function, [&] {
    Call call{.comm = handles::find(handle), .collective = collective, .stream = stream};
    const Communicator& core = call.comm->ready_for_data();
    try {
      const DataType type = core_type(given.type);
      if (given.op) call.fold = call.comm->ops().find(*given.op, type);
      check_rank(call.root = given.root, core.size(), "root");
      const auto [inputs, outputs] = blocks_of(collective, core.size(), core.rank() == call.root);
      call.input = buffer_of(given.input, given.count, inputs, type);
      call.output = buffer_of(given.output, given.count, outputs, type);
      call.place_buffers();
    } catch (...) {
      call.comm->reject(collective, std::current_exception());
      throw;
    }
    group::submit(std::move(call));
  });
}

Result transfer(const char* function, Transfer::Direction direction, const void* data,
                std::size_t count, Type type, int peer, Handle handle, Stream stream) {
  return group::member(function, [&] {
    Call call{.comm = handles::find(handle), .stream = stream};
    check_rank(peer, call.comm->ready_for_data().size(), "peer");
    call.transfer = {direction, buffer_of(data, count, 1, core_type(type)), peer};
    call.place_buffers();
    group::submit(std::move(call));
  });
}

}  // namespace

Result ncclAllReduce(const void* input, void* output, std::size_t count, Type type, Op op,
                     Handle comm, Stream stream) {
  return collect(__func__, Collective::kAllReduce, {input, output, count, type, op}, comm, stream);
}

Result ncclReduce(const void* input, void* output, std::size_t count, Type type, Op op, int root,
                  Handle comm, Stream stream) {
  return collect(__func__, Collective::kReduce, {input, output, count, type, op, root}, comm,
                 stream);
}

Result ncclReduceScatter(const void* input, void* output, std::size_t count, Type type, Op op,
                         Handle comm, Stream stream) {
  return collect(__func__, Collective::kReduceScatter, {input, output, count, type, op}, comm,
                 stream);
}

Result ncclAllGather(const void* input, void* output, std::size_t count, Type type, Handle comm,
                     Stream stream) {
  return collect(__func__, Collective::kAllGather, {input, output, count, type}, comm, stream);
}

Result ncclAlltoAll(const void* input, void* output, std::size_t count, Type type, Handle comm,
                    Stream stream) {
  return collect(__func__, Collective::kAllToAll, {input, output, count, type}, comm, stream);
}

Result ncclBroadcast(const void* input, void* output, std::size_t count, Type type, int root,
                     Handle comm, Stream stream) {
  return collect(__func__, Collective::kBroadcast, {input, output, count, type, {}, root}, comm,
                 stream);
}

Result ncclBcast(void* data, std::size_t count, Type type, int root, Handle comm, Stream stream) {
  return collect(__func__, Collective::kBroadcast, {data, data, count, type, {}, root}, comm,
                 stream);
}

Result ncclGather(const void* input, void* output, std::size_t count, Type type, int root,
                  Handle comm, Stream stream) {
  return collect(__func__, Collective::kGather, {input, output, count, type, {}, root}, comm,
                 stream);
}

Result ncclScatter(const void* input, void* output, std::size_t count, Type type, int root,
                   Handle comm, Stream stream) {
  return collect(__func__, Collective::kScatter, {input, output, count, type, {}, root}, comm,
                 stream);
}

Result ncclSend(const void* data, std::size_t count, Type type, int peer, Handle comm,
                Stream stream) {
  return transfer(__func__, Transfer::Direction::kSend, data, count, type, peer, comm, stream);
}

Result ncclRecv(void* data, std::size_t count, Type type, int peer, Handle comm, Stream stream) {
  return transfer(__func__, Transfer::Direction::kReceive, data, count, type, peer, comm, stream);
}

Result ncclRedOpCreatePreMulSum(Op* op, const void* scalar, Type type, Residence residence,
                                Handle comm) {
  return guarded(__func__, [&] {
    non_null(op, "the place for the op");
    non_null(scalar, "the scalar");
    if (residence == Residence::kHostImmediate &&
        gpu::locate(scalar).kind == gpu::Memory::Kind::kDevice) {
      refuse("the scalar is on a GPU, but its residence is ncclScalarHostImmediate");
    }
    *op = handles::find(comm)->ops().create(scalar, core_type(type), residence);
  });
}

Result ncclRedOpDestroy(Op op, Handle comm) {
  return guarded(__func__, [&] { handles::find(comm)->ops().destroy(op); });
}

ACCL_SECOND_NAME(ncclAllReduce);
ACCL_SECOND_NAME(ncclReduce);
ACCL_SECOND_NAME(ncclReduceScatter);
ACCL_SECOND_NAME(ncclAllGather);
ACCL_SECOND_NAME(ncclAlltoAll);
ACCL_SECOND_NAME(ncclBroadcast);
ACCL_SECOND_NAME(ncclBcast);
ACCL_SECOND_NAME(ncclGather);
ACCL_SECOND_NAME(ncclScatter);
ACCL_SECOND_NAME(ncclSend);
ACCL_SECOND_NAME(ncclRecv);
ACCL_SECOND_NAME(ncclRedOpCreatePreMulSum);
ACCL_SECOND_NAME(ncclRedOpDestroy);

}  // namespace accl::nccl
