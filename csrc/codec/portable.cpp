#include "codec/blocks.h"

constinit const accl::codec::BlockCoder accl::codec::kPortableCoder =
    make_coder<PortableBitmaps<16>>();
