# Not a ctest: it runs in a guest, which test_rdma_guest.py boots.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(accl_rdma_tests ${sources})
target_include_directories(accl_rdma_tests PRIVATE ../cpp)
target_link_libraries(accl_rdma_tests PRIVATE ${modules} accl_conformance doctest::doctest)
target_compile_options(accl_rdma_tests PRIVATE -O1)
set_target_properties(accl_rdma_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(main.cpp spy.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
