# Builds the RDMA module if rdma-core's headers are there. Nothing is linked: libibverbs and
# librdmacm are loaded at run time.
option(ACCL_WITH_RDMA "Build the RDMA transport if rdma-core's headers are found" ON)

if(ACCL_WITH_RDMA)
  find_path(ACCL_VERBS_INCLUDE infiniband/verbs.h)
  find_path(ACCL_RDMA_CM_INCLUDE rdma/rdma_cma.h)
endif()
if(ACCL_WITH_RDMA AND ACCL_VERBS_INCLUDE AND ACCL_RDMA_CM_INCLUDE)
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_INCLUDES ${ACCL_VERBS_INCLUDE} ${ACCL_RDMA_CM_INCLUDE})
  check_cxx_source_compiles(
    "#include <rdma/rdma_cma.h>
     int main() { return RDMA_OPTION_ID_ACK_TIMEOUT + IBV_QPF_GRH_REQUIRED; }"
    ACCL_RDMA_HEADERS_SUFFICE)
  unset(CMAKE_REQUIRED_INCLUDES)
endif()

if(NOT (ACCL_WITH_RDMA AND ACCL_VERBS_INCLUDE AND ACCL_RDMA_CM_INCLUDE AND ACCL_RDMA_HEADERS_SUFFICE))
  message(STATUS "ACCL: this build has no RDMA. That needs ACCL_WITH_RDMA, and the headers of a "
                 "recent rdma-core: libibverbs-dev and librdmacm-dev, or rdma-core-devel")
  set_property(TARGET accl_transport_rdma PROPERTY SOURCES transport/rdma/absent/transport.cpp)
  return()
endif()

target_include_directories(accl_transport_rdma SYSTEM PUBLIC ${ACCL_VERBS_INCLUDE} ${ACCL_RDMA_CM_INCLUDE})
set_property(GLOBAL PROPERTY ACCL_HAS_RDMA TRUE)
