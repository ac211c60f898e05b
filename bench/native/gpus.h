#pragma once

namespace accl::bench {

// Sends a record with the name of each visible GPU.
void list_gpus();

// Sends a record with GPU 0's rates for copies to and from pinned memory, in bytes a second.
void measure_pcie();

}  // namespace accl::bench
