# nlohmann/json, as the target nlohmann_json::nlohmann_json. setup.py names the headers that pip has
# fetched, which come without CMake files. Include it in .cpp files only: it is slow to compile.
if(ACCL_JSON_INCLUDE_DIR)
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE ${ACCL_JSON_INCLUDE_DIR})
else()
  find_package(nlohmann_json 3.11 REQUIRED)
endif()
