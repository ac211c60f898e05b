# accl_room(NAME [PARTS folder...] [USES room...]) builds every .cpp in csrc/NAME, and in those
# folders of it, as the object library accl_NAME.
#
# A room's headers are reached through a folder that links to that room alone, so including a
# header from a room that is not in USES fails to compile.
function(accl_room name)
  cmake_parse_arguments(PARSE_ARGV 1 ROOM "" "" "PARTS;USES")
  set(folder ${PROJECT_SOURCE_DIR}/csrc/${name})
  set(door ${PROJECT_BINARY_DIR}/rooms/${name})
  file(MAKE_DIRECTORY ${door})
  file(CREATE_LINK ${folder} ${door}/${name} SYMBOLIC)

  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  foreach(part IN LISTS ROOM_PARTS)
    file(GLOB more CONFIGURE_DEPENDS ${folder}/${part}/*.cpp)
    list(APPEND sources ${more})
  endforeach()
  add_library(accl_${name} OBJECT ${sources})
  target_include_directories(accl_${name} PUBLIC ${door} ${PROJECT_SOURCE_DIR}/csrc/include)
  list(TRANSFORM ROOM_USES PREPEND accl_)
  target_link_libraries(accl_${name} PUBLIC ${ROOM_USES})
  set_property(GLOBAL APPEND PROPERTY ACCL_ROOMS accl_${name})
endfunction()
