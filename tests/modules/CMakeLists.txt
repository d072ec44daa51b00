# What tests/python/test_opencl.py and test_cuda.py run. It replaces malloc, as a sanitizer does too.
set(cli ${PROJECT_SOURCE_DIR}/cli)
add_executable(module_faults main.c workload.c refusals.c refusals_opencl.c
  ${cli}/check/verdict.c ${cli}/check/work.c)
target_include_directories(module_faults PRIVATE .. ${cli})
target_compile_definitions(module_faults PRIVATE CL_TARGET_OPENCL_VERSION=120)
target_link_libraries(module_faults PRIVATE
  hetra::hetra Threads::Threads ${CMAKE_DL_LIBS} -Wl,--no-as-needed OpenCL::OpenCL)
set_target_properties(module_faults PROPERTIES
  ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
hetra_warnings(module_faults)
add_dependencies(hetra_tests module_faults)
