/* What ACCL's libnccl.so.2 adds to NCCL's C API. The functions return an ncclResult_t. */
#pragma once

#include "accl/export.h"

/* For ncclCommShrink, with no list: abort the communicator, and leave out whoever is lost. */
#define ACCL_SHRINK_LOST 0x10000

#ifdef __cplusplus
extern "C" {
#endif

struct ncclComm;

/* In both, `ranks` has room for as many as ncclCommCount gives, and `count` gets how many there
 * are. */

/* The ranks that the communicator's error blames. None while it is sound. */
ACCL_API int acclCommRanksAtFault(struct ncclComm* comm, int* ranks, int* count);
/* Each rank's rank in the communicator that this one was shrunk or split from, if there is one. */
ACCL_API int acclCommParentRanks(struct ncclComm* comm, int* ranks, int* count);

#ifdef __cplusplus
}
#endif
