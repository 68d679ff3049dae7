# The compiler and libraries from conda-forge, in place of those that scripts/setup installs.
# The CMake preset `conda` builds against them.
name: seamcheck
channels:
  - conda-forge
  - nodefaults
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake>=3.22
  - ninja
  - cli11
  - dlpack
  - eigen>=3.4
  - fmt
  - hdf5>=1.10
  - nlohmann_json
  - gtest
