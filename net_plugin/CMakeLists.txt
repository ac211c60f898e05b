file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(nccl-net-accl MODULE ${sources})
target_include_directories(nccl-net-accl PRIVATE .)
accl_modules(modules "base|codec|transport_(core|socket|tcp|rdma|network)")
target_link_libraries(nccl-net-accl PRIVATE ${modules})
# NCCL unloads a plugin with its last communicator, when our threads may still be saying goodbye.
target_link_options(nccl-net-accl PRIVATE
  LINKER:--no-undefined,-z,nodelete,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(nccl-net-accl PROPERTIES
  LINK_DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/exports.map
  UNITY_BUILD ON
  UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS nccl-net-accl LIBRARY DESTINATION lib)

if(ACCL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/plugin ${PROJECT_BINARY_DIR}/tests/plugin)
endif()
