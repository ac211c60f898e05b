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
