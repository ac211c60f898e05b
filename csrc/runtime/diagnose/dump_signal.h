#pragma once

#include <cstdint>

// The signal that asks for a dump. Its handler only counts, and each engine looks at the count once
// a tick, so a dump needs nothing of the program's own threads.
namespace accl::runtime {

// Handles ACCL_DUMP_SIGNAL from now on, unless the program handles or ignores it.
void listen_for_dump_signal();

std::uint32_t dump_signals_received();

}  // namespace accl::runtime
