// Scenarios without ACCL, of one rank, for the rules of CUDA that the simulated driver must keep.

#include <sys/resource.h>

#include <thread>

#include "rank.h"

namespace accl::test {
namespace {

SCENARIO(host_touches_gpu_memory) {
  const rlimit no_core_file{};
  setrlimit(RLIMIT_CORE, &no_core_file);
  *static_cast<volatile char*>(me.array(1).all().data) = 0;
}

// Whether a stream's work ends within `limit` while another stream waits for a value.
bool passes_waiting_stream(Rank& me, std::chrono::milliseconds limit) {
  const auto target = reinterpret_cast<CUdeviceptr>(me.array(1).all().data);
  CUstream other = me.new_stream();
  me.await_stream();
  const Gate gate(me.stream);
  cuda(cuMemsetD8Async(target, 0, 1, other));
  const auto deadline = std::chrono::steady_clock::now() + limit;
  bool passed = false;
  while (!passed && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    passed = cuStreamQuery(other) == CUDA_SUCCESS;
  }
  gate.open();
  cuda(cuCtxSynchronize());
  return passed;
}

SCENARIO(wait_holds_up_its_queue) {
  expect(!passes_waiting_stream(me, std::chrono::milliseconds(200)), "it was not held up");
}

SCENARIO(wait_spares_other_queues) {
  expect(passes_waiting_stream(me, std::chrono::seconds(20)), "it was held up");
}

SCENARIO(allocation_spoils_a_capture) {
  CUdeviceptr memory = 0;
  CUgraph graph = nullptr;
  cuda(cuStreamBeginCapture(me.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  expect(cuMemAlloc(&memory, 1) == CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, "it was allowed");
  expect(cuStreamEndCapture(me.stream, &graph) == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
         "the capture has survived");
}

}  // namespace
}  // namespace accl::test
