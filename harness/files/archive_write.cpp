// Files have no time stamps. A whole archive is built in memory, to be put in place at once.
#include <set>

#include "harness/files/amend.hpp"
#include "harness/files/archive.hpp"
#include "harness/files/hdf5.hpp"

namespace seamcheck::files {
namespace {

using hdf5::checked;
using hdf5::Handle;

// Smaller arrays gain nothing from compression, and larger ones would hold up a training job.
constexpr int64_t kLeastCompressedBytes = 256;
constexpr int64_t kMostCompressedBytes = int64_t{1} << 22;

Handle space_of(const Shape& shape) {
  if (shape.empty()) return Handle(H5Screate(H5S_SCALAR));
  const std::vector<hsize_t> extents(shape.begin(), shape.end());
  return Handle(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr));
}

Handle timeless(hid_t property_class) {
  Handle properties(H5Pcreate(property_class));
  checked(H5Pset_obj_track_times(properties, false));
  return properties;
}

void write_attribute(hid_t object, const std::string& name, hid_t type, const Shape& shape,
                     const void* value) {
  const Handle attribute(
      H5Acreate2(object, name.c_str(), type, space_of(shape), H5P_DEFAULT, H5P_DEFAULT));
  if (element_count(shape) > 0) checked(H5Awrite(attribute, type, value));
}

void write_attributes(hid_t object, const std::map<std::string, Attribute>& attributes) {
  // h5py reads strings of variable length as str, and the others as bytes.
  const Handle text_type(H5Tcopy(H5T_C_S1));
  checked(H5Tset_size(text_type, H5T_VARIABLE));
  checked(H5Tset_cset(text_type, H5T_CSET_UTF8));
  for (const auto& [name, attribute] : attributes) {
    if (attribute.text) {
      const char* characters = attribute.text->c_str();
      write_attribute(object, name, text_type, {}, static_cast<const void*>(&characters));
    } else {
      const Tensor& numbers = attribute.numbers;
      write_attribute(object, name, hdf5::memory_type(numbers.dtype()), numbers.shape(),
                      numbers.data());
    }
  }
}

Handle write_dataset(hid_t file, const std::string& path, const Tensor& given) {
  const Tensor tensor = given.dtype() == DType::bf16 ? given.converted(DType::fp32) : given;
  const Handle creation = timeless(H5P_DATASET_CREATE);
  if (tensor.bytes() >= kLeastCompressedBytes && tensor.bytes() <= kMostCompressedBytes &&
      H5Zfilter_avail(H5Z_FILTER_DEFLATE) > 0) {
    const std::vector<hsize_t> chunk(tensor.shape().begin(), tensor.shape().end());
    checked(H5Pset_chunk(creation, static_cast<int>(chunk.size()), chunk.data()));
    checked(H5Pset_shuffle(creation));
    checked(H5Pset_deflate(creation, 4));
  }
  const Handle type = hdf5::memory_type(tensor.dtype());
  Handle dataset(H5Dcreate2(file, path.c_str(), type, space_of(tensor.shape()), H5P_DEFAULT,
                            creation, H5P_DEFAULT));
  if (tensor.size() > 0) {
    checked(H5Dwrite(dataset, type, H5S_ALL, H5S_ALL, H5P_DEFAULT, tensor.data()));
  }
  return dataset;
}

// Parents sort before their children.
std::set<std::string> groups_of(const TensorMap& arrays) {
  std::set<std::string> groups;
  for (const auto& [path, tensor] : arrays) {
    for (size_t end = path.find('/'); end != std::string::npos; end = path.find('/', end + 1)) {
      groups.insert(path.substr(0, end));
    }
  }
  return groups;
}

bool has_link(hid_t file, const std::string& path) {
  return checked(H5Lexists(file, path.c_str(), H5P_DEFAULT)) > 0;
}

void write_groups(hid_t file, const TensorMap& arrays) {
  const Handle creation = timeless(H5P_GROUP_CREATE);
  for (const std::string& path : groups_of(arrays)) {
    if (has_link(file, path)) continue;
    const Handle group(H5Gcreate2(file, path.c_str(), H5P_DEFAULT, creation, H5P_DEFAULT));
  }
}

void write_contents(hid_t file, const Archive& archive) {
  write_attributes(file, archive.attributes);
  write_groups(file, archive.arrays);
  for (const auto& [path, tensor] : archive.arrays) {
    const Handle dataset = write_dataset(file, path, tensor);
    const auto attributes = archive.array_attributes.find(path);
    if (attributes != archive.array_attributes.end()) write_attributes(dataset, attributes->second);
  }
}

// The memory that HDF5 takes for its disk. It outlives the file, so that it can be taken once the
// file is closed: H5Fget_file_image() copies, and in HDF5 1.10 leaves a wrong checksum.
class Image {
 public:
  explicit Image(hid_t access) {
    H5FD_file_image_callbacks_t callbacks{
        .image_malloc = [](size_t size, H5FD_file_image_op_t,
                           void* self) { return static_cast<Image*>(self)->resize(size); },
        .image_realloc = [](void*, size_t size, H5FD_file_image_op_t,
                            void* self) { return static_cast<Image*>(self)->resize(size); },
        .image_free = [](void*, H5FD_file_image_op_t, void*) -> herr_t { return 0; },
        .udata_copy = [](void* self) { return self; },
        .udata_free = [](void*) -> herr_t { return 0; },
        .udata = this};
    checked(H5Pset_fapl_core(access, /*increment=*/8, /*backing_store=*/false));
    checked(H5Pset_file_image_callbacks(access, &callbacks));
  }

  std::string take() { return std::move(bytes_); }

 private:
  void* resize(size_t size) noexcept {
    try {
      bytes_.resize(size);
      return bytes_.data();
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  std::string bytes_;
};

Handle file_access() {
  Handle access(H5Pcreate(H5P_FILE_ACCESS));
  // The layout of HDF5 1.10 is compact, and its metadata carry checksums.
  checked(H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110));
  return access;
}

template <class Edit>
void edit_file(const std::filesystem::path& path, Edit edit) {
  const auto lock = hdf5::lock();
  const Handle access = file_access();
  checked(H5Pset_file_locking(access, false, true));  // Cluster file systems often have no locks.
  const Handle file(H5Fopen(path.c_str(), H5F_ACC_RDWR, access));
  edit(file);
  checked(H5Fflush(file, H5F_SCOPE_LOCAL));
}

}  // namespace

void amend_attributes(const std::filesystem::path& file,
                      const std::map<std::string, Attribute>& attributes) {
  edit_file(file, [&](hid_t root) {
    for (const auto& [name, value] : attributes) {
      if (checked(H5Aexists(root, name.c_str())) > 0) checked(H5Adelete(root, name.c_str()));
    }
    write_attributes(root, attributes);
  });
}

void amend_array(const std::filesystem::path& file, const std::string& path, const Shape& whole,
                 const Shape& start, const Tensor& part) {
  edit_file(file, [&](hid_t root) {
    write_groups(root, {{path, part}});
    if (part.shape() == whole) {
      write_dataset(root, path, part);
      return;
    }
    const Handle type = hdf5::memory_type(part.dtype());
    const Handle space = space_of(whole);
    const Handle dataset(has_link(root, path)
                             ? H5Dopen2(root, path.c_str(), H5P_DEFAULT)
                             : H5Dcreate2(root, path.c_str(), type, space, H5P_DEFAULT,
                                          timeless(H5P_DATASET_CREATE), H5P_DEFAULT));
    const std::vector<hsize_t> first(start.begin(), start.end());
    const std::vector<hsize_t> count(part.shape().begin(), part.shape().end());
    checked(
        H5Sselect_hyperslab(space, H5S_SELECT_SET, first.data(), nullptr, count.data(), nullptr));
    checked(H5Dwrite(dataset, type, space_of(part.shape()), space, H5P_DEFAULT, part.data()));
  });
}

std::string serialize(const Archive& archive) {
  const auto lock = hdf5::lock();
  const Handle access = file_access();
  Image image(access);
  {
    // HDF5 first looks for a file of this name, and none can exist.
    const Handle file(
        H5Fcreate("/dev/null/seamcheck", H5F_ACC_TRUNC, timeless(H5P_FILE_CREATE), access));
    write_contents(file, archive);
    checked(H5Fflush(file, H5F_SCOPE_LOCAL));
  }
  return image.take();
}

}  // namespace seamcheck::files
