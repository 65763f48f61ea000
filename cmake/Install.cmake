# Installs the C++ library as a CMake package: find_package(arcweld), arcweld::arcweld.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/arcweld)
install(TARGETS arcweld EXPORT arcweld INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/arcweld TYPE INCLUDE)
install(EXPORT arcweld NAMESPACE arcweld:: FILE arcweldConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(arcweldConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/arcweldConfigVersion.cmake DESTINATION ${package_dir})
