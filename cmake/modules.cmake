# accl_module(FOLDER [USES folder...]) builds every .cpp in csrc/FOLDER as an object library. That
# of runtime/core is accl_runtime_core.
#
# A module's headers are reached through a link to that folder alone. So including a header of a
# module that it does not use, directly or through another, fails to compile.
function(accl_module folder)
  cmake_parse_arguments(PARSE_ARGV 1 MODULE "" "" "USES")
  string(REPLACE "/" "_" target accl_${folder})
  set(root ${PROJECT_BINARY_DIR}/modules/${target})
  get_filename_component(parent ${root}/${folder} DIRECTORY)
  file(MAKE_DIRECTORY ${parent})
  file(CREATE_LINK ${PROJECT_SOURCE_DIR}/csrc/${folder} ${root}/${folder} SYMBOLIC)

  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/${folder}/*.cpp)
  add_library(${target} OBJECT ${sources})
  target_include_directories(${target} PUBLIC ${root} ${PROJECT_SOURCE_DIR}/csrc/include)
  list(TRANSFORM MODULE_USES REPLACE "/" "_")
  list(TRANSFORM MODULE_USES PREPEND accl_)
  target_link_libraries(${target} PUBLIC ${MODULE_USES})
  set_property(GLOBAL APPEND PROPERTY ACCL_MODULES ${target})
endfunction()

# Sets `result` to the modules whose targets match the pattern.
function(accl_modules result pattern)
  get_property(modules GLOBAL PROPERTY ACCL_MODULES)
  list(FILTER modules INCLUDE REGEX "^accl_(${pattern})")
  set(${result} ${modules} PARENT_SCOPE)
endfunction()
