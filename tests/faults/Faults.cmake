# The rest of faults_sweep_test: its driver, wrappers and scenarios, and the modules that it loads.
set(folder ${CMAKE_CURRENT_LIST_DIR})
file(GLOB scenarios CONFIGURE_DEPENDS ${folder}/scenarios/*.c)
target_sources(faults_sweep_test PRIVATE ${folder}/calls.c ${folder}/sweep.c ${scenarios})

# A scenario is a list of calls, which takes longer to optimise or instrument than to run.
set_source_files_properties(${scenarios} PROPERTIES COMPILE_OPTIONS "-O0;-fno-sanitize=undefined")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/calls.c)
file(READ ${folder}/calls.c wrappers)
string(REGEX MATCHALL "\n[A-Z]+\\([^(]*[a-z0-9]," wrapped "${wrappers}")
list(TRANSFORM wrapped REPLACE ".*[ (]([a-z0-9_]+),$" "\\1")
list(TRANSFORM wrapped PREPEND LINKER:--wrap= OUTPUT_VARIABLE options)
target_link_options(faults_sweep_test PRIVATE ${options})

set(modules ${CMAKE_CURRENT_BINARY_DIR}/fault-modules)
set_target_properties(faults_sweep_test PROPERTIES ENABLE_EXPORTS ON)
add_library(faults_module MODULE ${folder}/module.c)
target_include_directories(faults_module PRIVATE . ${PROJECT_SOURCE_DIR}/include)
set_target_properties(faults_module PROPERTIES
  PREFIX "" OUTPUT_NAME backend LIBRARY_OUTPUT_DIRECTORY ${modules})
add_custom_command(TARGET faults_module POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E copy ${modules}/backend.so ${modules}/transport-lone.so)
hetra_warnings(faults_module)
add_dependencies(faults_sweep_test faults_module)

# A run costs about twice as much under ASan and six times under TSan, so there most are skipped.
set(stride_ 1)
set(stride_address 9)
set(stride_thread 32)
set_source_files_properties(${folder}/sweep.c PROPERTIES
  COMPILE_DEFINITIONS USUAL_STRIDE=${stride_${HETRA_SANITIZE}})

if(NOT HETRA_SANITIZE)
  target_sources(faults_sweep_test PRIVATE ${folder}/guards.c)
  add_dependencies(faults_sweep_test hetra)
endif()
string(JOIN " " wrapped ${allocators} ${wrapped})
target_compile_definitions(faults_sweep_test PRIVATE FAULTS_MODULES="${modules}")
set_source_files_properties(${folder}/guards.c PROPERTIES COMPILE_DEFINITIONS
  "WRAPPED=\"${wrapped}\";NM=\"${CMAKE_NM}\";LIBRARY=\"$<TARGET_FILE:hetra>\";HEADERS=\"${PROJECT_SOURCE_DIR}/include/hetra\"")
