find_package(doctest REQUIRED)

get_property(rooms GLOBAL PROPERTY ACCL_ROOMS)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(accl_tests ${sources})
target_link_libraries(accl_tests PRIVATE ${rooms} doctest::doctest)
# The tests' own code gains nothing from the optimizer but compile time.
target_compile_options(accl_tests PRIVATE -O1)

add_test(NAME accl_tests COMMAND accl_tests)
set_tests_properties(accl_tests PROPERTIES TIMEOUT 600)
