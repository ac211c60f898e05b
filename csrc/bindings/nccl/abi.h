#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>

// NCCL's binary interface, in our own names. tests/nccl checks it against NVIDIA's header.
namespace accl::nccl {

// 2.28.9, the newest release whose host API we cover. Programs that see a later one use more.
inline constexpr int kVersion = 22809;

// NOLINTBEGIN(performance-enum-size): these are C enums.
enum class Result : int {
  kSuccess,
  kCudaError,
  kSystemError,
  kInternalError,
  kInvalidArgument,
  kInvalidUsage,
  kRemoteError,
  kInProgress,
};

enum class Type : int {
  kInt8,
  kUInt8,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBFloat16,
  kFloat8E4M3,
  kFloat8E5M2,
};

// Values from kFirstCreated on are premultiplied sums that a communicator has made.
enum class Op : int { kSum, kProduct, kMax, kMin, kAverage, kFirstCreated };

enum class Residence : int { kDevice, kHostImmediate };
// NOLINTEND(performance-enum-size)

using Handle = struct OpaqueComm*;
using Stream = void*;

struct Id {
  std::array<std::byte, 128> bytes;
};

inline constexpr unsigned kConfigMagic = 0xcafebeef;
inline constexpr int kUnset = INT_MIN;
inline constexpr int kNoColor = -1;
inline constexpr int kShrinkAborts = 1;

// The start of ncclConfig_t. Releases only append to it, and `size` says how much is there.
struct Options {
  std::size_t size;
  unsigned magic;
  unsigned version;
  int blocking;
  int cluster_size;
  int least_blocks;
  int most_blocks;
  const char* network;
  int split_shares;
  int traffic_class;
  const char* name;
};

// The start of ncclCommProperties_t, which is from 2.29, and grows in the same way. The fields that
// follow, and those that ACCL leaves alone, offer parts of the device API unless they are zero.
struct Properties {
  std::size_t size;
  unsigned magic;
  unsigned version;
  int rank;
  int ranks;
  int device;
  int nvml_device;
  bool has_device_api;
  bool has_multimem;
  int gin_type;
  int lsa_teams;
  bool has_one_sided_calls;
  int railed_gin_type;
  std::uint64_t hash;
};

#pragma GCC visibility push(default)
extern "C" {

Result ncclGetVersion(int* version);
const char* ncclGetErrorString(Result result);
const char* ncclGetLastError(Handle comm);

Result ncclGetUniqueId(Id* id);
Result ncclCommInitRank(Handle* comm, int size, Id id, int rank);
Result ncclCommInitRankConfig(Handle* comm, int size, Id id, int rank, const Options* options);
Result ncclCommInitRankScalable(Handle* comm, int size, int rank, int id_count, const Id* ids,
                                const Options* options);
Result ncclCommInitAll(Handle* comms, int size, const int* devices);
Result ncclCommSplit(Handle comm, int color, int key, Handle* child, const Options* options);
Result ncclCommShrink(Handle comm, const int* excluded, int excluded_count, Handle* child,
                      const Options* options, int flags);

Result ncclCommGetUniqueId(Handle comm, Id* id);
Result ncclCommGrow(Handle comm, int size, const Id* id, int rank, Handle* child,
                    const Options* options);
Result ncclCommRevoke(Handle comm, int flags);
Result ncclCommFinalize(Handle comm);
Result ncclCommDestroy(Handle comm);
Result ncclCommAbort(Handle comm);
Result ncclCommGetAsyncError(Handle comm, Result* state);
Result ncclCommCount(Handle comm, int* size);
Result ncclCommUserRank(Handle comm, int* rank);
Result ncclCommCuDevice(Handle comm, int* device);
Result ncclCommQueryProperties(Handle comm, Properties* properties);

Result ncclMemAlloc(void** memory, std::size_t bytes);
Result ncclMemFree(void* memory);
Result ncclCommRegister(Handle comm, void* memory, std::size_t bytes, void** registration);
Result ncclCommDeregister(Handle comm, void* registration);
Result ncclCommWindowRegister(Handle comm, void* memory, std::size_t bytes, void** window,
                              int flags);
Result ncclCommWindowDeregister(Handle comm, void* window);

Result ncclRedOpCreatePreMulSum(Op* op, const void* scalar, Type type, Residence residence,
                                Handle comm);
Result ncclRedOpDestroy(Op op, Handle comm);

Result ncclAllReduce(const void* input, void* output, std::size_t count, Type type, Op op,
                     Handle comm, Stream stream);
Result ncclReduce(const void* input, void* output, std::size_t count, Type type, Op op, int root,
                  Handle comm, Stream stream);
Result ncclReduceScatter(const void* input, void* output, std::size_t count, Type type, Op op,
                         Handle comm, Stream stream);
Result ncclAllGather(const void* input, void* output, std::size_t count, Type type, Handle comm,
                     Stream stream);
Result ncclAlltoAll(const void* input, void* output, std::size_t count, Type type, Handle comm,
                    Stream stream);
Result ncclBroadcast(const void* input, void* output, std::size_t count, Type type, int root,
                     Handle comm, Stream stream);
Result ncclBcast(void* data, std::size_t count, Type type, int root, Handle comm, Stream stream);
Result ncclGather(const void* input, void* output, std::size_t count, Type type, int root,
                  Handle comm, Stream stream);
Result ncclScatter(const void* input, void* output, std::size_t count, Type type, int root,
                   Handle comm, Stream stream);
Result ncclSend(const void* data, std::size_t count, Type type, int peer, Handle comm,
                Stream stream);
Result ncclRecv(void* data, std::size_t count, Type type, int peer, Handle comm, Stream stream);

Result ncclGroupStart();
Result ncclGroupEnd();
Result ncclGroupSimulateEnd(void* estimate);

}  // extern "C"
#pragma GCC visibility pop

// Profilers wrap ncclX and call the library by its second name, pncclX.
#define ACCL_SECOND_NAME(function) \
  extern "C" __attribute__((alias(#function), visibility("default"))) decltype(function) p##function

}  // namespace accl::nccl
