#include "harness/files/hdf5_values.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <limits>

#include "core/error.hpp"
#include "core/layout.hpp"

namespace seamcheck::files::hdf5 {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 26;

// Reads an attribute or a dataset into `buffer`, as elements of `type`.
using Read = std::function<void(hid_t type, void* buffer)>;

Read dataset_reader(hid_t dataset) {
  return [dataset](hid_t type, void* buffer) {
    checked(H5Dread(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, buffer));
  };
}

Tensor read_numbers(hid_t type, DType dtype, const Shape& shape, const Read& read) {
  Tensor tensor(dtype, shape);
  if (tensor.size() == 0) return tensor;
  if (H5Tget_class(type) == H5T_BITFIELD) {
    read(H5T_NATIVE_B8, tensor.data());
  } else if (dtype == DType::int64 && H5Tget_sign(type) == H5T_SGN_NONE) {
    // HDF5 would clip large values, and so make different ones equal.
    read(H5T_NATIVE_UINT64, tensor.data());
    if (std::ranges::min(tensor.as<int64_t>()) < 0) {
      return read_numbers(type, DType::fp64, shape, read);
    }
  } else {
    read(memory_type(dtype), tensor.data());
  }
  return tensor;
}

std::string read_text(hid_t type, const Read& read) {
  if (checked(H5Tis_variable_str(type)) != 0) {
    char* characters = nullptr;
    read(type, static_cast<void*>(&characters));
    const std::unique_ptr<char, decltype(&H5free_memory)> owner(characters, H5free_memory);
    return characters == nullptr ? "" : characters;
  }
  if (H5Tget_size(type) > kMaxTextBytes) throw InvalidInput("a string is longer than 64 MiB");
  std::string text(H5Tget_size(type), '\0');
  read(type, text.data());
  return text.substr(0, text.find('\0'));
}

// h5py stores a boolean as an enum of FALSE and TRUE.
Attribute read_enum(hid_t type, const Read& read) {
  std::vector<std::byte> value(H5Tget_size(type));
  read(type, value.data());
  std::array<char, 256> name{};
  checked(H5Tenum_nameof(type, value.data(), name.data(), name.size() - 1));
  const std::string text = name.data();
  if (text == "TRUE" || text == "FALSE") return integer_attribute(text == "TRUE" ? 1 : 0);
  return text_attribute(text);
}

Attribute read_value(hid_t type, const Shape& shape, const Read& read) {
  const int64_t count = element_count(shape);
  if (count > kMaxSequences + 1) throw InvalidInput("an attribute has too many elements");
  const H5T_class_t kind = H5Tget_class(type);
  if (count == 1 && kind == H5T_STRING) return text_attribute(read_text(type, read));
  if (count == 1 && kind == H5T_ENUM) return read_enum(type, read);
  if (const auto dtype = holding_dtype(type)) {
    return {.numbers = read_numbers(type, *dtype, shape, read)};
  }
  return {};
}

// MATLAB's `save -v7.3` stores a string as 16-bit numbers, and marks it as one.
bool is_matlab_text(hid_t dataset, hid_t type, int64_t count) {
  constexpr int64_t kLongest = 1024;
  return H5Tget_class(type) == H5T_INTEGER && count <= kLongest &&
         H5Aexists(dataset, "MATLAB_class") > 0 &&
         read_attribute(dataset, "MATLAB_class").text == "char";
}

}  // namespace

Shape shape_of(hid_t space) {
  if (H5Sget_simple_extent_type(space) == H5S_NULL) return {0};
  std::array<hsize_t, H5S_MAX_RANK> extents{};
  Shape shape(checked(H5Sget_simple_extent_dims(space, extents.data(), nullptr)));
  for (size_t i = 0; i < shape.size(); ++i) {
    shape[i] = std::min<hsize_t>(extents[i], std::numeric_limits<int64_t>::max());
  }
  return shape;
}

std::optional<DType> holding_dtype(hid_t type) {
  const size_t bytes = H5Tget_size(type);
  switch (H5Tget_class(type)) {
    case H5T_FLOAT:
      if (bytes == 2 && H5Tget_ebias(type) == 15) return DType::fp16;
      return bytes <= 4 ? DType::fp32 : DType::fp64;
    case H5T_INTEGER:
    case H5T_ENUM:
      if (bytes < 4) return DType::int32;
      return bytes == 4 && H5Tget_sign(type) == H5T_SGN_2 ? DType::int32 : DType::int64;
    case H5T_BITFIELD:
      return bytes == 1 ? std::optional(DType::uint8) : std::nullopt;
    default:
      return std::nullopt;
  }
}

Attribute read_attribute(hid_t object, const std::string& name) {
  const Handle attribute(H5Aopen(object, name.c_str(), H5P_DEFAULT));
  return read_value(Handle(H5Aget_type(attribute)), shape_of(Handle(H5Aget_space(attribute))),
                    [&](hid_t type, void* buffer) { checked(H5Aread(attribute, type, buffer)); });
}

Tensor read_numbers(hid_t dataset, DType dtype) {
  return read_numbers(Handle(H5Dget_type(dataset)), dtype, shape_of(Handle(H5Dget_space(dataset))),
                      dataset_reader(dataset));
}

std::optional<std::string> read_text(hid_t dataset) {
  const Handle type(H5Dget_type(dataset));
  const int64_t count = element_count(shape_of(Handle(H5Dget_space(dataset))));
  if (H5Tget_class(type) == H5T_STRING && count == 1)
    return read_text(type, dataset_reader(dataset));
  if (!is_matlab_text(dataset, type, count)) return std::nullopt;
  std::string text;
  for (const double unit : read_numbers(dataset, DType::int32).values()) {
    text += unit > 0 && unit < 128 ? static_cast<char>(unit) : '?';
  }
  return text;
}

}  // namespace seamcheck::files::hdf5
