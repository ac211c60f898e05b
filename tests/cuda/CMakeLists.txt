# Not ctests: the test modules here start the program's processes, on each machine.
add_subdirectory(../sim_driver ${PROJECT_BINARY_DIR}/tests/sim_driver)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(accl_cuda_ranks ${sources})
target_include_directories(accl_cuda_ranks SYSTEM PRIVATE ${ACCL_CUDA_INCLUDE})
target_include_directories(accl_cuda_ranks PRIVATE ${PROJECT_SOURCE_DIR}/csrc/bindings)
target_compile_options(accl_cuda_ranks PRIVATE -O1)
set_target_properties(accl_cuda_ranks PROPERTIES UNITY_BUILD ON)
target_link_libraries(accl_cuda_ranks PRIVATE
  accl accl_nccl sim_driver Threads::Threads ${CMAKE_DL_LIBS})
# The program takes the real driver unless LD_LIBRARY_PATH leads to the simulated one. That also
# leads to the mutants, so its own path for ACCL is of the kind that gives way.
set_target_properties(accl_cuda_ranks PROPERTIES SKIP_BUILD_RPATH ON)
target_link_options(accl_cuda_ranks PRIVATE LINKER:--enable-new-dtags
  "LINKER:-rpath,$<TARGET_FILE_DIR:accl>:$<TARGET_FILE_DIR:accl_nccl>")

# accl_mutants: the library and the driver again, from a copy of csrc/cuda with faults put in. Only
# test_cuda_simulator.py builds it.
find_package(Python REQUIRED COMPONENTS Interpreter)
set(original ${PROJECT_SOURCE_DIR}/csrc/cuda)
set(mutated ${CMAKE_CURRENT_BINARY_DIR}/mutated)
file(GLOB_RECURSE originals CONFIGURE_DEPENDS ${original}/*)
string(REPLACE ${original} ${mutated}/cuda copies "${originals}")
add_custom_command(
  OUTPUT ${mutated}/host_code.cpp ${mutated}/switch.h ${copies}
  COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/mutants.py ${original} ${mutated}
  DEPENDS mutants.py ${originals})
add_custom_target(accl_mutated_source DEPENDS ${mutated}/host_code.cpp)

get_property(kernel_source GLOBAL PROPERTY ACCL_KERNEL_SOURCE)
string(REPLACE ${original} ${mutated}/cuda kernel_source ${kernel_source})
add_sim_driver(sim_mutant_driver ${kernel_source} ${mutated} EXCLUDE_FROM_ALL)

# All of the library's objects, but for the CUDA folder's.
get_target_property(other_parts accl LINK_LIBRARIES)
list(FILTER other_parts EXCLUDE REGEX "^accl_cuda")
add_library(accl_mutants SHARED EXCLUDE_FROM_ALL ${mutated}/host_code.cpp)
target_link_libraries(accl_mutants PRIVATE ${other_parts} accl_cuda_loader)
target_include_directories(accl_mutants BEFORE PRIVATE ${mutated})
target_include_directories(accl_mutants SYSTEM PRIVATE ${ACCL_CUDA_INCLUDE})
# The simulated driver never reads the image, so any file will do.
target_compile_definitions(accl_mutants PRIVATE
  ACCL_KERNEL_IMAGE="${kernel_source}" ACCL_CUDA_ARCHITECTURES="")
set_target_properties(accl_mutants PROPERTIES
  OUTPUT_NAME accl LIBRARY_OUTPUT_DIRECTORY ${mutated} EXPORT_COMPILE_COMMANDS OFF)
foreach(target IN ITEMS accl_mutants sim_mutant_driver_kernels)
  target_compile_options(${target} PRIVATE -O0 -w -include ${mutated}/switch.h)
  add_dependencies(${target} accl_mutated_source)
endforeach()
add_dependencies(accl_mutants sim_mutant_driver)
