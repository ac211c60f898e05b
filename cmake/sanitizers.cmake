# ACCL_SANITIZE instruments the whole build. tools/sanitize and tools/fuzz use it.
set(ACCL_SANITIZE "" CACHE STRING "address (with UBSan, and libFuzzer under Clang), or thread")

if(ACCL_SANITIZE STREQUAL "address")
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
    set(ACCL_LIBFUZZER ON)
  endif()
elseif(ACCL_SANITIZE STREQUAL "thread")
  set(sanitizers -fsanitize=thread)
elseif(ACCL_SANITIZE)
  message(FATAL_ERROR "ACCL_SANITIZE is ${ACCL_SANITIZE}; it takes: address, thread")
else()
  return()
endif()

add_compile_options(${sanitizers} -fno-omit-frame-pointer)
add_link_options(${sanitizers})
add_compile_options(-Wno-deprecated-declarations)  # GCC's own headers use what they deprecate.
# Clang puts the sanitizer's runtime in the program, so a library cannot have all its symbols.
link_libraries("$<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>>:-Wl,-z,undefs>")
