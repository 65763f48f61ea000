# Installs the C++ library as a CMake package: find_package(arcweld), arcweld::arcweld.
include(CMakePackageConfigHelpers)

# Before 1.0, a minor release may change the structs' layouts.
set_target_properties(arcweld PROPERTIES SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(ARCWELD_PYTHON)
  set(namelink NAMELINK_SKIP) # A wheel has no symbolic links, and would hold the library twice.
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/arcweld)
install(TARGETS arcweld EXPORT arcweld LIBRARY ${namelink} INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/arcweld TYPE INCLUDE)
install(EXPORT arcweld NAMESPACE arcweld:: FILE arcweldConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(arcweldConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/arcweldConfigVersion.cmake DESTINATION ${package_dir})
