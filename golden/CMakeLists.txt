find_package(HDF5 1.10 REQUIRED COMPONENTS C)

seamcheck_library(golden
  PUBLIC seamcheck::core seamcheck::cases seamcheck::reference
  PRIVATE hdf5::hdf5)
set_source_files_properties(folder.cpp PROPERTIES COMPILE_DEFINITIONS
                            SEAMCHECK_GOLDEN_SOURCE="${CMAKE_CURRENT_SOURCE_DIR}/data")
