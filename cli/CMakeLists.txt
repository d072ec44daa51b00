option(HETRA_HWLOC "Let `hetra run` find cores and NUMA nodes with hwloc, if it is installed" ON)

find_package(Threads REQUIRED)

file(GLOB check_sources CONFIGURE_DEPENDS check/*.c)
add_executable(hetra_cli
  arguments.c
  info.c
  json.c
  main.c
  run.c
  bench/command.c
  bench/compare.c
  bench/measure.c
  bench/pattern.c
  bench/problem.c
  bench/reference.c
  bench/sweep.c
  ${check_sources}
  launch/supervisor.c
  launch/launch.c
  launch/placement.c
  launch/processes.c
  launch/rank.c
  launch/forwarder.c)
target_include_directories(hetra_cli PRIVATE .)
target_link_libraries(hetra_cli PRIVATE hetra::hetra Threads::Threads m)
hetra_warnings(hetra_cli)

if(HETRA_HWLOC)
  find_package(PkgConfig QUIET)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(HWLOC QUIET IMPORTED_TARGET hwloc>=2.5)
  endif()
endif()
if(HETRA_HWLOC AND HWLOC_FOUND)
  message(STATUS "hetra run: binds with hwloc ${HWLOC_VERSION}")
  target_sources(hetra_cli PRIVATE launch/topology_hwloc.c)
  target_link_libraries(hetra_cli PRIVATE PkgConfig::HWLOC)
else()
  message(STATUS "hetra run: splits the affinity mask, without hwloc")
  target_sources(hetra_cli PRIVATE launch/topology_flat.c)
endif()

set_target_properties(hetra_cli PROPERTIES OUTPUT_NAME hetra)
if(HETRA_INSTALL)
  file(RELATIVE_PATH library_from_program
    "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
  set_target_properties(hetra_cli PROPERTIES INSTALL_RPATH "$ORIGIN/${library_from_program}")
  install(TARGETS hetra_cli RUNTIME DESTINATION "${CMAKE_INSTALL_BINDIR}")
endif()
