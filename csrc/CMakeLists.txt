accl_room(base)
target_link_libraries(accl_base PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

get_property(rooms GLOBAL PROPERTY ACCL_ROOMS)
add_library(accl SHARED)
target_link_libraries(accl PRIVATE ${rooms})
target_include_directories(accl PUBLIC include)
target_link_options(accl PRIVATE LINKER:--no-undefined)
