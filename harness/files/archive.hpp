// An HDF5 file as plain data: root attributes and numeric arrays. It knows nothing of ops, and
// hides the many ways in which HDF5 can store one value. Everything here throws InvalidInput.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "core/tensor.hpp"

namespace seamcheck::files {

// One string, or any count of numbers. An attribute of another kind holds neither.
struct Attribute {
  std::optional<std::string> text;
  Tensor numbers;
};

Attribute text_attribute(std::string text);
Attribute integer_attribute(int64_t value);
Attribute real_attribute(double value);

// The text, or the numbers with commas between them. A whole number has no decimal point.
std::string text_of(const Attribute& attribute);

// A dataset that has not been read yet.
struct StoredArray {
  std::filesystem::path file;
  std::string path;  // From the root, without a leading slash.
  Shape shape;
  DType dtype = DType::fp64;  // One that holds its values.
  bool is_16_bit_integer = false;
  std::string obstacle;        // Why it cannot be read as numbers, if it cannot.
  std::optional<Tensor> held;  // Given if it is in memory, and in no file.
};

struct Listing {
  // Strings stored as datasets at the root count as attributes.
  std::map<std::string, Attribute> attributes;
  std::vector<StoredArray> arrays;
  std::map<std::string, std::string> inner_attributes;  // Below the root: a path that has each.
};

// By its content. A pipe or a device is not.
bool is_hdf5(const std::filesystem::path& file);

// Refuses a file that leads to another file.
Listing list_archive(const std::filesystem::path& file);
Tensor read_array(const StoredArray& array);

struct Archive {
  std::map<std::string, Attribute> attributes;
  TensorMap arrays;  // By path. bf16 is written as float32, so that h5py reads it.
  std::map<std::string, std::map<std::string, Attribute>> array_attributes;
};

// The whole file, if it is within the memory limit.
Archive read_archive(const std::filesystem::path& file);

// The bytes of the file, which depend on the archive and the HDF5 release alone.
std::string serialize(const Archive& archive);

}  // namespace seamcheck::files
