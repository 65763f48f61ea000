# Makes another project's headers the target `name`. pip unpacks them at a new path for each build, so they are included
# through a link in the build folder: a compiler cache then sees the same command each time.
function(arcweld_add_headers name folder)
  file(CREATE_LINK ${folder} ${PROJECT_BINARY_DIR}/${name} SYMBOLIC)
  add_library(${name} INTERFACE)
  target_include_directories(${name} SYSTEM INTERFACE ${PROJECT_BINARY_DIR}/${name})
endfunction()
