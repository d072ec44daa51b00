# The targets go into replay_test in every build, and into libFuzzer's program in `make fuzz`.
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

file(GLOB targets CONFIGURE_DEPENDS targets/*.c)
set(llama ${PROJECT_SOURCE_DIR}/examples/llama)
add_library(hetra_fuzz_targets OBJECT
  target.c stage.c ${targets} ${llama}/checkpoint.c ${llama}/config.c ${llama}/file.c)
target_include_directories(hetra_fuzz_targets PUBLIC .. ${PROJECT_SOURCE_DIR}/src
  PRIVATE ${PROJECT_SOURCE_DIR}/examples)
target_link_libraries(hetra_fuzz_targets PUBLIC hetra::static PkgConfig::CMOCKA PkgConfig::JANSSON m)
hetra_warnings(hetra_fuzz_targets)
# See stage.c and targets/system_files.c.
foreach(function hetra_now hetra_sleep hetra_poll hetra_wait fopen)
  target_link_options(hetra_fuzz_targets INTERFACE LINKER:--wrap=${function})
endforeach()

target_link_libraries(fuzz_replay_test PRIVATE hetra_fuzz_targets)
target_compile_definitions(fuzz_replay_test PRIVATE FUZZ_CASES="${CMAKE_CURRENT_SOURCE_DIR}/cases")

add_executable(hetra-fuzz EXCLUDE_FROM_ALL fuzzer.c ../support/mock_peer.c ../support/fault.c
  ../support/test.c)
target_link_libraries(hetra-fuzz PRIVATE hetra_fuzz_targets)
target_link_options(hetra-fuzz PRIVATE -fsanitize=fuzzer)
hetra_warnings(hetra-fuzz)

# The arithmetic parses nothing, and instrumenting it would take most of the build's time.
if(CMAKE_C_FLAGS MATCHES "fuzzer")
  file(GLOB kernels ${PROJECT_SOURCE_DIR}/backends/cpu/kernels/*.c)
  list(FILTER kernels EXCLUDE REGEX "/(copy|transpose)\\.c$")
  set_property(SOURCE ${kernels} TARGET_DIRECTORY hetra_objects APPEND PROPERTY
    COMPILE_OPTIONS -fno-sanitize=all)
endif()
