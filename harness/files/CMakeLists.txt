find_package(HDF5 1.10 REQUIRED COMPONENTS C)

seamcheck_library(files
  PUBLIC seamcheck::core seamcheck::cases seamcheck::reference
  PRIVATE hdf5::hdf5)
