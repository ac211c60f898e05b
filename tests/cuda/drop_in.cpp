// Scenarios that go through NCCL's API. `Rank::comm` only passes ids round, and holds barriers.

#include <csignal>
#include <cstring>
#include <thread>

#include "nccl/abi.h"
#include "rank.h"

namespace accl::test {
namespace {

using namespace accl::nccl;

constexpr std::size_t kNcclCount = 40001;

void nccl_ok(Result result) {
  expect(result == Result::kSuccess, ncclGetErrorString(result), ": ", ncclGetLastError(nullptr));
}

Handle init_rank(Rank& me) {
  me.join_on_host();
  Id id{};
  if (me.rank == 0) nccl_ok(ncclGetUniqueId(&id));
  me.comm->broadcast({&id, sizeof id}, {&id, sizeof id}, 0);
  Handle comm = nullptr;
  nccl_ok(ncclCommInitRank(&comm, me.size, id, me.rank));
  return comm;
}

Result sum_in_place(const Buffer& data, Handle comm, CUstream stream, Op op = Op::kSum) {
  return ncclAllReduce(data.data, data.data, data.count, Type::kInt32, op, comm, stream);
}

void check_transfers_on_two_streams(Rank& me, Handle comm) {
  const int previous = (me.rank + me.size - 1) % me.size;
  const Array& sent = me.array(kNcclCount, values_of(me.rank));
  Array& received = me.array(kNcclCount);
  CUstream other = me.new_stream();
  me.await_stream();
  me.comm->barrier();
  nccl_ok(ncclGroupStart());
  nccl_ok(
      ncclSend(sent.all().data, kNcclCount, Type::kInt32, (me.rank + 1) % me.size, comm, other));
  nccl_ok(ncclRecv(received.all().data, kNcclCount, Type::kInt32, previous, comm, me.stream));
  nccl_ok(ncclGroupEnd());
  me.expect_values(received, values_of(previous), "ncclRecv");
}

void check_factor_on_the_gpu(Rank& me, Handle comm) {
  const Array& factor = me.array(1, [](std::size_t) { return 3; });
  Array& data = me.array(kNcclCount, values_of(me.rank));
  Op op{};
  nccl_ok(ncclRedOpCreatePreMulSum(&op, factor.all().data, Type::kInt32, Residence::kDevice, comm));
  nccl_ok(sum_in_place(data.all(), comm, me.stream, op));
  nccl_ok(ncclRedOpDestroy(op, comm));
  const Values sums = sums_of(me.size);
  me.expect_values(data, [&](std::size_t i) { return 3 * sums(i); }, "a premultiplied sum");
}

// From pinned memory to ncclMemAlloc's, and on to an array.
void check_other_memory(Rank& me, Handle comm) {
  const Pinned pinned(sizeof(std::int32_t));
  const std::int32_t one = 1;
  std::memcpy(pinned.bytes().data(), &one, sizeof one);
  Array& result = me.array(1);
  void* memory = nullptr;
  void* registration = nullptr;
  nccl_ok(ncclMemAlloc(&memory, sizeof one));
  nccl_ok(ncclCommRegister(comm, memory, sizeof one, &registration));
  nccl_ok(ncclAllReduce(pinned.bytes().data(), memory, 1, Type::kInt32, Op::kSum, comm, me.stream));
  nccl_ok(ncclAllReduce(memory, result.all().data, 1, Type::kInt32, Op::kSum, comm, me.stream));
  me.expect_values(result, [&](std::size_t) { return me.size * me.size; }, "sums of other memory");
  nccl_ok(ncclCommDeregister(comm, registration));
  me.comm->barrier();
  nccl_ok(ncclMemFree(memory));
}

SCENARIO(nccl_calls) {
  Handle comm = init_rank(me);
  Array& data = me.array(kNcclCount, values_of(me.rank));
  nccl_ok(sum_in_place(data.all(), comm, me.stream));
  me.expect_values(data, sums_of(me.size), "ncclAllReduce");
  check_transfers_on_two_streams(me, comm);
  check_factor_on_the_gpu(me, comm);
  check_other_memory(me, comm);
  me.comm->barrier();
  {
    const Graph graph(me.stream, [&] { nccl_ok(sum_in_place(data.all(), comm, me.stream)); });
    for (int round = 1; round < 3; ++round) {
      data.write(values_of(me.rank, round), me.stream);
      graph.replay(me.stream);
      me.expect_values(data, sums_of(me.size, round), "a replayed ncclAllReduce");
    }
  }
  me.comm->barrier();
  nccl_ok(ncclCommDestroy(comm));
}

// A job of one rank, which drives every GPU that it sees from one thread.
SCENARIO(nccl_on_all_gpus) {
  int gpus = 0;
  cuda(cuDeviceGetCount(&gpus));
  std::vector<Handle> comms(gpus);
  nccl_ok(ncclCommInitAll(comms.data(), gpus, nullptr));
  std::vector<std::unique_ptr<Array>> arrays;
  for (int gpu = 0; gpu < gpus; ++gpu) {
    make_current(gpu);
    arrays.push_back(std::make_unique<Array>(gpu, kNcclCount, DataType::kInt32, 0));
  }
  for (int round = 0; CUstream stream : {CUstream{}, CU_STREAM_PER_THREAD}) {
    ++round;
    nccl_ok(ncclGroupStart());
    for (int gpu = 0; gpu < gpus; ++gpu) {
      make_current(gpu);
      arrays[gpu]->write(values_of(gpu, round), stream);
      nccl_ok(sum_in_place(arrays[gpu]->all(), comms[gpu], stream));
    }
    nccl_ok(ncclGroupEnd());
    for (int gpu = 0; gpu < gpus; ++gpu) {
      make_current(gpu);
      arrays[gpu]->fetch(stream);
      cuda(cuStreamSynchronize(stream));
      arrays[gpu]->expect_values(sums_of(gpus, round), "ncclAllReduce from one thread");
    }
  }
  expect(sum_in_place(arrays[1]->all(), comms[0], nullptr) == Result::kInvalidArgument,
         "a buffer on another GPU was taken");
  for (Handle comm : comms) nccl_ok(ncclCommAbort(comm));
}

// The stream stays blocked until the program has aborted.
SCENARIO(nccl_killed_rank) {
  Handle comm = init_rank(me);
  Array& data = me.array(kNcclCount, values_of(me.rank));
  nccl_ok(sum_in_place(data.all(), comm, me.stream));
  me.expect_values(data, sums_of(me.size), "ncclAllReduce");
  const bool dies = me.rank == me.size - 1;
  if (!dies) nccl_ok(sum_in_place(data.all(), comm, me.stream));
  me.comm->barrier();
  me.comm.reset();
  if (dies) (void)std::raise(SIGKILL);
  Result state = Result::kSuccess;
  while (state == Result::kSuccess) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    nccl_ok(ncclCommGetAsyncError(comm, &state));
  }
  const std::string message = ncclGetLastError(comm);
  expect(state == Result::kRemoteError &&
             message.find(text("rank ", me.size - 1)) != std::string::npos,
         "the error is ", ncclGetErrorString(state), ": ", message);
  expect(cuStreamQuery(me.stream) == CUDA_ERROR_NOT_READY, "the stream has gone on");
  nccl_ok(ncclCommAbort(comm));
}

void expect_nccl_sum(Rank& me, Handle comm, int ranks, int round) {
  Array& data = me.array(kNcclCount, values_of(me.rank, round));
  nccl_ok(sum_in_place(data.all(), comm, me.stream));
  me.expect_values(data, sums_of(ranks, round), "ncclAllReduce");
}

// The last rank stops making calls. The others revoke theirs, leave it out, and take it in anew.
SCENARIO(nccl_revoke_and_grow) {
  Handle comm = init_rank(me);
  expect_nccl_sum(me, comm, me.size, 0);
  const Array& stuck = me.array(kNcclCount, values_of(me.rank));
  me.comm->barrier();
  const int last = me.size - 1;
  Handle shrunk = nullptr;
  Id id{};
  if (me.rank != last) {
    nccl_ok(sum_in_place(stuck.all(), comm, me.stream));
    expect(cuStreamQuery(me.stream) == CUDA_ERROR_NOT_READY, "the stream has gone on");
  }
  me.comm->barrier();
  if (me.rank != last) {
    nccl_ok(ncclCommRevoke(comm, 0));
    me.await_stream();
    Result state = Result::kInProgress;
    nccl_ok(ncclCommGetAsyncError(comm, &state));
    nccl_ok(state);
    nccl_ok(ncclCommShrink(comm, &last, 1, &shrunk, nullptr, 0));
    expect_nccl_sum(me, shrunk, last, 1);
    if (me.rank == 0) nccl_ok(ncclCommGetUniqueId(shrunk, &id));
  }
  me.comm->broadcast({&id, sizeof id}, {&id, sizeof id}, 0);
  nccl_ok(ncclCommDestroy(comm));
  nccl_ok(ncclCommGrow(shrunk, me.size, &id, me.rank == last ? last : -1, &comm, nullptr));
  expect_nccl_sum(me, comm, me.size, 2);
  if (shrunk != nullptr) expect_nccl_sum(me, shrunk, last, 3);
  me.comm->barrier();
  nccl_ok(ncclCommDestroy(shrunk));
  nccl_ok(ncclCommDestroy(comm));
}

// A replay that waits for a rank which never launches its own.
SCENARIO(nccl_revoked_replay) {
  Handle comm = init_rank(me);
  expect_nccl_sum(me, comm, me.size, 0);
  const Array& data = me.array(kNcclCount, values_of(me.rank));
  {
    const Graph graph(me.stream, [&] { nccl_ok(sum_in_place(data.all(), comm, me.stream)); });
    me.comm->barrier();
    if (me.rank == 0) {
      graph.replay(me.stream);
      nccl_ok(ncclCommRevoke(comm, 0));
      me.await_stream();
      expect(sum_in_place(data.all(), comm, me.stream) == Result::kInvalidUsage,
             "a revoked communicator took a call");
    }
    me.comm->barrier();
  }
  nccl_ok(ncclCommAbort(comm));
}

SCENARIO(nccl_out_of_memory) {
  void* memory = nullptr;
  fail_next_call("cuMemAlloc", CUDA_ERROR_OUT_OF_MEMORY);
  expect(ncclMemAlloc(&memory, 1 + me.rank) == Result::kCudaError, "ncclMemAlloc did not fail");
  const std::string message = ncclGetLastError(nullptr);
  expect(message.find("OUT_OF_MEMORY") != std::string::npos, "the error is: ", message);
}

}  // namespace
}  // namespace accl::test
