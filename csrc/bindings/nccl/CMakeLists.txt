file(GLOB sources CONFIGURE_DEPENDS *.cpp)
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_library(accl_nccl SHARED ${sources})
target_link_libraries(accl_nccl PRIVATE accl accl_cuda_loader Threads::Threads)
target_compile_options(accl_nccl PRIVATE $<$<CONFIG:Release>:-O2>)
# nodelete: its threads and its exit handler outlive a dlclose.
target_link_options(accl_nccl PRIVATE
  LINKER:--no-undefined LINKER:--version-script=${exports} LINKER:-z,nodelete)
set_target_properties(accl_nccl PROPERTIES
  OUTPUT_NAME nccl
  SUFFIX .so.2  # One file, whose name is its SONAME: a wheel cannot hold links.
  LINK_DEPENDS ${exports}
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0
  INSTALL_RPATH "$ORIGIN")
install(TARGETS accl_nccl LIBRARY DESTINATION lib)
