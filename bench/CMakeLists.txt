# The MPI benchmark is built once for each peer, against the folder that tools/setup-mpi made.
foreach(peer openmpi mpich)
  set(prefix ${PROJECT_SOURCE_DIR}/.deps/${peer})
  if(NOT EXISTS ${prefix}/include/mpi.h)
    continue()
  endif()
  add_executable(bench-${peer} mpi/main.c mpi/peer.c mpi/pace.c)
  target_include_directories(bench-${peer} SYSTEM PRIVATE ${prefix}/include)
  target_link_libraries(bench-${peer} PRIVATE hetra::hetra ${prefix}/lib/libmpi.so m)
  hetra_warnings(bench-${peer})
endforeach()

# The peer's bf16 sum gets everything that this processor has.
set_source_files_properties(mpi/peer.c PROPERTIES COMPILE_OPTIONS "-O3;-march=native")
