seamcheck_test(cli LIBRARIES seamcheck::core nlohmann_json::nlohmann_json)
target_compile_definitions(test_cli PRIVATE PROGRAM="$<TARGET_FILE:seamcheck>"
                                            DUMPS="${CMAKE_CURRENT_SOURCE_DIR}/dumps")
add_dependencies(test_cli seamcheck)
