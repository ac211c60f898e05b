#include "rank.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

namespace accl::test {
namespace {

constexpr std::size_t kMarginBytes = 256;
constexpr std::byte kUnwritten{0x5a};

}  // namespace

void cuda(CUresult result, std::source_location where) {
  const char* name = "an unknown error";
  if (result != CUDA_SUCCESS) cuGetErrorName(result, &name);
  expect(result == CUDA_SUCCESS, name, " at ", where.file_name(), ":", where.line());
}

Error expect_error(ErrorCode code, const std::string& words, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    expect(error.code() == code && std::string(error.what()).find(words) != std::string::npos,
           "expected code ", static_cast<int>(code), " and \"", words, "\", but got code ",
           static_cast<int>(error.code()), ": ", error.what());
    return error;
  }
  throw std::logic_error(text("expected \"", words, "\", but there was no error"));
}

void fail_next_call(const char* function, CUresult result) {
  void* const found = dlsym(RTLD_DEFAULT, "simFailNextCall");
  expect(found != nullptr, "only the simulated driver fails on request");
  reinterpret_cast<decltype(&fail_next_call)>(found)(function, result);
}

Pinned::Pinned(std::size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  cuda(cuMemHostRegister(start, bytes, CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP));
  bytes_ = {static_cast<std::byte*>(start), bytes};
}

Pinned::~Pinned() {
  cuMemHostUnregister(bytes_.data());
  munmap(bytes_.data(), bytes_.size());
}

Values values_of(int rank, int round) {
  return [=](std::size_t i) {
    return static_cast<std::int32_t>((((i % 999983) + 1) * (rank + 1)) + (round * 7919));
  };
}

Values sums_of(int ranks, int round) {
  return [=](std::size_t i) {
    return static_cast<std::int32_t>((((i % 999983) + 1) * ranks * (ranks + 1) / 2) +
                                     (ranks * round * 7919));
  };
}

Array::Array(int device, std::size_t count, DataType type, std::size_t misalignment)
    : margin_(kMarginBytes + misalignment),
      total_bytes_(margin_ + (count * size_of(type)) + kMarginBytes),
      staging_(2 * total_bytes_) {
  cuda(cuMemAlloc(&start_, total_bytes_));
  buffer_ = {reinterpret_cast<void*>(start_ + margin_), count, type, device};
}

Array::~Array() { cuMemFree(start_); }

Buffer Array::part(std::size_t first, std::size_t count) const {
  return {static_cast<std::byte*>(buffer_.data) + (first * size_of(buffer_.type)), count,
          buffer_.type, buffer_.device};
}

void Array::write(std::span<const std::byte> bytes, CUstream stream) {
  cuda(cuMemsetD8Async(start_, std::to_integer<unsigned char>(kUnwritten), total_bytes_, stream));
  if (bytes.empty()) return;
  std::memcpy(staging_.bytes().data(), bytes.data(), bytes.size());
  cuda(cuMemcpyHtoDAsync(start_ + margin_, staging_.bytes().data(), bytes.size(), stream));
}

void Array::write(const Values& values, CUstream stream) {
  std::vector<std::int32_t> elements(buffer_.count);
  for (std::size_t i = 0; i < elements.size(); ++i) elements[i] = values(i);
  write(std::as_bytes(std::span(elements)), stream);
}

void Array::fetch(CUstream stream) {
  cuda(cuMemcpyDtoHAsync(&staging_.bytes()[total_bytes_], start_, total_bytes_, stream));
}

std::span<const std::byte> Array::fetched() const {
  const std::span<const std::byte> all = staging_.bytes().last(total_bytes_);
  const auto is_unwritten = [](std::byte byte) { return byte == kUnwritten; };
  expect(std::ranges::all_of(all.first(margin_), is_unwritten) &&
             std::ranges::all_of(all.last(kMarginBytes), is_unwritten),
         "memory beside an array was written");
  return all.subspan(margin_, buffer_.bytes());
}

void Array::expect_values(const Values& values, const std::string& what) const {
  const std::span<const std::byte> bytes = fetched();
  for (std::size_t i = 0; i < buffer_.count; ++i) {
    std::int32_t found = 0;
    std::memcpy(&found, &bytes[i * sizeof found], sizeof found);
    if (found == values(i)) continue;
    expect(false, "wrong result of ", what, ": element ", i, " of ", buffer_.count, " is ", found,
           ", not ", values(i));
  }
}

Gate::Gate(CUstream stream) {
  std::ranges::fill(word_.bytes(), std::byte{0});
  CUstreamBatchMemOpParams wait{};
  wait.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
  wait.waitValue.value = 1;
  cuda(cuMemHostGetDevicePointer(&wait.waitValue.address, word_.bytes().data(), 0));
  cuda(cuStreamBatchMemOp(stream, 1, &wait, 0));
}

void Gate::open() const {
  std::atomic_ref(*reinterpret_cast<std::uint32_t*>(word_.bytes().data())) = 1;
}

void make_current(int device) {
  CUcontext context = nullptr;
  cuda(cuDevicePrimaryCtxRetain(&context, device));
  cuda(cuCtxSetCurrent(context));
}

Rank::Rank(std::string job, int rank, int size, int device, bool shares_context)
    : rank(rank), size(size), device(device), shares_context(shares_context), job_(std::move(job)) {
  make_current(device);
  stream = new_stream();
}

void Rank::join_on_host() {
  comm.reset();
  comm.emplace(UniqueId::derive(text(job_, "/", groups_++)), rank, size,
               Config{.timeout = std::chrono::seconds(60)});
}

void Rank::join() {
  join_on_host();
  comm->attach_device(device);
}

CUstream Rank::new_stream() const {
  CUstream made = nullptr;
  cuda(cuStreamCreate(&made, CU_STREAM_NON_BLOCKING));
  return made;
}

Array& Rank::array(std::size_t count, DataType type, std::size_t misalignment) {
  Array& made = *arrays_.emplace_back(std::make_unique<Array>(device, count, type, misalignment));
  made.write(std::span<const std::byte>(), stream);
  return made;
}

Array& Rank::array(std::size_t count, const Values& values, std::size_t misalignment) {
  Array& made = array(count, DataType::kInt32, misalignment);
  made.write(values, stream);
  return made;
}

void Rank::free_arrays() {
  comm->synchronize();
  comm->barrier();
  arrays_.clear();
  comm->barrier();
}

void Rank::expect_values(Array& array, const Values& values, const std::string& what) const {
  array.fetch(stream);
  await_stream();
  array.expect_values(values, what);
}

void Rank::expect_sum(Communicator& group, std::size_t count) {
  Array& data = array(count, values_of(group.rank()));
  group.all_reduce(data.all(), data.all(), {}, options()).wait();
  expect_values(data, sums_of(group.size()), text("all_reduce in group ", group.name()));
}

Graph::Graph(CUstream stream, const std::function<void()>& enqueue) {
  CUgraph graph = nullptr;
  cuda(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
  enqueue();
  cuda(cuStreamEndCapture(stream, &graph));
  cuda(cuGraphInstantiateWithFlags(&executable_, graph, 0));
  cuda(cuGraphDestroy(graph));
}

Graph::~Graph() { cuGraphExecDestroy(executable_); }

}  // namespace accl::test
