add_executable(seamcheck main.cpp "${PROJECT_SOURCE_DIR}/golden/command.cpp")
target_link_libraries(seamcheck PRIVATE seamcheck::cli seamcheck::golden CLI11::CLI11 fmt::fmt)
target_compile_options(seamcheck PRIVATE -O0)
add_dependencies(seamcheck seamcheck_worker seamcheck_headers)
