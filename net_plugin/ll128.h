#pragma once

namespace accl::plugin {

// LL128's kernels take a line's last word to mean that all 128 bytes have arrived, which a copy by
// the CPU does not promise. This rules it out in NCCL_PROTO, which NCCL reads for each communicator
// after it has started its network. Throws kUnsupported if the user's own value asks for LL128.
void rule_out_ll128();

}  // namespace accl::plugin
