# Gives the CUDA modules their kernels, or makes them host-only if there is no nvcc. Only the driver
# API is used, so nothing is linked: the kernels are embedded as one image for all architectures.
option(ACCL_WITH_CUDA "Build for GPUs if nvcc is found" ON)
set(ACCL_CUDA_ARCHITECTURES "" CACHE STRING "As 80;90. Empty: all that nvcc supports, from V100 on")
option(ACCL_OPTIMIZE_KERNELS "Off compiles slow kernels quickly, where no GPU will run them" ON)

if(ACCL_WITH_CUDA)
  find_program(ACCL_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
endif()
if(ACCL_WITH_CUDA AND ACCL_NVCC)
  execute_process(COMMAND ${ACCL_NVCC} --version OUTPUT_VARIABLE nvcc_banner)
  string(REGEX MATCH "release ([0-9]+)" _ "${nvcc_banner}")
  set(nvcc_major ${CMAKE_MATCH_1})
endif()

if(NOT nvcc_major GREATER_EQUAL 12)
  message(STATUS "ACCL: no nvcc of CUDA 12 or later, so this build is host-only")
  set_property(TARGET accl_cuda_driver PROPERTY SOURCES cuda/driver/absent/facts.cpp)
  set_property(TARGET accl_cuda_kernels PROPERTY SOURCES cuda/kernels/lowering.cpp)
  set_property(TARGET accl_cuda_staging PROPERTY SOURCES cuda/staging/absent/stream_launcher.cpp)
  return()
endif()

set(kernel ${PROJECT_SOURCE_DIR}/csrc/cuda/kernels/kernels.cu)
set_property(GLOBAL PROPERTY ACCL_KERNEL_SOURCE ${kernel})
# nvcc may be a link or a wrapper, so ask it where its headers are.
execute_process(COMMAND ${ACCL_NVCC} --dryrun -E ${kernel} ERROR_VARIABLE nvcc_steps)
string(REGEX MATCH "INCLUDES=\"-I([^\"]+)\"" _ "${nvcc_steps}")
find_path(ACCL_CUDA_INCLUDE cuda.h HINTS ${CMAKE_MATCH_1} REQUIRED)

set(architectures ${ACCL_CUDA_ARCHITECTURES})
if(NOT architectures)
  execute_process(COMMAND ${ACCL_NVCC} --list-gpu-arch OUTPUT_VARIABLE listed)
  string(REGEX MATCHALL "[0-9]+" architectures "${listed}")
  # Code for one GPU runs on the later ones of its generation. 75 stands in where 70 is dropped.
  list(FILTER architectures INCLUDE REGEX "^(75|([7-9]|..)0)$")
endif()
list(SORT architectures COMPARE NATURAL)
foreach(architecture IN LISTS architectures)
  list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
endforeach()
# PTX too, for GPUs newer than the toolkit.
list(GET architectures -1 newest)
list(APPEND targets -gencode=arch=compute_${newest},code=compute_${newest})

execute_process(COMMAND ${ACCL_NVCC} --help OUTPUT_VARIABLE nvcc_options)
if(NOT ACCL_OPTIMIZE_KERNELS AND nvcc_options MATCHES "--Ofast-compile")
  list(APPEND targets --Ofast-compile=max)
endif()

set(image ${PROJECT_BINARY_DIR}/kernels.fatbin)
add_custom_command(
  OUTPUT ${image}
  COMMAND ${ACCL_NVCC} -std=c++17 -O3 -fmad=false --threads 0 -Wno-deprecated-gpu-targets -ccbin ${CMAKE_CXX_COMPILER}
          ${targets} -fatbin -MD -MF ${image}.d -o ${image} ${kernel}
  DEPENDS ${kernel}
  DEPFILE ${image}.d
  VERBATIM)

list(JOIN architectures " " architecture_text)
target_sources(accl_cuda_kernels PRIVATE ${image})
foreach(module IN ITEMS driver kernels staging)
  target_include_directories(accl_cuda_${module} SYSTEM PRIVATE ${ACCL_CUDA_INCLUDE})
endforeach()
# On one file, so that ccache has the others whatever the architectures.
set_source_files_properties(
  ${PROJECT_SOURCE_DIR}/csrc/cuda/driver/driver.cpp
  PROPERTIES COMPILE_DEFINITIONS ACCL_CUDA_ARCHITECTURES="${architecture_text}")
set_source_files_properties(
  ${PROJECT_SOURCE_DIR}/csrc/cuda/kernels/device.cpp
  PROPERTIES OBJECT_DEPENDS ${image} COMPILE_DEFINITIONS ACCL_KERNEL_IMAGE="${image}")
