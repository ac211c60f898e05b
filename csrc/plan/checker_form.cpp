#include "base/types.h"
#include "plan/checker_stages.h"

namespace accl::plan::checker {
namespace {

bool within(int first, int count, int end) { return first >= 0 && first + count <= end; }

class StepForm {
 public:
  StepForm(const Subject& subject, Event event)
      : subject_(subject), event_(event), step_(subject.step(event)) {}

  void check() const {
    check_engine();
    check_peer();
    check_extent();
    check_source_count();
    check_storage();
    for (const Ref& source : subject_.sources(event_)) check_place(source);
    if (synchronizes() || step_.action == Action::kSend) return;
    if (step_.target.space == Space::kInput) reject("writes to the input");
    check_place(step_.target);
  }

 private:
  template <typename... Parts>
  [[noreturn]] void reject(const Parts&... parts) const {
    subject_.reject(event_, parts...);
  }
  bool synchronizes() const {
    return step_.action == Action::kSignal || step_.action == Action::kWait;
  }
  bool is_message() const {
    return step_.action == Action::kSend || step_.action == Action::kReceive;
  }
  bool uses_device() const {
    return step_.engine == Engine::kFromDevice || step_.engine == Engine::kToDevice;
  }
  bool adds_on_device() const {
    return step_.engine == Engine::kToDevice && step_.action == Action::kReduce &&
           step_.source_count == 2;
  }
  bool in_kernel() const { return is_kernel(step_.engine); }
  bool is_linked(int rank) const {
    return is_neighbour(rank) &&
           (subject_.plans.front().in_packets || subject_.topology.linked(event_.rank, rank));
  }
  bool is_neighbour(int rank) const {
    return within(rank, 1, subject_.ranks()) &&
           subject_.topology.host_of(rank) == subject_.topology.host_of(event_.rank);
  }

  void check_engine() const {
    if (is_message() != (step_.engine == Engine::kNetwork) ||
        (uses_device() && step_.action != Action::kCopy && !adds_on_device()) ||
        ((uses_device() || in_kernel()) && !subject_.shape().on_device) ||
        (subject_.plans.front().in_kernel && step_.engine != Engine::kKernel)) {
      reject("is on an engine that cannot run it");
    }
    if (step_.division != Division::kNone && step_.action != Action::kReduce) {
      reject("divides, which only a reduce step can");
    }
    if (event_.step == 0) return;
    const Engine before = subject_.step({event_.rank, event_.step - 1}).engine;
    if (adds_on_device() &&
        (batch_of(before) == Batch::kLast || event_.step + 1 != subject_.step_count(event_.rank))) {
      reject("adds on the device, but is not the only step of the last batch");
    }
    if (batch_of(step_.engine) < batch_of(before)) {
      reject("breaks up the device's first or last batch");
    }
  }

  void check_peer() const {
    if (synchronizes() && !within(step_.channel, 1, kSignalChannels)) {
      reject("uses signal channel ", step_.channel, ", which does not exist");
    }
    if (step_.action == Action::kWait && !is_neighbour(step_.peer)) {
      reject("waits for rank ", step_.peer, ", which is not on its host");
    }
    if (step_.action == Action::kWait && in_kernel() && !is_linked(step_.peer)) {
      reject("waits for rank ", step_.peer, ", to which its GPU has no link");
    }
    if (is_message() && (!within(step_.peer, 1, subject_.ranks()) || step_.peer == event_.rank)) {
      reject("names rank ", step_.peer, ", which is not a peer");
    }
  }

  void check_extent() const {
    const auto& [first, chunks, blocks] = step_.extent;
    if (chunks == 0 && synchronizes()) return;
    if (step_.action == Action::kSignal) reject("has an extent, so a short slice would skip it");
    if (chunks <= 0 || is_slot(first.space) ||
        !within(first.index, 1, subject_.blocks(event_.rank, first.space)) ||
        !within(first.chunk, chunks, subject_.chunks())) {
      reject("has an extent outside the message");
    }
    if (blocks != 1 && (blocks < 1 || !is_message() || subject_.chunks() != 1 ||
                        !has_blocks(subject_.shape().collective))) {
      reject("packs blocks, which only a message of equal blocks can");
    }
  }

  void check_source_count() const {
    const bool has_none = synchronizes() || step_.action == Action::kReceive;
    const bool fits = step_.action == Action::kReduce ? step_.source_count > 0
                                                      : step_.source_count == (has_none ? 0 : 1);
    const std::size_t end = std::size_t{step_.first_source} + step_.source_count;
    if (!fits || end > subject_.plans[event_.rank].sources.size()) {
      reject("has the wrong number of sources");
    }
  }

  void check_storage() const {
    const NarrowCells& narrow = subject_.plans.front().narrow;
    if (synchronizes() || narrow.compression == Compression::kNone) return;
    const std::span<const Ref> sources = subject_.sources(event_);
    const auto check = [&](const Ref& ref) {
      if (narrow.hold(ref) != narrow.hold(advanced(ref, step_.extent.cells() - 1))) {
        reject("runs from wide cells into narrow ones, from ", describe(ref));
      }
      const bool converts = step_.engine == Engine::kCpu && step_.action != Action::kScale;
      if (!converts && narrow.hold(ref) != is_message()) {
        reject("uses ", describe(ref),
               ", but in a compressed plan messages are narrow, and only the CPU converts");
      }
    };
    for (const Ref& source : sources) {
      check(source);
      if (narrow.hold(source) != narrow.hold(sources[0]))
        reject("has both wide and narrow sources");
    }
    if (step_.action != Action::kSend) check(step_.target);
  }

  void check_place(const Ref& ref) const {
    const bool is_target = &ref == &step_.target;
    const bool is_addend = adds_on_device() && &ref == &subject_.sources(event_).back();
    const Space source = is_addend ? Space::kInput : Space::kSlot;
    if ((step_.engine == Engine::kFromDevice && !is_target && ref.space != Space::kInput) ||
        (step_.engine == Engine::kToDevice && ref.space != (is_target ? Space::kOutput : source))) {
      reject("copies the wrong way for its engine");
    }
    const int holder = ref.space == Space::kGpuSlot ? ref.index : ref.owner;
    if (holder >= 0 && (!in_kernel() || (holder != event_.rank && !is_linked(holder)))) {
      reject("uses ", describe(ref), ", which it cannot reach");
    }
    if (is_slot(ref.space)) {
      if (!is_neighbour(ref.index)) reject("uses ", describe(ref), ", which is not on its host");
      if (!within(ref.chunk, step_.extent.cells(), subject_.plans.front().cells)) {
        reject("runs outside the slot from ", describe(ref));
      }
      return;
    }
    if (step_.extent.blocks != 1) reject("packs blocks that are not in a slot");
    if (subject_.shape().on_device && !uses_device() && !in_kernel())
      reject("touches device memory from the host");
    if (!subject_.has_memory(event_.rank, ref.space) ||
        !within(ref.index, 1, subject_.blocks(event_.rank, ref.space))) {
      reject("uses ", describe(ref), ", which the rank does not have");
    }
    // Any other chunk could lie beyond the buffer's end.
    if (subject_.piece(event_.rank, ref) != subject_.first_piece(event_)) {
      reject("has an extent that does not match ", describe(ref));
    }
  }

  const Subject& subject_;
  Event event_;
  const Step& step_;
};

}  // namespace

void check_form(const Subject& subject) {
  const Plan& first = subject.plans.front();
  if (first.chunks < 1 || first.cells < 1) subject.reject({0}, "has no chunks or no cells");
  for (int rank = 0; rank < subject.ranks(); ++rank) {
    Shape shape = subject.shapes[rank];
    shape.in_place = subject.shape().in_place;
    const Plan& plan = subject.plans[rank];
    if (shape != subject.shape() || plan.chunks != first.chunks || plan.cells != first.cells ||
        plan.narrow != first.narrow || plan.hears_all_hosts != first.hears_all_hosts ||
        plan.in_kernel != first.in_kernel || plan.in_packets != first.in_packets) {
      subject.reject({rank}, "disagrees with rank 0 on shape, chunks, cells or hears_all_hosts");
    }
    for (int step = 0; step < subject.step_count(rank); ++step) {
      StepForm(subject, {rank, step}).check();
    }
  }
}

}  // namespace accl::plan::checker
