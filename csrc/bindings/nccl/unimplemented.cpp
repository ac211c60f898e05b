// What NCCL exports up to release 2.32 and ACCL does not implement. A program that links to one of
// these loads, and gets an error if it calls it. None reads its arguments, so none declares them.

#include <type_traits>

#include "errors.h"

namespace accl::nccl {

struct Team {
  int size;
  int rank;
  int stride;
};

namespace {

// A function that cannot return a Result returns a value that no rank or count has.
template <typename Value>
Value decline(const char* function) {
  [[maybe_unused]] const Result result =
      guarded(function, [] { fail(Result::kInvalidUsage, "ACCL does not implement this"); });
  if constexpr (std::is_same_v<Value, Result>) {
    return result;
  } else if constexpr (std::is_same_v<Value, int>) {
    return -1;
  } else if constexpr (std::is_same_v<Value, Team>) {
    return {-1, -1, -1};
  }
}

}  // namespace

#define ACCL_DECLINE(Value, function)                                  \
  extern "C" __attribute__((visibility("default"))) Value function() { \
    return decline<Value>(#function);                                  \
  }                                                                    \
  ACCL_SECOND_NAME(function)

// The device API.
ACCL_DECLINE(Result, ncclDevCommCreate);
ACCL_DECLINE(Result, ncclDevCommDestroy);
ACCL_DECLINE(Result, ncclWinGetUserPtr);
ACCL_DECLINE(Result, ncclGetLsaDevicePointer);
ACCL_DECLINE(Result, ncclGetLsaMultimemDevicePointer);
ACCL_DECLINE(Result, ncclGetMultimemDevicePointer);
ACCL_DECLINE(Result, ncclGetPeerDevicePointer);
ACCL_DECLINE(Result, ncclGetCftDeviceLeInfo);
ACCL_DECLINE(Result, ncclGetMultimemDeviceLeInfo);
ACCL_DECLINE(Result, ncclGetPeerDeviceLeInfo);
ACCL_DECLINE(Result, ncclLsaBarrierCreateRequirement);
ACCL_DECLINE(Result, ncclGinBarrierCreateRequirement);
ACCL_DECLINE(Result, ncclCftBarrierCreateRequirement);
ACCL_DECLINE(Result, ncclGinInboxA2ACreateRequirement);
ACCL_DECLINE(Result, ncclGinOutboxCreateRequirement);
ACCL_DECLINE(Result, ncclLLA2ACreateRequirement);
ACCL_DECLINE(Team, ncclTeamWorld);
ACCL_DECLINE(Team, ncclTeamLsa);
ACCL_DECLINE(Team, ncclTeamRail);
ACCL_DECLINE(Team, ncclTeamCft);
ACCL_DECLINE(Team, ncclTeamCftMultimem);
ACCL_DECLINE(int, ncclTeamRankToWorld);
ACCL_DECLINE(int, ncclTeamRankToLsa);
ACCL_DECLINE(int, ncclLLA2ACalcSlots);

// One-sided calls.
ACCL_DECLINE(Result, ncclPutSignal);
ACCL_DECLINE(Result, ncclSignal);
ACCL_DECLINE(Result, ncclWaitSignal);

// Collectives with a config of their own.
ACCL_DECLINE(Result, ncclAllGatherConfig);
ACCL_DECLINE(Result, ncclAllReduceConfig);
ACCL_DECLINE(Result, ncclAlltoAllConfig);
ACCL_DECLINE(Result, ncclBroadcastConfig);
ACCL_DECLINE(Result, ncclGatherConfig);
ACCL_DECLINE(Result, ncclReduceConfig);
ACCL_DECLINE(Result, ncclReduceScatterConfig);
ACCL_DECLINE(Result, ncclScatterConfig);

// A communicator's memory.
ACCL_DECLINE(Result, ncclCommSuspend);
ACCL_DECLINE(Result, ncclCommResume);
ACCL_DECLINE(Result, ncclCommMemStats);

// NCCL's own settings.
ACCL_DECLINE(Result, ncclSetEncryption);
ACCL_DECLINE(Result, ncclParamBind);
ACCL_DECLINE(Result, ncclParamGet);
ACCL_DECLINE(Result, ncclParamGetStr);
ACCL_DECLINE(Result, ncclParamGetParameter);
ACCL_DECLINE(Result, ncclParamGetAllParameterKeys);
ACCL_DECLINE(Result, ncclParamGetI8);
ACCL_DECLINE(Result, ncclParamGetI16);
ACCL_DECLINE(Result, ncclParamGetI32);
ACCL_DECLINE(Result, ncclParamGetI64);
ACCL_DECLINE(Result, ncclParamGetU8);
ACCL_DECLINE(Result, ncclParamGetU16);
ACCL_DECLINE(Result, ncclParamGetU32);
ACCL_DECLINE(Result, ncclParamGetU64);
ACCL_DECLINE(void, ncclParamDumpAll);
ACCL_DECLINE(void, ncclResetDebugInit);
ACCL_DECLINE(void, ncclResetDebugInitInternal);

}  // namespace accl::nccl
