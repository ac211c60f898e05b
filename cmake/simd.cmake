# Compiler options for csrc/reduce and csrc/codec. Only the files named here may hold AVX instructions.
#
# Results must not depend on the CPU, so nothing may be fused. The vectorizer is off because GCC's
# fuses complex products regardless; the kernels spell out their own vectors.
target_compile_options(accl_reduce PRIVATE -ffp-contract=off -fno-fast-math -fno-tree-vectorize)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set_source_files_properties(${PROJECT_SOURCE_DIR}/csrc/reduce/avx2.cpp
    ${PROJECT_SOURCE_DIR}/csrc/codec/avx2.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx2;-mbmi;-mf16c")
  set_source_files_properties(${PROJECT_SOURCE_DIR}/csrc/reduce/avx512.cpp
    ${PROJECT_SOURCE_DIR}/csrc/codec/avx512.cpp
    PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl;-mbmi;-mf16c")
endif()
