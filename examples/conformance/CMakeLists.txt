# A project of its own, against an installed Seamcheck:
#
#   cmake -S . -B build -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build && build/conformance
cmake_minimum_required(VERSION 3.22)
project(example_conformance LANGUAGES C CXX)

find_package(seamcheck 0.1 REQUIRED COMPONENTS gtest)

add_executable(conformance main.cpp)
target_link_libraries(conformance PRIVATE seamcheck::gtest seamcheck::parallel seamcheck::cpu)

enable_testing()
add_test(NAME conformance COMMAND conformance)
