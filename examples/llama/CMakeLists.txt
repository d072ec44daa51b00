# Optional, so that the library builds with nothing but a C compiler.
find_path(JANSSON_INCLUDE_DIR jansson.h)
find_library(JANSSON_LIBRARY jansson)
if(NOT JANSSON_INCLUDE_DIR OR NOT JANSSON_LIBRARY)
  message(STATUS "hetra-llama is left out: it needs jansson (Debian: libjansson-dev)")
  return()
endif()

add_executable(hetra-llama
  checkpoint.c config.c file.c kernels.c kernels_avx2.c main.c model.c pool.c weights.c)
target_include_directories(hetra-llama SYSTEM PRIVATE ${JANSSON_INCLUDE_DIR})
target_link_libraries(hetra-llama PRIVATE hetra::hetra ${JANSSON_LIBRARY} m)
set_target_properties(hetra-llama PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
hetra_warnings(hetra-llama)
