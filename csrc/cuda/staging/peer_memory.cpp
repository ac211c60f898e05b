#include "cuda/staging/peer_memory.h"

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "cuda/driver/cuda_loader.h"
#include "cuda/kernels/device.h"

namespace accl::cuda {
namespace {

// Threads of one process address each other's allocations directly, and so must keep them alive.
// Other processes cannot, and CUDA forbids freeing what they still map. So an allocation that they
// have been offered is never freed, but serves this process's next channel on that GPU.
class Allocation {
 public:
  static std::shared_ptr<Allocation> make(const Device& device, std::size_t bytes) {
    if (std::shared_ptr<Allocation> spare = find_spare(device, bytes)) return spare;
    CUdeviceptr address = 0;
    if (driver().cuMemAlloc(&address, bytes) != CUDA_SUCCESS) return nullptr;
    auto allocation = std::make_shared<Allocation>(device, address, bytes);
    const std::scoped_lock lock(mutex());
    std::erase_if(all(), [](const auto& entry) { return entry.second.expired(); });
    all()[address] = allocation;
    return allocation;
  }

  static std::shared_ptr<Allocation> at(CUdeviceptr address) {
    const std::scoped_lock lock(mutex());
    const auto found = all().find(address);
    return found == all().end() ? nullptr : found->second.lock();
  }

  Allocation(const Device& device, CUdeviceptr address, std::size_t bytes)
      : device_(device), address_(address), bytes_(bytes) {}
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() {
    const RelaxedCapture relaxed;
    const CurrentDevice current(device_.context);
    driver().cuMemFree(address_);
  }

  static void keep_for_good(const std::shared_ptr<Allocation>& allocation) {
    const std::scoped_lock lock(mutex());
    kept().insert(allocation);
  }

  CUdeviceptr address() const { return address_; }
  int next_page() { return std::exchange(next_page_, (next_page_ + 1) % PeerLayout::kPages); }
  void quarantine() { is_quarantined_ = true; }

 private:
  static std::shared_ptr<Allocation> find_spare(const Device& device, std::size_t bytes) {
    const std::scoped_lock lock(mutex());
    const auto spare = std::ranges::find_if(kept(), [&](const auto& one) {
      return one.use_count() == 1 && &one->device_ == &device && one->bytes_ == bytes &&
             !one->is_quarantined_;
    });
    return spare == kept().end() ? nullptr : *spare;
  }
  static std::set<std::shared_ptr<Allocation>>& kept() {
    static auto& kept = *new std::set<std::shared_ptr<Allocation>>;
    return kept;
  }
  static std::mutex& mutex() {
    static std::mutex mutex;
    return mutex;
  }
  static std::map<CUdeviceptr, std::weak_ptr<Allocation>>& all() {
    static auto& all = *new std::map<CUdeviceptr, std::weak_ptr<Allocation>>;
    return all;
  }

  const Device& device_;
  CUdeviceptr address_;
  std::size_t bytes_;
  int next_page_ = 0;
  bool is_quarantined_ = false;
};

class Import {
 public:
  Import(const Device& device, const Export& memory, bool in_process)
      : device_(device), memory_(memory) {
    CUdeviceptr address = 0;
    if (!in_process) {
      CUipcMemHandle handle{};
      std::memcpy(&handle, memory.handle.data(), sizeof handle);
      if (memory.has_handle == 0) return;
      result_ = driver().cuIpcOpenMemHandle(&address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
      opened_ = result_ == CUDA_SUCCESS;
    } else if (memory.device == device.ordinal ||
               (memory.has_handle != 0 && enable_access(memory.device))) {
      sibling_ = Allocation::at(memory.address);
      address = memory.address;
    }
    if (opened_ || (in_process && address != 0)) address_ = address;
  }
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;
  ~Import() {
    const RelaxedCapture relaxed;
    const CurrentDevice current(device_.context);
    if (opened_) driver().cuIpcCloseMemHandle(*address_);
  }

  bool is_of(const Export& memory) const {
    return memory.process == memory_.process && memory.address == memory_.address &&
           memory.handle == memory_.handle;
  }
  std::optional<std::uint64_t> address() const { return address_; }
  std::string failure() const {
    return result_ == CUDA_SUCCESS ? "" : concat(" (", loader::error_text(result_), ")");
  }

  // A process maps a handle once, however many of its channels use it.
  static std::shared_ptr<Import> of(const Device& device, const Export& memory, bool in_process) {
    static std::mutex mutex;
    static auto& all = *new std::vector<std::weak_ptr<Import>>;
    const std::scoped_lock lock(mutex);
    std::erase_if(all, [](const auto& one) { return one.expired(); });
    for (const auto& one : all) {
      std::shared_ptr<Import> known = one.lock();
      if (known && known->opened_ && &known->device_ == &device && known->is_of(memory))
        return known;
    }
    auto made = std::make_shared<Import>(device, memory, in_process);
    all.push_back(made);
    return made;
  }

 private:
  static bool enable_access(int ordinal) {
    const CUresult result = driver().cuCtxEnablePeerAccess(Device::get(ordinal).context, 0);
    return result == CUDA_SUCCESS || result == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  }

  const Device& device_;
  Export memory_;
  bool opened_ = false;
  std::shared_ptr<Allocation> sibling_;
  CUresult result_ = CUDA_SUCCESS;
  std::optional<std::uint64_t> address_;
};

class DeviceMemory final : public PeerMemory {
 public:
  DeviceMemory(const Device& device, const PeerLayout& layout,
               std::shared_ptr<Allocation> allocation, std::uint64_t process)
      : device_(device),
        layout_(layout),
        process_(process),
        allocation_(std::move(allocation)),
        stream_(make_stream()),
        exported_(describe(allocation_->address(), layout.bytes())),
        page_(allocation_->next_page()) {
    zero(layout.packets(), layout.packet_bytes + sizeof(KernelState));
    zero(layout.page(page_), sizeof(Page));
  }

  const Export& exported() const override { return exported_; }
  const Export& offer() override {
    Allocation::keep_for_good(allocation_);
    return exported_;
  }
  int page() const override { return page_; }

  Fd export_slots() override {
    const RelaxedCapture relaxed;
    int number = -1;
    if (driver().get_range_handle == nullptr ||
        driver().get_range_handle(&number, exported_.address, layout_.slot_bytes,
                                  CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0) != CUDA_SUCCESS) {
      return {};
    }
    return Fd::try_open([&] { return number; });
  }

  void quarantine() override {
    allocation_->quarantine();
    Allocation::keep_for_good(allocation_);
  }

  std::shared_ptr<const std::uint64_t> import(const Export& memory) override {
    const RelaxedCapture relaxed;
    forget_imports();
    // Ranks map each other's memory, so that process is mapping ours.
    if (memory.process != process_) Allocation::keep_for_good(allocation_);
    const std::shared_ptr<Import> mapping = Import::of(device_, memory, memory.process == process_);
    if (!mapping->address()) {
      log_info(concat("GPU ", device_.ordinal, " cannot map a neighbour's GPU memory",
                      mapping->failure(), ", so their data goes through host memory"));
      return nullptr;
    }
    return imports_
        .emplace_back(mapping, std::make_shared<const std::uint64_t>(*mapping->address()))
        .second;
  }

  void forget_imports() override {
    imports_.remove_if([](const auto& one) { return one.second.use_count() == 1; });
  }

  Export export_around(const void* address) override {
    const RelaxedCapture relaxed;
    CUdeviceptr start = 0;
    std::size_t bytes = 0;
    if (driver().cuMemGetAddressRange(&start, &bytes, reinterpret_cast<CUdeviceptr>(address)) !=
        CUDA_SUCCESS) {
      return {};
    }
    return describe(start, bytes);
  }

  CachedScript* cache_script(std::span<const std::uint64_t> words) override {
    std::vector<std::uint64_t> key(words.begin(), words.end());
    if (const auto known = scripts_.find(key); known != scripts_.end()) return &known->second;
    const std::size_t bytes = round_up(words.size_bytes(), kCacheBlock);
    if (cached_bytes_ + bytes > layout_.script_bytes) return nullptr;
    const CachedScript cached{exported_.address + layout_.scripts() + cached_bytes_};
    cached_bytes_ += bytes;
    return &scripts_.emplace(std::move(key), cached).first->second;
  }

  void* stream() const override { return stream_.get(); }

  void write(const Upload& upload) override {
    const RelaxedCapture relaxed;
    device_.upload(upload, stream_.get());
  }

  void copy(std::uint64_t target, std::uint64_t source, std::size_t words) override {
    const RelaxedCapture relaxed;
    StoreArguments arguments{.target = target, .source = source, .count = words};
    launch(device_.store, 1, kStoreWords, &arguments, stream_.get());
  }

  bool is_idle() const override {
    const RelaxedCapture relaxed;
    const CUresult result = driver().cuStreamQuery(stream_.get());
    if (result == CUDA_ERROR_NOT_READY) return false;
    check(result, "check peer access (NCCL_P2P_DISABLE=1 does without it)");
    return true;
  }

  void read(std::uint64_t source, std::span<std::uint64_t> words) override {
    const RelaxedCapture relaxed;
    check(driver().cuMemcpyDtoHAsync(words.data(), source, words.size_bytes(), stream_.get()),
          "check peer access");
    check(driver().cuStreamSynchronize(stream_.get()), "check peer access");
  }

 private:
  Export describe(CUdeviceptr start, std::size_t bytes) const {
    Export memory{process_, start, bytes, device_.ordinal};
    CUipcMemHandle handle{};
    static_assert(sizeof handle == sizeof memory.handle);
    memory.has_handle = driver().cuIpcGetMemHandle(&handle, start) == CUDA_SUCCESS ? 1 : 0;
    if (memory.has_handle != 0) std::memcpy(memory.handle.data(), &handle, sizeof handle);
    return memory;
  }

  void zero(std::size_t offset, std::size_t bytes) {
    check(driver().cuMemsetD8Async(exported_.address + offset, 0, bytes, stream_.get()),
          "clear GPU memory");
  }

  const Device& device_;
  PeerLayout layout_;
  std::uint64_t process_;
  std::shared_ptr<Allocation> allocation_;
  Stream stream_;
  Export exported_;
  int page_;
  // Each with the pointer that was handed out for it.
  std::list<std::pair<std::shared_ptr<Import>, std::shared_ptr<const std::uint64_t>>> imports_;
  std::map<std::vector<std::uint64_t>, CachedScript> scripts_;
  std::size_t cached_bytes_ = 0;
};

}  // namespace

std::unique_ptr<PeerMemory> open_peer_memory(const Device& device, const PeerLayout& layout,
                                             std::uint64_t process) {
  const RelaxedCapture relaxed;
  std::shared_ptr<Allocation> allocation = Allocation::make(device, layout.bytes());
  if (!allocation) {
    log_warning(concat("GPU ", device.ordinal, " has no ", layout.bytes() / kMiB,
                       " MiB free for peer access, so its data will go through host memory"));
    return nullptr;
  }
  return std::make_unique<DeviceMemory>(device, layout, std::move(allocation), process);
}

}  // namespace accl::cuda
