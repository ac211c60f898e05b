file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# NO_EXTRAS leaves out link-time optimization, which would recompile the module on every edit.
pybind11_add_module(_core NO_EXTRAS ${sources})
target_link_libraries(_core PRIVATE accl)
target_compile_options(_core PRIVATE $<$<CONFIG:Release>:-O2>)
target_compile_definitions(_core PRIVATE ACCL_VERSION="${PROJECT_VERSION}")
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN/lib")
install(TARGETS _core LIBRARY DESTINATION .)
