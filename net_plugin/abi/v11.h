#pragma once

#include "abi/common.h"

// ncclNet_v11_t, from NCCL 2.28. Each communicator gets a context.
namespace accl::plugin::abi::v11 {

struct Config {
  int traffic_class;
};

struct Hints;

struct Properties {
  const char* name;
  const char* pci_path;
  std::uint64_t guid;
  int memory_kinds;
  int registration_is_global;
  int force_flush;
  int megabits;
  int port;
  float latency;
  int most_comms;
  int most_grouped_receives;
  Offload offload;
  int offload_version;
  Parts<4> parts;
  std::size_t most_transfer_bytes;
  std::size_t most_collective_bytes;
  int most_grouped_requests;
};

struct Net {
  const char* name;
  Result (*init)(void** context, std::uint64_t communicator, Config* config, Logger logger,
                 Profiler profiler);
  Result (*devices)(int* count);
  Result (*get_properties)(int device, Properties* properties);
  Result (*listen)(void* context, int device, void* handle, void** listener);
  Result (*connect)(void* context, int device, void* handle, void** sender,
                    OffloadHandle** offload);
  Result (*accept)(void* listener, void** receiver, OffloadHandle** offload);
  Result (*register_memory)(void* comm, void* data, std::size_t bytes, int kind, void** region);
  Result (*register_dma_buf)(void* comm, void* data, std::size_t bytes, int kind,
                             std::uint64_t offset, int fd, void** region);
  Result (*deregister_memory)(void* comm, void* region);
  Result (*send)(void* sender, void* data, std::size_t bytes, int tag, void* region, void* event,
                 void** request);
  Result (*receive)(void* receiver, int count, void** data, std::size_t* bytes, int* tags,
                    void** regions, void** events, void** request);
  Result (*flush)(void* receiver, int count, void** data, int* bytes, void** regions,
                  void** request);
  Result (*test)(void* request, int* done, int* bytes);
  Result (*close_sender)(void* sender);
  Result (*close_receiver)(void* receiver);
  Result (*close_listener)(void* listener);
  Result (*get_device_region)(void* comm, void* region, void** on_device);
  Result (*receive_consumed)(void* receiver, int count, void* request);
  Result (*fuse_devices)(int* device, Parts<4>* parts);
  Result (*finalize)(void* context);
  Result (*set_hints)(void* context, Hints* hints);
};

}  // namespace accl::plugin::abi::v11
