cmake_minimum_required(VERSION 3.22)
project(example_roll LANGUAGES C)

if(NOT TARGET seamcheck::plugin)
  find_package(seamcheck REQUIRED COMPONENTS plugin)
endif()

add_library(example_roll MODULE roll.c)
target_link_libraries(example_roll PRIVATE seamcheck::plugin)
