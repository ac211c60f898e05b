// Devices and their contexts.

#include "context.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <utility>

#include "machine.h"

namespace sim {
namespace {

std::array<char, 16> bus_of(int gpu) {
  std::array<char, 16> bus{};
  (void)std::snprintf(bus.data(), bus.size(), "5A00:%02X:00.0", (0xA0 + gpu) & 0xFF);
  return bus;
}

CUcontext handle_of(Context* context) { return reinterpret_cast<CUcontext>(context); }

Context& context_of(CUcontext handle) {
  refuse_if(handle == nullptr, CUDA_ERROR_INVALID_CONTEXT);
  return *reinterpret_cast<Context*>(handle);
}

}  // namespace

std::vector<Context>& Context::all() {
  static auto& contexts = *[] {
    const Machine& machine = Machine::get();
    auto* made = new std::vector<Context>;
    for (const int gpu : machine.visible) {
      made->push_back({.device = static_cast<CUdevice>(made->size()),
                       .gpu = gpu,
                       .queues = std::vector<HardwareQueue>(machine.hardware_queues),
                       .free_multiprocessors = machine.multiprocessors});
    }
    return made;
  }();
  return contexts;
}

Context& Context::of(CUdevice device) {
  refuse_if(device < 0 || std::cmp_greater_equal(device, all().size()), CUDA_ERROR_INVALID_DEVICE);
  return all()[device];
}

std::vector<Context*>& Context::stack() {
  // Never destroyed, since other thread-local objects call the driver when they are.
  thread_local auto& pushed = *new std::vector<Context*>;
  return pushed;
}

Context& Context::current() {
  refuse_if(stack().empty(), CUDA_ERROR_INVALID_CONTEXT);
  stack().back()->checked();
  return *stack().back();
}

const Context& Context::checked() const {
  refuse_if(error != CUDA_SUCCESS, error);
  return *this;
}

void Context::fault(CUresult result, const std::string& reason) {
  (void)std::fprintf(stderr, "simulated GPU %d: %s\n", gpu, reason.c_str());
  error = result;
}

}  // namespace sim

using sim::Context;
using sim::entry;
using sim::Machine;
using sim::refuse_if;

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

CUresult cuInit(unsigned /*flags*/) {
  return entry(__func__, [] { refuse_if(Context::all().empty(), CUDA_ERROR_NO_DEVICE); });
}

CUresult cuDeviceGetCount(int* count) {
  return entry(__func__, [&] { *count = static_cast<int>(Context::all().size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return entry(__func__, [&] { *device = Context::of(ordinal).device; });
}

CUresult cuDeviceGetName(char* name, int size, CUdevice /*device*/) {
  return entry(__func__, [&] { (void)std::snprintf(name, size, "Simulated GPU"); });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return entry(__func__, [&] {
    *uuid = {};
    uuid->bytes[0] = static_cast<char>(1 + Context::of(device).gpu);
  });
}

CUresult cuDeviceGetPCIBusId(char* bus, int size, CUdevice device) {
  return entry(__func__, [&] {
    (void)std::snprintf(bus, size, "%s", sim::bus_of(Context::of(device).gpu).data());
  });
}

CUresult cuDeviceGetByPCIBusId(CUdevice* device, const char* bus) {
  return entry(__func__, [&] {
    const auto found = std::ranges::find_if(Context::all(), [&](const Context& context) {
      return strcasecmp(sim::bus_of(context.gpu).data(), bus) == 0;
    });
    refuse_if(found == Context::all().end(), CUDA_ERROR_INVALID_DEVICE);
    *device = found->device;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice /*device*/) {
  return entry(__func__, [&] {
    refuse_if(attribute != CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, CUDA_ERROR_NOT_SUPPORTED);
    *value = Machine::get().multiprocessors;
  });
}

CUresult cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute attribute, CUdevice from,
                                 CUdevice to) {
  return entry(__func__, [&] {
    refuse_if(from == to, CUDA_ERROR_INVALID_DEVICE);
    refuse_if(attribute != CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
              CUDA_ERROR_NOT_SUPPORTED);
    *value = Machine::get().has_nvlink(Context::of(from).gpu, Context::of(to).gpu) ? 1 : 0;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return entry(__func__, [&] { *context = sim::handle_of(&Context::of(device)); });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = Context::stack().empty() ? nullptr : sim::handle_of(Context::stack().back());
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return entry(__func__, [&] {
    refuse_if(Context::stack().empty(), CUDA_ERROR_INVALID_CONTEXT);
    *device = Context::stack().back()->device;
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return entry(__func__, [&] {
    if (!Context::stack().empty()) Context::stack().pop_back();
    if (context != nullptr) Context::stack().push_back(&sim::context_of(context));
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return entry(__func__, [&] { Context::stack().push_back(&sim::context_of(context)); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return entry(__func__, [&] {
    refuse_if(Context::stack().empty(), CUDA_ERROR_INVALID_CONTEXT);
    if (context != nullptr) *context = sim::handle_of(Context::stack().back());
    Context::stack().pop_back();
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned /*flags*/) {
  return entry(__func__, [&] {
    Context& own = Context::current();
    const Context& peer = sim::context_of(handle);
    refuse_if(!Machine::get().has_peer_access(own.gpu, peer.gpu),
              CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    refuse_if(!own.peers.insert(&peer).second, CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  });
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
