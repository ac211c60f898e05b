# A stand-in for NVIDIA's driver, which a program finds through LD_LIBRARY_PATH. docs/internals/testing.md
# describes it.

# Builds the product's kernels for the host from `source`, and links a driver in `folder`.
function(add_sim_driver name source folder)
  add_library(${name}_kernels OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels.cpp)
  target_compile_definitions(${name}_kernels PRIVATE ACCL_KERNEL_SOURCE="${source}")
  target_compile_options(${name}_kernels PRIVATE
    -O1 -fsanitize=thread -fprofile-update=single -ffp-contract=off -fno-strict-aliasing
    -fno-exceptions -w)
  set_target_properties(${name}_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # Not for clang-tidy.

  add_library(${name} SHARED ${ARGN})
  target_link_libraries(${name} PRIVATE ${name}_kernels sim_driver_core)
  # now: a lazy binding would need more stack than a fiber has. nodelete: its thread never ends.
  target_link_options(${name} PRIVATE LINKER:--no-undefined LINKER:-z,now LINKER:-z,nodelete)
  set_target_properties(${name} PROPERTIES
    OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${folder})
endfunction()

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/kernels.cpp$")
add_library(sim_driver_core OBJECT ${sources})
target_include_directories(sim_driver_core SYSTEM PUBLIC ${ACCL_CUDA_INCLUDE})
target_link_libraries(sim_driver_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
# A fortified _longjmp refuses to change stacks.
target_compile_options(sim_driver_core PRIVATE -O1 -U_FORTIFY_SOURCE)
set_target_properties(sim_driver_core PROPERTIES UNITY_BUILD ON)

get_property(kernel_source GLOBAL PROPERTY ACCL_KERNEL_SOURCE)
add_sim_driver(sim_driver ${kernel_source} ${CMAKE_CURRENT_BINARY_DIR})
