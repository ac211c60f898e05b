cmake_minimum_required(VERSION 3.22)
file(STRINGS VERSION accl_version)
project(accl VERSION ${accl_version} LANGUAGES CXX)

option(ACCL_BUILD_PYTHON "Build the Python modules (setup.py turns this on)" OFF)
option(ACCL_BUILD_TESTS "Build the C++ tests (needs doctest)" OFF)
option(ACCL_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)  # With CMAKE_UNITY_BUILD, each target is one unit.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers $<$<BOOL:${ACCL_WERROR}>:-Werror>)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With paths taken from here, a build in one of pip's temporary folders reuses an earlier one's.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} ${CCACHE})
endif()
find_package(Threads REQUIRED)

include(cmake/json.cmake)
include(cmake/sanitizers.cmake)
include(cmake/rooms.cmake)
add_subdirectory(csrc)
add_subdirectory(csrc/bindings/nccl)
add_subdirectory(net_plugin)

# Under setup.py the install prefix is the `accl` package's folder.
install(TARGETS accl LIBRARY DESTINATION lib)
install(DIRECTORY csrc/include/accl DESTINATION include)

if(ACCL_BUILD_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(pybind11 CONFIG REQUIRED)
  add_subdirectory(csrc/bindings/python)
  install(DIRECTORY csrc/bindings/torch/ DESTINATION torch_src)
  add_subdirectory(bench/native)
endif()

if(ACCL_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
  add_subdirectory(tests/fuzz)
endif()
