#include "cuda/staging/call_sequence.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"
#include "cuda/staging/copies.h"
#include "cuda/staging/slice_pipe.h"

namespace accl::cuda {
namespace {

class DriverSequence final : public CallSequence {
 public:
  DriverSequence(const Pipes& pipes, const Device* const& current)
      : pipes_(pipes), control_(pipes[0]), sync_flags_(*control_.flags), device_(current) {}

  void try_beside(Program& program, void* stream) override {
    if (program.stage_blocks == 0 || !program.uploads.empty() || program.cut || has_graphs() ||
        !must_wait(static_cast<CUstream>(stream), 0)) {
      return;
    }
    program.is_beside = true;
    program.pipe = 1 - last_pipe_;
  }

  void enqueue(Program& program, void* handle) override {
    auto* stream = static_cast<CUstream>(handle);
    order_after(stream, program.is_beside ? 1 : 0);
    // Replays are launched without our knowledge, so an event orders them with other calls.
    const bool among_graphs = has_graphs();
    if (among_graphs) await(stream, helpers().serial);
    submit(program, stream, follows_lone_kernel_ && !among_graphs);
    follows_lone_kernel_ = !program.needs_cpu() && !among_graphs;
    ++enqueued_;
    last_streams_ = {std::pair(device_, stream_id(stream)), last_streams_[0]};
    last_pipe_ = program.pipe;
    if (among_graphs) record(helpers().serial, stream);
  }

  void capture(Program& program, void* handle, std::function<void()> on_release) override {
    const Driver& cu = driver();
    auto* stream = static_cast<CUstream>(handle);
    Helpers& own = helpers();
    if (!has_graphs()) {
      const RelaxedCapture relaxed;
      order_before(own.out.get());
      record(own.serial, own.out.get());
    }
    const cuuint64_t capture_id = retain_in_graph(stream, std::move(on_release));
    if (std::exchange(own.last_capture, capture_id) == capture_id) {
      await(stream, own.captured);
    } else {
      check(cu.cuStreamWaitEvent(stream, own.serial.get(), CU_EVENT_WAIT_EXTERNAL),
            "order a captured call");
      own.serial_node = nullptr;
      own.follows_lone_kernel = false;
    }
    submit(program, stream, std::exchange(own.follows_lone_kernel, !program.needs_cpu()));
    follows_lone_kernel_ = false;
    record_serial_in_graph(stream);
    record(own.captured, stream);
  }

  bool has_graphs() const override { return graphs_.use_count() > 1; }

  void order_before(void* stream) override { order_after(static_cast<CUstream>(stream), 0); }

 private:
  // Whether `stream` could get ahead of the uncaptured call that came `back` calls before the last.
  bool must_wait(CUstream stream, std::uint32_t back) const {
    return enqueued_ - load_flag(sync_flags_.ended) > back &&
           last_streams_[back] != std::pair(device_, stream_id(stream));
  }
  void order_after(CUstream stream, std::uint32_t back) const {
    if (must_wait(stream, back)) apply(stream, {wait(sync_flags_.ended, enqueued_ - back)});
  }

  // What graphs and the copy engines' way need on a device.
  struct Helpers {
    Stream out = make_stream();  // Copies out, while the caller's stream copies in.
    Stream captured_out =
        make_stream();  // The same in captures, which hold a stream until they end.
    Event handover = make_event();
    Event serial = make_event();    // The last call or replay.
    Event captured = make_event();  // The last call of the current capture.
    std::vector<Event> slots;
    std::optional<cuuint64_t> last_capture;
    bool follows_lone_kernel = false;       // The next call of that capture.
    CUgraphNode serial_node = nullptr;      // That records `serial` in that capture,
    std::vector<CUgraphNode> serial_after;  // and those that it follows.
  };

  Helpers& helpers() {
    if (const auto found = helpers_.find(device_); found != helpers_.end()) return found->second;
    const RelaxedCapture relaxed;
    return helpers_[device_];
  }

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

  std::uint64_t mapped(const std::uint32_t* flag) const {
    return control_.flags_address +
           (reinterpret_cast<std::uint64_t>(flag) - reinterpret_cast<std::uint64_t>(&sync_flags_));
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

  // A node between two kernels costs more than a small call. So a graph has one that records the
  // event, off to the side, and each call moves it behind itself.
  void record_serial_in_graph(CUstream stream) {
    constexpr const char* kAction = "order a captured call";
    const Driver& cu = driver();
    Helpers& own = helpers();
    CUstreamCaptureStatus status{};
    cuuint64_t capture_id = 0;
    CUgraph graph = nullptr;
    const CUgraphNode* tail = nullptr;
    std::size_t count = 0;
    check(cu.get_capture_info(stream, &status, &capture_id, &graph, &tail, &count), kAction);
    const std::vector<CUgraphNode> before = std::exchange(own.serial_after, {tail, tail + count});
    if (own.serial_node == nullptr) {
      check(cu.cuGraphAddEventRecordNode(&own.serial_node, graph, own.serial_after.data(), count,
                                         own.serial.get()),
            kAction);
      return;
    }
    for (CUgraphNode node : before)
      check(cu.remove_edges(graph, &node, &own.serial_node, 1), kAction);
    for (CUgraphNode node : own.serial_after)
      check(cu.add_edges(graph, &node, &own.serial_node, 1), kAction);
  }

  SliceCopies& copies_of(const Program& program, std::uint32_t slice) {
    copies_.out.clear();
    copies_.in.clear();
    copies_.out_kernel.reset();
    program.fill(slice, copies_);
    return copies_;
  }

  void submit(Program& program, CUstream stream, bool follows_lone_kernel) {
    longest_timeout_ = std::max(longest_timeout_, program.timeout);
    for (const Upload& upload : program.uploads) device_->upload(upload, stream);
    if (program.cut) launch(device_->cut, 1, 1, &*program.cut, stream);
    if (program.mailbox != nullptr) return launch_mailbox(program, stream);
    if (program.alone) {
      program.alone->arguments.call = program.call;
      program.alone->arguments.checks_abort = !follows_lone_kernel;
      return launch_plan(*program.alone, program.packets, stream);
    }
    if (program.packets != nullptr) {
      program.packets->launch.checks_abort = !follows_lone_kernel;
      return launch_packets(program, stream);
    }
    const bool may_spin = program.stage_blocks != 0;
    if (may_spin && !program.is_beside && try_relay(program, stream)) return;
    if (!may_spin || program.prefers_copy_engines) {
      use_copy_engines(program, stream);
    } else {
      launch_stage(program, stream);
    }
  }

  void use_copy_engines(const Program& program, CUstream stream) {
    apply(stream, {wait(sync_flags_.holder, 0, CU_STREAM_WAIT_VALUE_EQ),
                   write(sync_flags_.holder, program.call)});
    if (program.slices == 1 || program.overlap == Program::Overlap::kNone) {
      pipeline(program, stream, stream);
      return;
    }
    const Helpers& own = helpers();
    CUstream side = (program.captured ? own.captured_out : own.out).get();
    record(own.handover, stream);
    await(side, own.handover);
    pipeline(program, stream, side);
    record(own.handover, side);
    await(stream, own.handover);
  }

  // Streams may share a hardware queue, so this order must work as a serial one: a slice goes out
  // only after all ranks have enqueued the copies in of the slice whose slot it takes.
  void pipeline(const Program& program, CUstream in, CUstream out) {
    const std::uint32_t lead = std::max(program.depth, 2U) - 2;
    const auto pace = [&](std::uint32_t point) {
      if (program.before_wait) program.before_wait(point);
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
        enqueue_copies(copies.out, out, program.captured);
        if (copies.out_kernel) {
          // What follows a kernel waits for it, and so for the other ranks' kernels.
          launch_plan(*copies.out_kernel, nullptr, out);
          pace(2 * step);
        }
        apply(out, {write(sync_flags_.copied_out[0], step + 1)});
        if (linked) record(slot_event(step % program.depth), out);
      }
      if (step < lead) continue;
      const std::uint32_t slice = step - lead;
      pace((2 * step) + 1);
      if (linked) await(in, slot_event(slice % program.depth));
      apply(in, {wait(sync_flags_.may_copy_in, slice + 1)});
      if (program.addend.divisor != 0) {
        enqueue_folds(*device_, program, copies_of(program, slice).in, in);
      } else {
        enqueue_copies(copies_of(program, slice).in, in, program.captured);
      }
      apply(in, {write(sync_flags_.copied_in[0], slice + 1)});
      if (linked) record(slot_event(slice % program.depth), in);
    }
  }

  const Event& slot_event(std::uint32_t slot) {
    while (helpers().slots.size() <= slot) {
      const RelaxedCapture relaxed;
      helpers().slots.push_back(make_event());
    }
    return helpers().slots[slot];
  }

  std::uint64_t timeout_ns() const {
    return std::chrono::nanoseconds((2 * longest_timeout_) + std::chrono::minutes(1)).count();
  }

  template <typename Arguments>
  void complete(Arguments& arguments) const {
    arguments.sync_flags = control_.flags_address;
    arguments.timeout_ns = timeout_ns();
  }

  void launch_plan(const Launch& kernel, const PacketArguments* packets, CUstream stream) {
    LoneArguments arguments{kernel.arguments};
    if (packets != nullptr)
      arguments = {kernel.arguments, packets->launch, packets->calls[0], packets->lists};
    complete(arguments.plan);
    complete(arguments.launch);
    launch(device_->plan, kernel.blocks, kPlanThreads, &arguments, stream);
  }

  void launch_mailbox(const Program& program, CUstream stream) {
    MailboxArguments& arguments = *program.mailbox;
    complete(arguments);
    arguments.call = program.call;
    launch(device_->mailbox, 1, (arguments.flow_count * arguments.flow_threads) + kWarp, &arguments,
           stream);
  }

  void launch_packets(const Program& program, CUstream stream) {
    PacketLaunch& packets = program.packets->launch;
    complete(packets);
    packets.call = program.call;
    const std::size_t warps = divide_up(packets.tiles, program.packet_blocks) + 1;
    launch(packets.calls == 1 && !packets.is_listed ? device_->packets : device_->long_packets,
           program.packet_blocks, std::min<unsigned>(warps * kWarp, kPacketThreads),
           program.packets, stream);
  }

  void launch_stage(Program& program, CUstream stream) {
    const ControlMemory& pipe = pipes_[program.pipe];
    const StageArguments stage{.sync_flags = pipe.flags_address,
                               .heads = pipe.flags_address + sizeof(SyncFlags),
                               .lists = pipe.flags_address + SlicePipe::kListsOffset,
                               .timeout_ns = timeout_ns(),
                               .list_bytes = pipe.list_bytes,
                               .call = program.call,
                               .slices = program.slices,
                               .addend = program.addend};
    const unsigned blocks = 2 * program.stage_blocks;
    if (!program.stage_plan) {
      launch(device_->stage, blocks, kStageThreads, &stage, stream);
      return;
    }
    program.stage_plan->stage = stage;
    complete(program.stage_plan->plan);
    launch(device_->stage_plan, blocks, kStageThreads, &*program.stage_plan, stream);
  }

  bool try_relay(const Program& program, CUstream stream) {
    if (!program.fill || program.stage_plan || program.slices != 1) return false;
    std::optional<RelayArguments> arguments = relay_arguments(program, copies_of(program, 0));
    if (!arguments) return false;
    arguments->sync_flags = reinterpret_cast<SyncFlags*>(control_.flags_address);
    arguments->timeout_ns = timeout_ns();
    launch(device_->relay, 1, kRelayThreads, &*arguments, stream);
    return true;
  }

  Pipes pipes_;
  ControlMemory control_;  // The first.
  SyncFlags& sync_flags_;
  const Device* const& device_;
  std::map<const Device*, Helpers> helpers_;
  SliceCopies copies_;
  std::uint32_t enqueued_ = 0;  // Counts what SyncFlags::ended does.
  std::array<std::pair<const Device*, std::uint64_t>, 2> last_streams_;  // The latest first.
  int last_pipe_ = 0;
  bool follows_lone_kernel_ = false;  // Whether the next uncaptured call certainly does.
  std::shared_ptr<int> graphs_ = std::make_shared<int>();  // Each live captured call holds a copy.
  std::chrono::milliseconds longest_timeout_{};
};

}  // namespace

std::unique_ptr<CallSequence> make_call_sequence(const Pipes& pipes, const Device* const& current) {
  return std::make_unique<DriverSequence>(pipes, current);
}

}  // namespace accl::cuda
