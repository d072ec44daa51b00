# The OpenCL module, if the headers and the ICD loader are installed.
option(HETRA_OPENCL "Build the OpenCL back end, if its SDK is installed" ${top_level})
if(HETRA_OPENCL)
  find_package(OpenCL QUIET)
endif()
if(NOT HETRA_OPENCL OR NOT OpenCL_FOUND)
  message(STATUS "OpenCL back end: not built")
  return()
endif()
message(STATUS "OpenCL back end: built with ${OpenCL_LIBRARY}")

hetra_add_module(opencl backend.c device.c error.c kernel.c memory.c queue.c wait_value.c)
target_link_libraries(hetra_opencl_module PRIVATE hetra_gpu OpenCL::OpenCL)
target_compile_definitions(hetra_opencl_module PRIVATE CL_TARGET_OPENCL_VERSION=120)
hetra_embed(hetra_opencl_module hetra_opencl_source
  ${PROJECT_SOURCE_DIR}/backends/kernels/prelude_opencl.h ${HETRA_KERNEL_SOURCES})
