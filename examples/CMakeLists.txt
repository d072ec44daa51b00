add_executable(fused-all-reduce fused_all_reduce.c)
target_link_libraries(fused-all-reduce PRIVATE hetra::hetra)
hetra_warnings(fused-all-reduce)

add_executable(custom-operation custom_operation.c)
target_link_libraries(custom-operation PRIVATE hetra::hetra)
hetra_warnings(custom-operation)

add_subdirectory(backend)
hetra_warnings(toy)

add_executable(pipeline pipeline.c)
target_link_libraries(pipeline PRIVATE hetra::hetra)
hetra_warnings(pipeline)
