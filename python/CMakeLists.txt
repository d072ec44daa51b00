# The package is put together in python/hetra of the build folder, and can be imported from there.

find_package(Python 3.11 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  if(SKBUILD)
    message(FATAL_ERROR "Python.h was not found (Debian: python3-dev)")
  endif()
  message(STATUS "Python package: not built, for want of the headers of Python 3.11 or later")
  return()
endif()

set(package ${CMAKE_CURRENT_BINARY_DIR}/hetra)
file(GLOB sources CONFIGURE_DEPENDS src/*.c)
add_library(hetra_python MODULE ${sources})
target_include_directories(hetra_python SYSTEM PRIVATE ${Python_INCLUDE_DIRS})
target_link_libraries(hetra_python PRIVATE hetra::hetra Threads::Threads)
hetra_warnings(hetra_python)
set_target_properties(hetra_python PROPERTIES
  PREFIX "" OUTPUT_NAME _core SUFFIX .abi3.so C_VISIBILITY_PRESET hidden
  LIBRARY_OUTPUT_DIRECTORY ${package} INSTALL_RPATH "$ORIGIN/lib")

if(SKBUILD)
  install(TARGETS hetra_python LIBRARY DESTINATION .)
  return()
endif()

# Links rather than copies, so that an edit needs no build.
file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  *.py *.pyi *.typed)
file(GLOB_RECURSE stale ${package}/*.py ${package}/*.pyi)
file(REMOVE ${package}/py.typed ${stale})
foreach(module ${modules} hetra/torch/csrc)
  cmake_path(GET module PARENT_PATH folder)
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${folder})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${CMAKE_CURRENT_BINARY_DIR}/${module}
    SYMBOLIC)
endforeach()

# The rest of what a wheel has: the program, what hetra.torch compiles with, and the entry points.
file(MAKE_DIRECTORY ${package}/bin ${package}/lib)
file(CREATE_LINK ${PROJECT_BINARY_DIR}/hetra ${package}/bin/hetra SYMBOLIC)
set(library libhetra.so.${PROJECT_VERSION_MAJOR})
file(CREATE_LINK ${PROJECT_BINARY_DIR}/${library} ${package}/lib/${library} SYMBOLIC)
file(CREATE_LINK ${PROJECT_SOURCE_DIR}/include ${package}/include SYMBOLIC)
file(WRITE ${package}.dist-info/METADATA
  "Metadata-Version: 2.1\nName: hetra\nVersion: ${PROJECT_VERSION}\n")
file(WRITE ${package}.dist-info/entry_points.txt
  "[torch.backends]\nhetra = _hetra_torch_plugin:replace_backends\n"
  "[torch.distributed.backends]\nhetra = _hetra_torch_plugin:register_backend\n")
