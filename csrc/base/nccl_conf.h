#pragma once

#include <string>

namespace accl {

// The value that NCCL's configuration files give a variable, or "". The user's file, which is
// NCCL_CONF_FILE or else ~/.nccl.conf, overrides /etc/nccl.conf. The files are read once, and again
// only if the path of the user's changes.
std::string nccl_conf_value(const std::string& name);

}  // namespace accl
