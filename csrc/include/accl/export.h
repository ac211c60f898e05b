#pragma once

// libaccl.so exports only what carries this mark.
#define ACCL_API __attribute__((visibility("default")))
