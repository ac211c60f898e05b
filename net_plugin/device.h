#pragma once

#include <string>

namespace accl::plugin {

// The one network device that NCCL is shown. It stands for all the host's cards, since the
// transports spread each link over them.
struct Device {
  std::string name;      // Of the fastest card.
  std::string pci_path;  // Likewise. Empty if it is virtual.
  int megabits = 0;      // Of all cards together.
};

// That of the calling thread's network namespace. It lives as long as the process.
// Throws if there is no usable interface.
const Device& device();

}  // namespace accl::plugin
