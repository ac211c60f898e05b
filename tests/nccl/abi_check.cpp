// Compiles only if our declarations agree with NVIDIA's header. test_libnccl_abi.py writes
// renamed.h, which turns each of NVIDIA's ncclX into their_ncclX, and functions.h.

// clang-format off
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "abi.h"

template <typename Ours, typename Theirs>
constexpr bool passed_alike() {
  return sizeof(Ours) == sizeof(Theirs) && alignof(Ours) == alignof(Theirs) &&
         std::is_pointer_v<Ours> == std::is_pointer_v<Theirs> &&
         std::is_enum_v<Ours> == std::is_enum_v<Theirs> &&
         std::is_class_v<Ours> == std::is_class_v<Theirs>;
}

template <typename OurResult, typename... Ours, typename TheirResult, typename... Theirs>
constexpr bool called_alike(OurResult (*)(Ours...), TheirResult (*)(Theirs...)) {
  return passed_alike<OurResult, TheirResult>() && (passed_alike<Ours, Theirs>() && ...);
}

#include "renamed.h"
#include "functions.h"
// clang-format on

using namespace accl::nccl;

#define SAME(ours, theirs) static_assert(static_cast<long>(ours) == static_cast<long>(theirs))
#define SAME_FIELD(ours, theirs)                                 \
  SAME(offsetof(Options, ours), offsetof(ncclConfig_t, theirs)); \
  static_assert(std::is_same_v<decltype(Options::ours), decltype(ncclConfig_t::theirs)>)

static_assert(kVersion <= NCCL_VERSION_CODE);
SAME(kVersion, NCCL_VERSION(2, 28, 9));

SAME(Result::kSuccess, ncclSuccess);
SAME(Result::kCudaError, ncclUnhandledCudaError);
SAME(Result::kSystemError, ncclSystemError);
SAME(Result::kInternalError, ncclInternalError);
SAME(Result::kInvalidArgument, ncclInvalidArgument);
SAME(Result::kInvalidUsage, ncclInvalidUsage);
SAME(Result::kRemoteError, ncclRemoteError);
SAME(Result::kInProgress, ncclInProgress);

SAME(Type::kInt8, ncclInt8);
SAME(Type::kUInt8, ncclUint8);
SAME(Type::kInt32, ncclInt32);
SAME(Type::kUInt32, ncclUint32);
SAME(Type::kInt64, ncclInt64);
SAME(Type::kUInt64, ncclUint64);
SAME(Type::kFloat16, ncclFloat16);
SAME(Type::kFloat32, ncclFloat32);
SAME(Type::kFloat64, ncclFloat64);
SAME(Type::kBFloat16, ncclBfloat16);
SAME(Type::kFloat8E4M3, ncclFloat8e4m3);
SAME(Type::kFloat8E5M2, ncclFloat8e5m2);
SAME(Type::kFloat8E5M2, ncclNumTypes - 1);

SAME(Op::kSum, ncclSum);
SAME(Op::kProduct, ncclProd);
SAME(Op::kMax, ncclMax);
SAME(Op::kMin, ncclMin);
SAME(Op::kAverage, ncclAvg);
SAME(Op::kFirstCreated, ncclNumOps);

SAME(Residence::kDevice, ncclScalarDevice);
SAME(Residence::kHostImmediate, ncclScalarHostImmediate);

SAME(sizeof(Id), sizeof(ncclUniqueId));
SAME(kUnset, NCCL_CONFIG_UNDEF_INT);
SAME(kNoColor, NCCL_SPLIT_NOCOLOR);
SAME(kShrinkAborts, NCCL_SHRINK_ABORT);

constexpr ncclConfig_t kInitial = NCCL_CONFIG_INITIALIZER;
SAME(kConfigMagic, kInitial.magic);
static_assert(sizeof(Options) <= kInitial.size);
SAME_FIELD(size, size);
SAME_FIELD(magic, magic);
SAME_FIELD(version, version);
SAME_FIELD(blocking, blocking);
SAME_FIELD(cluster_size, cgaClusterSize);
SAME_FIELD(least_blocks, minCTAs);
SAME_FIELD(most_blocks, maxCTAs);
SAME_FIELD(network, netName);
SAME_FIELD(split_shares, splitShare);
SAME_FIELD(traffic_class, trafficClass);
SAME_FIELD(name, commName);

#ifdef NCCL_COMM_PROPERTIES_INITIALIZER
#define SAME_PROPERTY(ours, theirs)                                         \
  SAME(offsetof(Properties, ours), offsetof(ncclCommProperties_t, theirs)); \
  SAME(sizeof(Properties::ours), sizeof(ncclCommProperties_t::theirs))

static_assert(called_alike(accl::nccl::ncclCommQueryProperties, their_ncclCommQueryProperties));
SAME(kConfigMagic, NCCL_API_MAGIC);
SAME_PROPERTY(size, size);
SAME_PROPERTY(magic, magic);
SAME_PROPERTY(version, version);
SAME_PROPERTY(rank, rank);
SAME_PROPERTY(ranks, nRanks);
SAME_PROPERTY(device, cudaDev);
SAME_PROPERTY(nvml_device, nvmlDev);
SAME_PROPERTY(has_device_api, deviceApiSupport);
SAME_PROPERTY(has_multimem, multimemSupport);
SAME_PROPERTY(gin_type, ginType);
SAME_PROPERTY(lsa_teams, nLsaTeams);
SAME_PROPERTY(has_one_sided_calls, hostRmaSupport);
SAME_PROPERTY(railed_gin_type, railedGinType);
SAME_PROPERTY(hash, commHash);
SAME(0, NCCL_GIN_TYPE_NONE);
SAME(0, NCCL_GIN_CONNECTION_NONE);
#endif
