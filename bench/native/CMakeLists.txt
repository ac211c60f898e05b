file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(accl-bench-driver ${sources})
target_link_libraries(accl-bench-driver PRIVATE
  accl accl_cuda_loader nlohmann_json::nlohmann_json Threads::Threads ${CMAKE_DL_LIBS})
set_target_properties(accl-bench-driver PROPERTIES
  UNITY_BUILD ON  # A quarter of the compile time: the files are small and share their headers.
  UNITY_BUILD_BATCH_SIZE 0
  INSTALL_RPATH "$ORIGIN/../lib:$ORIGIN/../comm/lib")  # In a wheel, and in an editable checkout.
install(TARGETS accl-bench-driver RUNTIME DESTINATION bench)
install(PROGRAMS ${PROJECT_SOURCE_DIR}/tools/test-hosts DESTINATION bench)  # For `accl bench report`.
