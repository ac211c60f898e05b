#pragma once

namespace accl::torch_adapter {

// Torch hands a backend a temporary copy of any tensor that is lazily negated or conjugated, and
// never copies it back. After this, ACCL's groups get the tensor itself. Call it once.
void pass_lazy_views_through();

}  // namespace accl::torch_adapter
