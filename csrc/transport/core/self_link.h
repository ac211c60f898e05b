#pragma once

#include <memory>

#include "transport/core/link.h"

namespace accl::transport {

// The link from a rank to itself.
std::unique_ptr<Link> make_self_link();

}  // namespace accl::transport
