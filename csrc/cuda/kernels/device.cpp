#include "cuda/kernels/device.h"

#include <algorithm>
#include <cctype>
#include <map>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/numbers.h"
#include "cuda/kernels/plan_kernel.h"

// The kernels, as nvcc compiled them for every architecture.
asm(".pushsection .rodata\n"
    ".balign 64\n"
    ".hidden accl_kernel_image\n"
    "accl_kernel_image: .incbin \"" ACCL_KERNEL_IMAGE
    "\"\n"
    ".popsection");
extern "C" __attribute__((visibility("hidden"))) const char accl_kernel_image;

namespace accl::cuda {
namespace {

Device open_device(int ordinal) {
  const Driver& cu = driver();
  CUdevice handle = 0;
  if (cu.cuDeviceGet(&handle, ordinal) != CUDA_SUCCESS) {
    fail(ErrorCode::kInvalidArgument, "this process has no CUDA device ", ordinal);
  }
  const RelaxedCapture relaxed;
  Device device{.ordinal = ordinal, .handle = handle};
  check(cu.cuDevicePrimaryCtxRetain(&device.context, handle), "open the GPU");
  const CurrentDevice current(device.context);
  CUuuid uuid{};
  check(cu.cuDeviceGetUuid(&uuid, handle), "identify the GPU");
  GpuFacts& facts = device.facts;
  facts.id = hash_text({&uuid.bytes[0], sizeof uuid.bytes}) | 1U;
  check(cu.cuDeviceGetAttribute(&facts.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                handle),
        "inspect the GPU");
  check(cu.cuDeviceGetPCIBusId(facts.bus.data(), facts.bus.size() - 1, handle), "inspect the GPU");
  check(cu.cuDeviceGetName(facts.name.data(), facts.name.size() - 1, handle), "inspect the GPU");
  for (char& letter : facts.bus) letter = static_cast<char>(std::tolower(letter));
  CUmodule module = nullptr;
  check(cu.cuModuleLoadData(&module, &accl_kernel_image), "load ACCL's kernels for this GPU");
  for (const auto& [name, kernel] : {std::pair{"accl_relay", &device.relay},
                                     {"accl_cut", &device.cut},
                                     {"accl_fold", &device.fold},
                                     {"accl_mailbox", &device.mailbox},
                                     {"accl_packets", &device.packets},
                                     {"accl_long_packets", &device.long_packets},
                                     {"accl_plan", &device.plan},
                                     {"accl_stage", &device.stage},
                                     {"accl_stage_plan", &device.stage_plan},
                                     {"accl_store", &device.store}}) {
    check(cu.cuModuleGetFunction(kernel, module, name), "find ACCL's kernel");
    // Asking about a kernel loads it now, and not lazily at a launch.
    int registers = 0;
    check(cu.cuFuncGetAttribute(&registers, CU_FUNC_ATTRIBUTE_NUM_REGS, *kernel),
          "load ACCL's kernel");
  }
  return device;
}

}  // namespace

const Device& Device::get(int ordinal) {
  static std::mutex mutex;
  static auto& devices = *new std::map<int, Device>;
  const std::scoped_lock lock(mutex);
  const auto found = devices.find(ordinal);
  if (found != devices.end()) return found->second;
  return devices.emplace(ordinal, open_device(ordinal)).first->second;
}

// By a kernel's arguments, which unlike a copy from pageable memory never block, and which a graph
// keeps by value.
void Device::upload(const Upload& upload, CUstream stream) const {
  for (std::size_t done = 0; done < upload.words.size(); done += kStoreWords) {
    StoreArguments arguments{
        .target = upload.target + (done * sizeof(std::uint64_t)),
        .count = std::min<std::size_t>(kStoreWords, upload.words.size() - done)};
    std::ranges::copy(upload.words.subspan(done, arguments.count), &arguments.words[0]);
    launch(store, 1, kStoreWords, &arguments, stream);
  }
}

void launch(CUfunction kernel, unsigned blocks, unsigned threads, const void* arguments,
            CUstream stream) {
  void* parameter = const_cast<void*>(arguments);
  check(
      driver().cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, &parameter, nullptr),
      "launch ACCL's kernel");
}

}  // namespace accl::cuda
