#include "cuda/staging/stream_launcher.h"

#include <algorithm>
#include <list>
#include <map>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/numbers.h"
#include "cuda/kernels/device.h"
#include "cuda/staging/copies.h"

namespace accl::cuda {
namespace {

class DriverLauncher final : public StreamLauncher {
 public:
  explicit DriverLauncher(SyncFlags& sync_flags) : sync_flags_(sync_flags) {}

  std::unique_ptr<Scope> enter(int ordinal) override {
    struct Entered final : Scope {
      explicit Entered(CUcontext context) : current(context) {}
      CurrentDevice current;
    };
    DeviceStreams& streams = by_device_[ordinal];
    if (streams.device == nullptr) streams.device = &Device::get(ordinal);
    auto scope = std::make_unique<Entered>(streams.device->context);
    if (!streams.out) {
      const RelaxedCapture relaxed;
      for (Event* event : {&streams.handover, &streams.serial, &streams.captured})
        *event = make_event();
      streams.captured_out = make_stream();
      streams.out = make_stream();
    }
    streams_ = &streams;
    return scope;
  }

  const GpuFacts& gpu() const override { return streams_->device->facts; }

  // GPUs have native atomics between them only over NVLink.
  bool has_nvlink_to(const GpuFacts& other) const override {
    CUdevice handle = 0;
    int atomics = 0;
    return driver().cuDeviceGetByPCIBusId(&handle, other.bus.data()) == CUDA_SUCCESS &&
           driver().cuDeviceGetP2PAttribute(&atomics,
                                            CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
                                            streams_->device->handle, handle) == CUDA_SUCCESS &&
           atomics != 0;
  }

  PeerMemory* peer_memory(std::uint64_t process) override {
    if (!peer_memory_) peer_memory_ = open_peer_memory(*streams_->device, process);
    const bool is_here =
        peer_memory_ && peer_memory_->exported().device == streams_->device->ordinal;
    return is_here ? peer_memory_.get() : nullptr;
  }

  std::uint64_t mapped(const void* address) const override {
    const Pinned* pinned = find_pinned(address);
    require(pinned != nullptr, "staging memory is pinned before use");
    return pinned->on_device(address);
  }

  void pin(std::span<std::byte> memory, std::shared_ptr<const void> owner) override {
    if (find_pinned(memory.data()) != nullptr) return;
    pinned_.remove_if([](const Pinned& pinned) { return pinned.abandoned(); });
    pinned_.emplace_back(streams_->device->context, memory, std::move(owner));
  }

  bool is_capturing(void* stream) override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    check(driver().cuStreamIsCapturing(static_cast<CUstream>(stream), &status), "use the stream");
    return status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  void enqueue(Program& program, void* handle) override {
    auto* stream = static_cast<CUstream>(handle);
    // Unlike its handle, a stream's id is never used again.
    unsigned long long id = 0;
    check(driver().cuStreamGetId(stream, &id), "use the stream");
    if (last_stream_ != std::pair(streams_, id))
      apply(stream, {wait(sync_flags_.ended, enqueued_)});
    // Replays are launched without our knowledge, so an event orders them with other calls.
    const bool among_graphs = graphs_.use_count() > 1;
    if (among_graphs) await(stream, streams_->serial);
    submit(program, stream, streams_->out.get());
    ++enqueued_;
    last_stream_ = {streams_, id};
    if (among_graphs) record(streams_->serial, stream);
  }

  void capture(Program& program, void* handle, std::function<void()> on_release) override {
    const Driver& cu = driver();
    auto* stream = static_cast<CUstream>(handle);
    if (graphs_.use_count() == 1) {
      const RelaxedCapture relaxed;
      apply(streams_->out.get(), {wait(sync_flags_.ended, enqueued_)});
      record(streams_->serial, streams_->out.get());
    }
    const cuuint64_t capture_id = retain_in_graph(stream, std::move(on_release));
    if (std::exchange(streams_->last_capture, capture_id) == capture_id) {
      await(stream, streams_->captured);
    } else {
      check(cu.cuStreamWaitEvent(stream, streams_->serial.get(), CU_EVENT_WAIT_EXTERNAL),
            "order a captured call");
    }
    submit(program, stream, streams_->captured_out.get());
    check(cu.cuEventRecordWithFlags(streams_->serial.get(), stream, CU_EVENT_RECORD_EXTERNAL),
          "order a captured call");
    record(streams_->captured, stream);
  }

 private:
  struct DeviceStreams {
    const Device* device = nullptr;
    Stream out;           // Copies out, while the caller's stream copies in.
    Stream captured_out;  // The same in captures, which hold a stream until they end.
    Event handover;
    Event serial;    // The last call or replay.
    Event captured;  // The last call of the current capture.
    std::vector<Event> slots;
    std::optional<cuuint64_t> last_capture;
  };
  using MemOp = CUstreamBatchMemOpParams;

  static void record(const Event& event, CUstream stream) {
    check(driver().cuEventRecord(event.get(), stream), "record an event");
  }
  static void await(CUstream stream, const Event& event) {
    check(driver().cuStreamWaitEvent(stream, event.get(), 0), "wait for an event");
  }
  static void apply(CUstream stream, std::initializer_list<MemOp> ops) {
    check(driver().cuStreamBatchMemOp(stream, ops.size(), const_cast<MemOp*>(ops.begin()), 0),
          "enqueue a stream memory operation");
  }

  const Pinned* find_pinned(const void* address) const {
    const auto found =
        std::ranges::find_if(pinned_, [&](const Pinned& pinned) { return pinned.holds(address); });
    return found == pinned_.end() ? nullptr : &*found;
  }

  MemOp wait(const std::uint32_t& word, std::uint32_t value,
             unsigned comparison = CU_STREAM_WAIT_VALUE_GEQ) const {
    MemOp op{};
    op.waitValue.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    op.waitValue.address = mapped(&word);
    op.waitValue.value = value;
    op.waitValue.flags = comparison;
    return op;
  }
  MemOp write(const std::uint32_t& word, std::uint32_t value) const {
    MemOp op{};
    op.writeValue.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    op.writeValue.address = mapped(&word);
    op.writeValue.value = value;
    return op;
  }

  cuuint64_t retain_in_graph(CUstream stream, std::function<void()> on_release) {
    struct Hold {
      std::shared_ptr<int> graphs;
      std::function<void()> on_release;
    };
    const Driver& cu = driver();
    CUstreamCaptureStatus status{};
    cuuint64_t capture_id = 0;
    CUgraph graph = nullptr;
    check(cu.get_capture_info(stream, &status, &capture_id, &graph, nullptr, nullptr),
          "inspect a capture");
    const CUhostFn release = [](void* hold) {
      const std::unique_ptr<Hold> owned(static_cast<Hold*>(hold));
      owned->on_release();
    };
    CUuserObject object = nullptr;
    check(cu.cuUserObjectCreate(&object, new Hold{graphs_, std::move(on_release)}, release, 1,
                                CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
          "capture a call");
    check(cu.cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE),
          "capture a call");
    return capture_id;
  }

  SliceCopies& copies_of(const Program& program, std::uint32_t slice) {
    copies_.out.clear();
    copies_.in.clear();
    copies_.out_kernel.reset();
    copies_.in_kernel.reset();
    program.fill(slice, copies_);
    return copies_;
  }

  void submit(Program& program, CUstream stream, CUstream side) {
    longest_timeout_ = std::max(longest_timeout_, program.timeout);
    for (const Upload& upload : program.uploads) streams_->device->upload(upload, stream);
    if (program.alone) {
      program.alone->arguments.call = program.call;
      launch_plan(*program.alone, stream);
      return;
    }
    if (try_relay(program, stream)) return;
    apply(stream, {wait(sync_flags_.holder, 0, CU_STREAM_WAIT_VALUE_EQ),
                   write(sync_flags_.holder, program.call)});
    if (program.slices == 1 || program.overlap == Program::Overlap::kNone) {
      pipeline(program, stream, stream);
      return;
    }
    record(streams_->handover, stream);
    await(side, streams_->handover);
    pipeline(program, stream, side);
    record(streams_->handover, side);
    await(stream, streams_->handover);
  }

  // Streams may share a hardware queue, so this order must work as a serial one: a slice goes out
  // only after all ranks have enqueued the copies in of the slice whose slot it takes.
  void pipeline(const Program& program, CUstream in, CUstream out) {
    const std::uint32_t lead = std::max(program.depth, 2U) - 2;
    const auto pace = [&](std::uint32_t point) {
      if (program.before_wait) program.before_wait(point);
    };
    // What follows a kernel waits for it, and so for the other ranks' kernels.
    const auto run = [&](const std::vector<Copy>& copies, std::optional<Launch>& kernel,
                         CUstream stream, std::uint32_t point) {
      enqueue_copies(copies, stream, program.captured);
      if (!kernel) return;
      launch_plan(*kernel, stream);
      pace(point);
    };
    // A slot's event passes between the two streams, as the slot does.
    const bool linked = program.overlap == Program::Overlap::kLinked && in != out;
    for (std::uint32_t step = 0; step < program.slices + lead; ++step) {
      if (step < program.slices) {
        if (step >= program.depth) {
          if (linked) await(out, slot_event(step % program.depth));
          apply(out, {wait(sync_flags_.may_copy_out, step + 1)});
        }
        SliceCopies& copies = copies_of(program, step);
        run(copies.out, copies.out_kernel, out, 3 * step);
        apply(out, {write(sync_flags_.copied_out, step + 1)});
        if (linked) record(slot_event(step % program.depth), out);
      }
      if (step < lead) continue;
      const std::uint32_t slice = step - lead;
      pace((3 * step) + 1);
      if (linked) await(in, slot_event(slice % program.depth));
      apply(in, {wait(sync_flags_.may_copy_in, slice + 1)});
      SliceCopies& copies = copies_of(program, slice);
      run(copies.in, copies.in_kernel, in, (3 * step) + 2);
      apply(in, {write(sync_flags_.copied_in, slice + 1)});
      if (linked) record(slot_event(slice % program.depth), in);
    }
  }

  const Event& slot_event(std::uint32_t slot) {
    while (streams_->slots.size() <= slot) {
      const RelaxedCapture relaxed;
      streams_->slots.push_back(make_event());
    }
    return streams_->slots[slot];
  }

  std::uint64_t timeout_ns() const {
    return std::chrono::nanoseconds((2 * longest_timeout_) + std::chrono::minutes(1)).count();
  }

  void launch_plan(Launch& kernel, CUstream stream) {
    kernel.arguments.sync_flags = mapped(&sync_flags_);
    kernel.arguments.timeout_ns = timeout_ns();
    launch(streams_->device->plan, kernel.blocks, kPlanThreads, &kernel.arguments, stream);
  }

  // One kernel may do all the copies if no slice has to wait for a slot.
  bool try_relay(const Program& program, CUstream stream) {
    if (!program.may_spin || program.slices > program.depth) return false;
    relay_.begin(sync_flags_, program.call, timeout_ns());
    for (std::uint32_t slice = 0; slice < program.slices; ++slice) {
      if (!relay_.add(copies_of(program, slice))) return false;
    }
    relay_.launch(*streams_->device, stream);
    return true;
  }

  SyncFlags& sync_flags_;
  std::list<Pinned> pinned_;
  std::map<int, DeviceStreams> by_device_;
  DeviceStreams* streams_ = nullptr;
  std::unique_ptr<PeerMemory> peer_memory_;
  SliceCopies copies_;
  Relay relay_{[this](const void* address) { return mapped(address); }};
  std::uint32_t enqueued_ = 0;  // Counts what SyncFlags::ended does.
  std::pair<DeviceStreams*, unsigned long long> last_stream_;
  std::shared_ptr<int> graphs_ = std::make_shared<int>();  // Each live captured call holds a copy.
  std::chrono::milliseconds longest_timeout_{};
};

}  // namespace

std::unique_ptr<StreamLauncher> StreamLauncher::open(SyncFlags& sync_flags) {
  driver();
  return std::make_unique<DriverLauncher>(sync_flags);
}

}  // namespace accl::cuda
