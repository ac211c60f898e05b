find_package(doctest REQUIRED)

# It links nothing of ACCL's: like NCCL, it loads the plugin and knows only the ABI.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(accl_plugin_tests ${sources})
add_dependencies(accl_plugin_tests nccl-net-accl)
target_include_directories(accl_plugin_tests PRIVATE ${PROJECT_SOURCE_DIR}/net_plugin)
target_link_libraries(accl_plugin_tests PRIVATE doctest::doctest Threads::Threads ${CMAKE_DL_LIBS})
target_compile_definitions(accl_plugin_tests PRIVATE PLUGIN_FILE="$<TARGET_FILE:nccl-net-accl>")
target_compile_options(accl_plugin_tests PRIVATE -O0)
set_target_properties(accl_plugin_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(main.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_test(NAME accl_plugin_tests COMMAND accl_plugin_tests)
add_test(NAME accl_plugin_hosts
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/on-hosts $<TARGET_FILE:accl_plugin_tests>)
set_tests_properties(accl_plugin_tests accl_plugin_hosts PROPERTIES TIMEOUT 300)
set_tests_properties(accl_plugin_hosts PROPERTIES SKIP_RETURN_CODE 77)
