#include "cuda/staging/copies.h"

#include <algorithm>
#include <array>
#include <limits>
#include <utility>
#include <vector>

#include "base/numbers.h"

namespace accl::cuda {
namespace {

using Way = Copy::Way;

std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }

// How many of the first copies are the rows of a rectangle.
std::size_t count_rows(std::span<const Copy> copies) {
  const Copy& first = copies.front();
  if (first.way == Way::kOnDevice) return 1;
  const auto is_pitch = [&](std::ptrdiff_t pitch) {
    return std::cmp_greater_equal(pitch, first.bytes) && pitch <= std::numeric_limits<int>::max();
  };
  std::size_t rows = 1;
  for (; rows < copies.size(); ++rows) {
    const Copy& row = copies[rows];
    if (!row.shares_buffers || row.way != first.way || row.bytes != first.bytes) break;
    const std::ptrdiff_t target_pitch = row.target - copies[rows - 1].target;
    const std::ptrdiff_t source_pitch = row.source - copies[rows - 1].source;
    if (!is_pitch(target_pitch) || target_pitch != copies[1].target - first.target ||
        !is_pitch(source_pitch) || source_pitch != copies[1].source - first.source) {
      break;
    }
  }
  return rows;
}

CUresult enqueue_rows(std::span<const Copy> rows, CUstream stream) {
  const Copy& first = rows.front();
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): both branches set the types.
  CUDA_MEMCPY2D rectangle{};
  if (first.way == Way::kToHost) {
    rectangle.srcMemoryType = CU_MEMORYTYPE_DEVICE;
    rectangle.srcDevice = address_of(first.source);
    rectangle.dstMemoryType = CU_MEMORYTYPE_HOST;
    rectangle.dstHost = first.target;
  } else {
    rectangle.srcMemoryType = CU_MEMORYTYPE_HOST;
    rectangle.srcHost = first.source;
    rectangle.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    rectangle.dstDevice = address_of(first.target);
  }
  rectangle.srcPitch = rows[1].source - first.source;
  rectangle.dstPitch = rows[1].target - first.target;
  rectangle.WidthInBytes = first.bytes;
  rectangle.Height = rows.size();
  return driver().cuMemcpy2DAsync(&rectangle, stream);
}

CUresult enqueue_one(const Copy& copy, CUstream stream) {
  const Driver& cu = driver();
  if (copy.way == Way::kToHost) {
    return cu.cuMemcpyDtoHAsync(copy.target, address_of(copy.source), copy.bytes, stream);
  }
  if (copy.way == Way::kToDevice) {
    return cu.cuMemcpyHtoDAsync(address_of(copy.target), copy.source, copy.bytes, stream);
  }
  return cu.cuMemcpyDtoDAsync(address_of(copy.target), address_of(copy.source), copy.bytes, stream);
}

bool takes_batches(CUstream stream, bool captured) {
  const bool is_default =
      stream == nullptr || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
  return driver().copy_batch != nullptr && !is_default && !captured;
}

CUresult enqueue_batch(std::span<const Copy> copies, CUstream stream) {
  std::vector<CUdeviceptr> targets;
  std::vector<CUdeviceptr> sources;
  std::vector<std::size_t> sizes;
  for (const Copy& copy : copies) {
    targets.push_back(address_of(copy.target));
    sources.push_back(address_of(copy.source));
    sizes.push_back(copy.bytes);
  }
  BatchAttributes attributes;
  std::size_t first = 0;
  return driver().copy_batch(targets.data(), sources.data(), sizes.data(), copies.size(),
                             &attributes, &first, 1, stream);
}

// How many of the first copies cross the bus in one direction.
std::size_t count_alike(std::span<const Copy> copies) {
  const Way way = copies.front().way;
  const auto differs = [&](const Copy& copy) { return copy.way != way; };
  return way == Way::kOnDevice ? 1 : std::ranges::find_if(copies, differs) - copies.begin();
}

}  // namespace

void enqueue_copies(std::span<const Copy> copies, CUstream stream, bool captured) {
  constexpr std::array kActions{"copy from a GPU buffer", "copy to a GPU buffer",
                                "copy a GPU buffer"};
  while (!copies.empty()) {
    const char* action = kActions[static_cast<std::size_t>(copies.front().way)];
    const std::size_t rows = count_rows(copies);
    const std::size_t alike = takes_batches(stream, captured) ? count_alike(copies) : 0;
    if (alike > rows) {
      check(enqueue_batch(copies.first(alike), stream), action);
    } else if (rows > 1) {
      check(enqueue_rows(copies.first(rows), stream), action);
    } else {
      check(enqueue_one(copies.front(), stream), action);
    }
    copies = copies.subspan(std::max(alike, rows));
  }
}

void enqueue_folds(const Device& device, const Program& program, std::span<const Copy> copies,
                   CUstream stream) {
  constexpr std::size_t kBytesPerBlock = 24 * kKiB;  // What it has in flight.
  for (const Copy& copy : copies) {
    const FoldArguments arguments{for_kernel(copy, program.ring_shift), program.addend};
    const std::size_t blocks =
        std::min<std::size_t>(divide_up(copy.bytes, kBytesPerBlock), kMostStageBlocks);
    launch(device.fold, blocks, kFoldThreads, &arguments, stream);
  }
}

std::optional<RelayArguments> relay_arguments(const Program& program, const SliceCopies& slice) {
  // Each way. One block moves only about 8 GB/s across the bus. A copy within the GPU counts less.
  constexpr std::size_t kMostBytes = 224 * kKiB;
  RelayArguments arguments{.addend = program.addend,
                           .call = program.call,
                           .copies_out = static_cast<std::uint16_t>(slice.out.size()),
                           .copies_in = static_cast<std::uint16_t>(slice.in.size())};
  RelayCopy* next = &arguments.copies[0];
  for (const std::vector<Copy>* batch : {&slice.out, &slice.in}) {
    if (batch->size() > kMostRelayCopies) return {};
    std::size_t bytes = 0;
    for (const Copy& copy : *batch) {
      bytes += copy.way == Way::kOnDevice ? copy.bytes / 4 : copy.bytes;
      *next++ = for_kernel(copy, program.ring_shift);
    }
    if (bytes > kMostBytes) return {};
  }
  return arguments;
}

}  // namespace accl::cuda
