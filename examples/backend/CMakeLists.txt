# A back end that needs nothing of Hetra but its installed package:
#
#   cmake -S examples/backend -B toy -DCMAKE_PREFIX_PATH=PREFIX && cmake --build toy
#   HETRA_MODULE_PATH=toy hetra check --device toy
cmake_minimum_required(VERSION 3.18)
project(toy LANGUAGES C)

if(NOT TARGET hetra::hetra)
  find_package(hetra 0.2 REQUIRED)
endif()

add_library(toy MODULE backend.c kernel.c memory.c)
target_compile_features(toy PRIVATE c_std_11)
target_link_libraries(toy PRIVATE hetra::hetra)
set_target_properties(toy PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden)
