#pragma once

#include <memory>

#include "transport/socket/trust.h"

// A program may take its secret out of the environment once it has started. While it has a group
// open with that secret, its new groups get the same one, and do not go on in the clear.
namespace accl::runtime {

// For an open group to keep.
std::shared_ptr<const transport::Trust> hold_secret(const transport::Trust& trust);

// As the settings say, but with the latest held secret if they give none.
transport::Trust trust_for_new_group();
// The secret alone. A held one also stands in for one that cannot be read.
transport::Trust trust_for_rendezvous();

}  // namespace accl::runtime
