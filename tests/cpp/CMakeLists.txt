find_package(doctest REQUIRED)

accl_modules(modules "")
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/conformance_test.cpp$")
# The RDMA tests run this suite too.
add_library(accl_conformance OBJECT conformance_test.cpp)
target_link_libraries(accl_conformance PRIVATE accl_transport_network accl_transport_shm doctest::doctest)
add_executable(accl_tests ${sources})
set_source_files_properties(openssl_test.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(accl_tests PRIVATE ${modules} accl_conformance doctest::doctest)
# The tests' own code gains nothing from the optimizer but compile time.
target_compile_options(accl_conformance PRIVATE -O1)
target_compile_options(accl_tests PRIVATE -O1)
# It has vectors that are wider than the instruction set's.
set_source_files_properties(lossless_test.cpp PROPERTIES COMPILE_OPTIONS -Wno-psabi)
if(ACCL_SANITIZE)
  target_compile_definitions(accl_tests PRIVATE ACCL_SANITIZED)
  # A sanitized build is not optimized, but for the modules in which the tests spend their time.
  accl_modules(busy "plan|collectives|reduce|codec")
  foreach(module IN LISTS busy)
    target_compile_options(${module} PRIVATE -O1)
  endforeach()
endif()
if(ACCL_SANITIZE STREQUAL "thread")
  target_sources(accl_tests PRIVATE thread_sanitizer/one_mapping.cpp)
  target_link_options(accl_tests PRIVATE LINKER:--wrap=mmap,--wrap=munmap)
endif()

add_test(NAME accl_tests COMMAND accl_tests)
set_tests_properties(accl_tests PROPERTIES TIMEOUT 600)

get_property(has_rdma GLOBAL PROPERTY ACCL_HAS_RDMA)
if(has_rdma)
  add_subdirectory(../rdma ${PROJECT_BINARY_DIR}/tests/rdma)
endif()
