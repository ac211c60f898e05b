// Follows the docs and headers of release 0.1.0. The two ranks are threads.
#include <accl/communicator.h>
#include <accl/monitor.h>

#include <iostream>
#include <thread>
#include <vector>

int main() {
  const auto id = accl::UniqueId::create();
  const auto run = [&](int rank) {
    const auto print = [&](const auto& value) {
      if (rank == 0) std::cout << value << "\n";
    };
    accl::Communicator comm(id, rank, 2, {.name = "job", .timeout = std::chrono::seconds(50)});
    std::vector<float> values(1000, static_cast<float>(rank + 1));
    const accl::Buffer buffer{values.data(), values.size(), accl::DataType::kFloat32};
    comm.all_reduce(buffer, buffer);
    print(values[0]);

    const double factor = 0.25;
    comm.all_reduce(buffer, buffer, {accl::ReduceOp::kPremulSum, factor}, {.async = true}).wait();
    print(values[0]);

    if (rank == 1) values[0] = 7;
    using Direction = accl::Transfer::Direction;
    const std::vector<accl::Transfer> transfers{
        {rank == 1 ? Direction::kSend : Direction::kReceive, buffer, 1 - rank, 5}};
    comm.transfer(transfers);
    print(values[0]);
    print(!accl::stats().calls.empty());

    try {
      comm.broadcast(buffer, buffer, rank);
    } catch (const accl::Error& error) {
      if (error.code() == accl::ErrorCode::kMismatch) print("mismatch");
    }
    comm.close();
  };
  const std::jthread other(run, 1);
  run(0);
}
