// Scenarios that check what collectives compute.

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <thread>
#include <utility>

#include "calls.h"

namespace accl::test {
namespace {

SCENARIO(collectives) {
  me.join();
  const std::size_t large = 150001 / me.size;
  for (const std::size_t count : {std::size_t{0}, std::size_t{3}, large}) {
    std::vector<CheckedCall> calls;
    for (int index = 0; const Collective collective : kDataCollectives) {
      ++index;
      calls.emplace_back(me, CallShape{collective, count, index % me.size, count == large,
                                       index % 3 == 0 ? 1 + (count % 4) : 0});
    }
    run_and_check(me, calls);
    me.free_arrays();
  }
}

// Small slices and two thread blocks, so that a call of modest size goes round its slots.
void run_in_slices(Rank& me, Collective collective, std::size_t count, const Candidate& candidate,
                   std::chrono::milliseconds delay = {}) {
  const Knobs knobs{.slice_bytes = count / 3, .channels = 2};
  me.comm->set_rules({{collective, true, 0, Rule::kNoLimit, candidate.algorithm, knobs}});
  std::array calls{CheckedCall(me, {collective, count, me.size - 1})};
  if (me.rank == 0) std::this_thread::sleep_for(delay);
  try {
    run_and_check(me, calls);
  } catch (const std::logic_error& error) {
    expect(false, error.what(), ", by algorithm \"", candidate.algorithm, "\"");
  }
  me.free_arrays();
}

SCENARIO(large_all_reduce) {
  me.join();
  constexpr std::size_t kCount = 600011;
  std::array calls{CheckedCall(me, {.count = kCount})};
  run_and_check(me, calls);
}

SCENARIO(every_algorithm) {
  me.join();
  for (const Collective collective : kDataCollectives) {
    // A kernel's slices are 128 KiB or more, and the third is the first to reuse a slot.
    constexpr std::size_t kCount = 100003;
    for (const Candidate& candidate : me.comm->candidates(collective, 4 * kCount, true)) {
      run_in_slices(me, collective, kCount, candidate);
    }
  }
}

// Rank 0 is late, and in a broadcast nothing but the slots holds the root back.
SCENARIO(slots_in_turn) {
  me.join();
  for (const Collective collective : {Collective::kBroadcast, Collective::kAllReduce}) {
    run_in_slices(me, collective, 400009, {}, std::chrono::milliseconds(200));
  }
}

SCENARIO(uneven_blocks) {
  me.join();
  const auto count_of = [](int from, int to) -> std::size_t {
    return (from + (2 * to)) % 3 == 2 ? 0 : 1 + (4099 * ((3 * from) + to) % 20011);
  };
  std::vector<Array*> received;
  std::vector<Array*> gathered;
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  std::vector<Buffer> listed;
  constexpr std::size_t kCount = 1001;
  for (int peer = 0; peer < me.size; ++peer) {
    inputs.push_back(me.array(count_of(me.rank, peer), values_of(me.rank, peer)).all());
    outputs.push_back(received.emplace_back(&me.array(count_of(peer, me.rank)))->all());
    listed.push_back(gathered.emplace_back(&me.array(kCount))->all());
  }
  const Buffer own = me.array(kCount, values_of(me.rank)).all();
  me.comm->all_to_all(inputs, outputs, me.options());
  me.comm->all_gather(own, listed, me.options()).wait();
  for (int peer = 0; peer < me.size; ++peer) {
    me.expect_values(*received[peer], values_of(peer, me.rank), "an uneven all_to_all");
    me.expect_values(*gathered[peer], values_of(peer), "all_gather into a list");
  }
}

// Most pairs' blocks go in packets. In most calls some ranks also have long ones, so that their
// CPUs run their end. It goes round the rings several times, with other calls in between.
SCENARIO(short_and_long_blocks) {
  me.join();
  const auto run = [&](int round, bool is_replayed) {
    const auto count_of = [&](int from, int to) -> std::size_t {
      if (from == round % (me.size + 1) && to == round / 2 % me.size) return 9001 + (round * 997);
      return 67U * ((5 * from) + to + round) % 7 * 61;
    };
    std::vector<Array*> received;
    std::vector<Buffer> inputs;
    std::vector<Buffer> outputs;
    for (int peer = 0; peer < me.size; ++peer) {
      inputs.push_back(me.array(count_of(me.rank, peer), values_of(me.rank + round, peer)).all());
      outputs.push_back(received.emplace_back(&me.array(count_of(peer, me.rank)))->all());
    }
    const auto enqueue = [&] { me.comm->all_to_all(inputs, outputs, me.options()); };
    std::optional<Graph> graph;
    if (is_replayed) {
      graph.emplace(me.stream, enqueue);
      for (int replay = 0; replay < 3; ++replay) graph->replay(me.stream);
    } else {
      enqueue();
    }
    std::array calls{CheckedCall(me, {.count = 101})};
    run_and_check(me, calls, round);
    for (int peer = 0; peer < me.size; ++peer)
      me.expect_values(*received[peer], values_of(peer + round, me.rank), text("round ", round));
  };
  for (int round = 0; round < 70; ++round) run(round, round % 16 == 5);
}

// The counts change between replays. In the second round one rank gets all the rows.
SCENARIO(counted_blocks) {
  me.join();
  constexpr std::size_t kRow = 3;
  constexpr std::size_t kMostRows = 9001;  // For a pair.
  const auto rows_of = [&](int from, int to, int round) -> std::size_t {
    if (round == 1) return to == 1 ? kMostRows : 0;
    return (from + to + round) % 3 == 2 ? 0 : 4099U * ((3 * from) + to + round) % kMostRows;
  };
  const std::size_t capacity = me.size * kMostRows * kRow;
  Array& input = me.array(capacity - (me.rank * kRow), DataType::kInt32, 4);
  Array& output = me.array(capacity);
  Array& sent = me.array(me.size);
  Array& received = me.array(me.size);
  const auto enqueue = [&] {
    me.comm->all_to_all_counted({input.all(), sent.all()}, {output.all(), received.all()}, kRow,
                                me.options());
  };
  const auto check = [&](int round, const std::function<void()>& run) {
    input.write(values_of(me.rank, round), me.stream);
    output.write([](std::size_t) { return -7; }, me.stream);
    sent.write([&](std::size_t to) { return rows_of(me.rank, static_cast<int>(to), round); },
               me.stream);
    me.await_stream();
    me.comm->barrier();
    run();
    std::vector<std::int32_t> wanted;
    for (int from = 0; from < me.size; ++from) {
      std::size_t first = 0;
      for (int to = 0; to < me.rank; ++to) first += rows_of(from, to, round) * kRow;
      const Values values = values_of(from, round);
      for (std::size_t i = 0; i < rows_of(from, me.rank, round) * kRow; ++i)
        wanted.push_back(values(first + i));
    }
    wanted.resize(capacity, -7);
    me.expect_values(output, [&](std::size_t i) { return wanted[i]; }, text("round ", round));
    me.expect_values(
        received, [&](std::size_t from) { return rows_of(static_cast<int>(from), me.rank, round); },
        "the counts");
  };
  check(0, enqueue);
  const Graph graph(me.stream, enqueue);
  for (const int round : {1, 2}) check(round, [&] { graph.replay(me.stream); });
  me.expect_sum(*me.comm, 33);
}

std::uint64_t encode(float value, DataType type) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  switch (type) {
    case DataType::kFloat16:
    case DataType::kComplex32:
      return std::bit_cast<std::uint16_t>(static_cast<_Float16>(value));
    case DataType::kBFloat16:
      return bits >> 16;
    case DataType::kFloat32:
    case DataType::kComplex64:
      return bits;
    case DataType::kFloat64:
    case DataType::kComplex128:
      return std::bit_cast<std::uint64_t>(double{value});
    default:
      return value != value ? 0x7b7b7b7b7b7b7b7b : static_cast<std::int64_t>(value);
  }
}

// Numbers whose sums and products are exact in any order, and the odd NaN.
std::vector<std::byte> exact_numbers(int rank, std::size_t count, DataType type) {
  constexpr std::array kNumbers{1.0F, -2.0F, 0.0F, 2.0F, -0.0F, -1.0F, 1.0F};
  const std::size_t width = size_of(type) / (type >= DataType::kComplex32 ? 2 : 1);
  std::vector<std::byte> bytes(count * size_of(type));
  for (std::size_t i = 0; i < bytes.size() / width; ++i) {
    const float value = i % 41 == 5 + static_cast<std::size_t>(rank)
                            ? std::numeric_limits<float>::quiet_NaN()
                            : kNumbers[((i / 7 * rank) + i) % kNumbers.size()];
    const std::uint64_t bits = encode(value, type);
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return bytes;
}

// Against the same call on host memory, which other code computes. Averages are exact only if the
// number of ranks is a power of two.
void check_types_and_ops(Rank& me, bool scatters) {
  using enum DataType;
  constexpr std::size_t kCount = 1033;
  const std::size_t input_count = kCount * (scatters ? me.size : 1);
  const auto reduce = [&](const Buffer& input, const Buffer& output, const Reduction& reduction) {
    (scatters ? me.comm->reduce_scatter({&input, 1}, output, reduction, me.options())
              : me.comm->all_reduce(input, output, reduction, me.options()))
        .wait();
  };
  for (const DataType type : {kInt8, kUInt8, kInt16, kInt32, kUInt32, kInt64, kUInt64, kFloat16,
                              kBFloat16, kFloat32, kFloat64, kComplex32, kComplex64, kComplex128}) {
    std::vector<std::byte> numbers = exact_numbers(me.rank, input_count, type);
    Array& input = me.array(input_count, type);
    input.write(numbers, me.stream);
    const std::array outputs{&me.array(kCount, type), &me.array(kCount, type, 1)};
    for (int number = 0; number < kReduceOpCount; ++number) {
      const auto op = static_cast<ReduceOp>(number);
      // The sign of a zero in a complex product depends on the order of the ranks.
      if (!supports(type, op) || (scatters && type >= kComplex32 && op == ReduceOp::kProduct))
        continue;
      const Reduction reduction{op, op == ReduceOp::kPremulSum ? 1.0 + me.rank : 1.0};
      std::vector<std::byte> expected(kCount * size_of(type));
      reduce({numbers.data(), input_count, type}, {expected.data(), kCount, type}, reduction);
      Array& output = *outputs[number == 1 || number == 4 ? 1 : 0];
      reduce(input.all(), output.all(), reduction);
      output.fetch(me.stream);
      me.await_stream();
      const auto differs = std::ranges::mismatch(expected, output.fetched()).in1;
      expect(differs == expected.end(), "wrong result of ", name_of(op), " of ", name_of(type),
             " at byte ", differs - expected.begin());
    }
    me.free_arrays();
  }
}

SCENARIO(types_and_ops) {
  me.join();
  if (std::getenv("TEST_PACKETS") == nullptr)
    me.comm->set_rules({{.on_device = true, .algorithm = "direct"}});
  check_types_and_ops(me, false);
}

void scatter_by_cpu_reduce(Rank& me, const Knobs& knobs = {}) {
  me.comm->set_rules({{Collective::kReduceScatter, true, 0, Rule::kNoLimit, "cpu_reduce", knobs}});
}

SCENARIO(own_block_of_every_type) {
  me.join();
  scatter_by_cpu_reduce(me);
  check_types_and_ops(me, true);
}

// Every pair of values whose order could show in a result: zeros, infinities and unlike NaNs.
void check_order_does_not_show(Rank& me) {
  constexpr std::array<std::uint32_t, 7> kBits{0,          0x80000000, 0x3f800000, 0x7f800000,
                                               0xff800000, 0x7fc00001, 0xffc00002};
  std::vector<std::uint32_t> own;
  for (const std::uint32_t first : kBits)
    for (const std::uint32_t second : kBits) own.push_back(me.rank == 0 ? first : second);
  Array& array = me.array(own.size(), DataType::kFloat32);
  for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax}) {
    std::vector<std::uint32_t> expected = own;
    const Buffer on_host{expected.data(), expected.size(), DataType::kFloat32};
    me.comm->all_reduce(on_host, on_host, {op}).wait();
    array.write(std::as_bytes(std::span(own)), me.stream);
    me.comm->all_reduce(array.all(), array.all(), {op}, me.options());
    array.fetch(me.stream);
    me.await_stream();
    expect(std::ranges::equal(array.fetched(), std::as_bytes(std::span(expected))),
           "wrong bits from ", name_of(op));
  }
}

SCENARIO(swapped_inputs) {
  me.join();
  me.comm->set_rules({{.on_device = true, .algorithm = "cpu_reduce+one_shot"}});
  check_types_and_ops(me, false);
  check_order_does_not_show(me);
  std::array calls{CheckedCall(me, {.count = 300007, .in_place = true}),
                   CheckedCall(me, {.count = 300007, .misalignment = 1})};
  run_and_check(me, calls);
}

// The output is the very block that stays on the GPU. With many slices the relay cannot run it.
SCENARIO(own_block_in_place) {
  me.join();
  constexpr std::size_t kCount = 50003;
  for (const std::size_t slice_bytes : {std::size_t{0}, kCount / 4}) {
    scatter_by_cpu_reduce(me, {.slice_bytes = slice_bytes});
    Array& data = me.array(me.size * kCount, values_of(me.rank));
    const Buffer input = data.all();
    me.comm->reduce_scatter({&input, 1}, data.part(me.rank * kCount, kCount), {}, me.options());
    const std::array values{values_of(me.rank), sums_of(me.size)};
    me.expect_values(
        data, [&](std::size_t i) { return values[std::cmp_equal(i / kCount, me.rank)](i); },
        "reduce_scatter in place");
    me.free_arrays();
  }
}

SCENARIO(registered_buffers) {
  me.join();
  constexpr std::size_t kCount = (std::size_t{1} << 19) + 24;
  for (const CallShape& shape : {CallShape{Collective::kAllReduce, kCount, 0, true},
                                 CallShape{Collective::kAllGather, kCount / me.size},
                                 CallShape{Collective::kReduceScatter, kCount / me.size}}) {
    std::array calls{CheckedCall(me, shape)};
    const std::uint64_t input = me.comm->register_buffer(calls[0].input().all());
    const std::uint64_t output = me.comm->register_buffer(calls[0].output().all());
    // Ranks post their buffers in one call, and have all mapped them by the end of the next.
    for (int round = 0; round < 3; ++round) run_and_check(me, calls, round);
    me.comm->deregister_buffer(input);
    if (me.rank != 0) me.comm->deregister_buffer(output);
    if (shape.in_place) run_and_check(me, calls, 3);
    if (me.rank == 0) me.comm->deregister_buffer(output);
  }
}

}  // namespace
}  // namespace accl::test
