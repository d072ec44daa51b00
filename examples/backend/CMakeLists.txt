# A back end that needs nothing of Hetra but its installed package:
#
#   cmake -S examples/backend -B toy -DCMAKE_PREFIX_PATH=PREFIX && cmake --build toy
#   HETRA_MODULE_PATH=toy hetra check --device toy
cmake_minimum_required(VERSION 3.18)
project(toy LANGUAGES C)

if(NOT TARGET hetra::hetra)
  find_package(hetra 0.1 REQUIRED)
endif()
find_package(Threads REQUIRED)

add_library(toy MODULE backend.c event.c kernel.c memory.c stream.c)
target_compile_features(toy PRIVATE c_std_11)
target_link_libraries(toy PRIVATE hetra::hetra Threads::Threads)
set_target_properties(toy PROPERTIES PREFIX "" C_VISIBILITY_PRESET hidden)
