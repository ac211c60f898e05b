#pragma once

#include <array>
#include <cstddef>
#include <stdexcept>
#include <string>

namespace accl::bench::nccl {

using Comm = void*;
using Stream = void*;

struct Id {
  std::array<std::byte, 128> bytes{};
};

// One loaded copy of the library. It stays loaded, as its threads outlive its communicators.
class File {
 public:
  explicit File(const std::string& path);

  void* find(const char* name) const;
  void check(int result, const char* name) const;
  // Makes the peer-to-peer transport, whose symbol has this address in the file, turn down every
  // pair of ranks. NCCL_P2P_DISABLE does not, for ranks on one GPU.
  void deny_peer_access(std::size_t p2p_transport) const;

 private:
  void* handle_;
};

// A function of NCCL's that throws when it fails.
template <typename... Arguments>
class Function {
 public:
  Function(const File& file, const char* name)
      : file_(file),
        name_(name),
        function_(reinterpret_cast<int (*)(Arguments...)>(file.find(name))) {}

  void operator()(Arguments... arguments) const { file_.check(function_(arguments...), name_); }
  void unchecked(Arguments... arguments) const { function_(arguments...); }

 private:
  File file_;
  const char* name_;
  int (*function_)(Arguments...);
};

// Types and ops, which are enums in NCCL's header, are the `int`s after a count.
struct Api {
  File file;
  Function<int*> version{file, "ncclGetVersion"};
  Function<Id*> create_id{file, "ncclGetUniqueId"};
  Function<Comm*, int, Id, int> init_rank{file, "ncclCommInitRank"};
  Function<Comm*, int, const int*> init_all{file, "ncclCommInitAll"};
  Function<Comm> destroy{file, "ncclCommDestroy"};
  Function<Comm, int*> async_error{file, "ncclCommGetAsyncError"};
  Function<int*, void*, int, int, Comm> create_premul_sum{file, "ncclRedOpCreatePreMulSum"};
  Function<int, Comm> destroy_op{file, "ncclRedOpDestroy"};
  Function<Comm, void*, std::size_t, void**> register_buffer{file, "ncclCommRegister"};
  Function<> group_start{file, "ncclGroupStart"};
  Function<> group_end{file, "ncclGroupEnd"};
  Function<const void*, void*, std::size_t, int, int, Comm, Stream> all_reduce{file,
                                                                               "ncclAllReduce"};
  Function<const void*, void*, std::size_t, int, Comm, Stream> all_gather{file, "ncclAllGather"};
  Function<const void*, void*, std::size_t, int, int, Comm, Stream> reduce_scatter{
      file, "ncclReduceScatter"};
  Function<const void*, void*, std::size_t, int, int, Comm, Stream> broadcast{file,
                                                                              "ncclBroadcast"};
  Function<const void*, void*, std::size_t, int, int, int, Comm, Stream> reduce{file, "ncclReduce"};
  Function<const void*, std::size_t, int, int, Comm, Stream> send{file, "ncclSend"};
  Function<void*, std::size_t, int, int, Comm, Stream> receive{file, "ncclRecv"};
};

}  // namespace accl::bench::nccl
