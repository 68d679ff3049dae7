// The many ways in which HDF5 can store one value. The caller holds hdf5::lock().
#pragma once

#include <optional>
#include <string>

#include "harness/files/archive.hpp"
#include "harness/files/hdf5.hpp"

namespace seamcheck::files::hdf5 {

Shape shape_of(hid_t space);

// The least of our types that holds every value of `type`, if that is a type of numbers.
std::optional<DType> holding_dtype(hid_t type);

Attribute read_attribute(hid_t object, const std::string& name);

// `dtype` is the dataset's holding type.
Tensor read_numbers(hid_t dataset, DType dtype);

// Nothing if the dataset is not one string.
std::optional<std::string> read_text(hid_t dataset);

}  // namespace seamcheck::files::hdf5
