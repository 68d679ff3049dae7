// Files come from strangers, so nothing in one may lead to another file, round a loop or into an
// allocation that its size does not justify.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <queue>

#include "core/error.hpp"
#include "core/problem.hpp"
#include "harness/files/archive.hpp"
#include "harness/files/hdf5.hpp"
#include "harness/files/hdf5_values.hpp"

namespace seamcheck::files {
namespace {

using hdf5::checked;
using hdf5::Handle;
using hdf5::shape_of;

constexpr int kMaxGroupDepth = 2;  // As in /rank0/inputs.
constexpr int64_t kMaxLinks = 64 * int64_t{kMaxRanks};
constexpr int64_t kMaxChunks = int64_t{1} << 21;
constexpr size_t kMaxTextBytesInAll = size_t{1} << 28;

Handle open_file(const std::filesystem::path& file) {
  std::error_code error;
  if (!std::filesystem::is_regular_file(file, error)) {
    throw InvalidInput(error ? error.message() : "it is not a regular file");
  }
  if (!std::ifstream(file)) throw InvalidInput(std::strerror(errno));
  const Handle access(H5Pcreate(H5P_FILE_ACCESS));
#if H5_VERSION_GE(1, 12, 1) || (H5_VERSION_GE(1, 10, 7) && H5_VERS_MINOR == 10)
  checked(H5Pset_file_locking(access, false, true));  // Cluster file systems often have no locks.
#endif
  return Handle(H5Fopen(file.c_str(), H5F_ACC_RDONLY, access));
}

herr_t deny_external_link(const char* /*parent_file*/, const char* /*parent_group*/,
                          const char* /*file*/, const char* /*object*/, unsigned* /*flags*/,
                          hid_t /*access*/, void* was_met) {
  *static_cast<bool*>(was_met) = true;
  return -1;
}

[[noreturn]] void refuse_other_file(const std::string& path, const std::string& what) {
  throw InvalidInput(fmt::format(
      "/{} is {}, but a case file may not lead to another file; copy the values in", path, what));
}

Handle open_object(hid_t file, const std::string& path) {
  bool is_external = false;
  const Handle access(H5Pcreate(H5P_LINK_ACCESS));
  checked(H5Pset_elink_cb(access, deny_external_link, &is_external));
  const hid_t object = H5Oopen(file, ("/" + path).c_str(), access);
  if (is_external) refuse_other_file(path, "an external link");
  if (object < 0) {
    hdf5::refuse_newer_format();
    throw InvalidInput(
        fmt::format("/{} is damaged, or is a link that loops or leads nowhere", path));
  }
  return Handle(object);
}

std::vector<std::string> attribute_names(hid_t object) {
  std::vector<std::string> names;
  const auto collect = [](hid_t, const char* name, const H5A_info_t*, void* list) -> herr_t {
    static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  checked(H5Aiterate2(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect, &names));
  return names;
}

std::map<std::string, Attribute> read_attributes(hid_t file) {
  const Handle root = open_object(file, "");
  std::map<std::string, Attribute> attributes;
  for (const std::string& name : attribute_names(root)) {
    attributes[name] = hdf5::read_attribute(root, name);
  }
  return attributes;
}

std::string chunk_obstacle(hid_t creation, const Shape& shape, size_t element_bytes) {
  std::array<hsize_t, H5S_MAX_RANK> chunk{};
  checked(H5Pget_chunk(creation, H5S_MAX_RANK, chunk.data()));
  double chunks = 1;
  auto chunk_bytes = static_cast<double>(element_bytes);
  for (size_t i = 0; i < shape.size(); ++i) {
    chunks *= std::ceil(static_cast<double>(shape[i]) / std::max<hsize_t>(chunk[i], 1));
    chunk_bytes *= static_cast<double>(chunk[i]);
  }
  const double bytes = static_cast<double>(element_count(shape)) * element_bytes;
  if (bytes <= memory_limit() && chunks > kMaxChunks) {
    return fmt::format("is cut into more than {} chunks; store it in larger ones", kMaxChunks);
  }
  if (chunk_bytes > std::max(0x1p28, 8 * bytes)) {
    return "has chunks far larger than itself; store it in smaller ones";
  }
  int compressors = 0;
  for (int i = 0; i < H5Pget_nfilters(creation); ++i) {
    const H5Z_filter_t filter =
        checked(H5Pget_filter2(creation, i, nullptr, nullptr, nullptr, 0, nullptr, nullptr));
    if (H5Zfilter_avail(filter) <= 0) {
      return fmt::format("needs HDF5 filter {}, which is not installed; use gzip or lzf", filter);
    }
    if (filter == H5Z_FILTER_DEFLATE || filter >= H5Z_FILTER_RESERVED) ++compressors;
  }
  // One pass expands a thousandfold at most; passes in a row multiply.
  return compressors > 1 ? "is compressed more than once; compress it once" : "";
}

// Comes before any question about the shape, which a virtual dataset answers from its sources.
Handle local_storage(hid_t dataset, const std::string& path) {
  Handle creation(H5Dget_create_plist(dataset));
  if (H5Pget_layout(creation) == H5D_VIRTUAL) refuse_other_file(path, "a virtual dataset");
  if (H5Pget_external_count(creation) != 0) refuse_other_file(path, "in external storage");
  return creation;
}

StoredArray describe_dataset(hid_t dataset, const std::string& path) {
  const Handle creation = local_storage(dataset, path);
  const Handle type(H5Dget_type(dataset));
  StoredArray array{.path = path, .shape = shape_of(Handle(H5Dget_space(dataset)))};
  const H5T_class_t kind = H5Tget_class(type);
  const size_t bytes = H5Tget_size(type);
  array.is_16_bit_integer = kind == H5T_INTEGER && bytes == 2;
  if (H5Pget_layout(creation) == H5D_CHUNKED) {
    array.obstacle = chunk_obstacle(creation, array.shape, bytes);
  }
  if (const auto dtype = hdf5::holding_dtype(type)) {
    array.dtype = *dtype;
  } else if (kind == H5T_OPAQUE && bytes == 2) {
    array.obstacle = "holds raw 16-bit patterns; store bf16 as float32, as in t.float().cpu()";
  } else if (array.obstacle.empty() && (kind != H5T_STRING || element_count(array.shape) != 1 ||
                                        path.find('/') != std::string::npos)) {
    array.obstacle = "does not hold plain numbers; store it as floats or integers";
  }
  return array;
}

class Lister {
 public:
  explicit Lister(const std::filesystem::path& path) : path_(path), file_(open_file(path)) {
    listing_.attributes = read_attributes(file_);
    add_group(open_object(file_, ""), "", 0);
    for (; !groups_.empty(); groups_.pop()) visit_group(groups_.front());
  }

  Listing take() { return std::move(listing_); }

 private:
  struct Group {
    std::string prefix;
    int depth;
  };

  // A level is counted before it is visited, so that a web of links is refused at once.
  void add_group(hid_t group, const std::string& prefix, int depth) {
    H5G_info_t info{};
    checked(H5Gget_info(group, &info));
    links_ += static_cast<int64_t>(std::min<hsize_t>(info.nlinks, kMaxLinks + 1));
    if (links_ > kMaxLinks) {
      throw InvalidInput(fmt::format("it holds more than {} groups and datasets", kMaxLinks));
    }
    groups_.push({prefix, depth});
  }

  void visit_group(const Group& group) {
    std::vector<std::string> names;
    const auto collect = [](hid_t, const char* name, const H5L_info_t*, void* list) -> herr_t {
      static_cast<std::vector<std::string>*>(list)->emplace_back(name);
      return 0;
    };
    checked(H5Literate(open_object(file_, group.prefix), H5_INDEX_NAME, H5_ITER_INC, nullptr,
                       collect, &names));
    for (const std::string& name : names) visit(group.prefix + name, group.depth);
  }

  void visit(const std::string& path, int depth) {
    const Handle object = open_object(file_, path);
    // Many links can lead to one object, so only so many names are looked at.
    if (inner_attributes_ <= kMaxLinks && !path.starts_with("expected/")) {
      for (const std::string& name : attribute_names(object)) {
        listing_.inner_attributes.emplace(name, path);
        ++inner_attributes_;
      }
    }
    const H5I_type_t kind = H5Iget_type(object);
    if (kind == H5I_GROUP && depth < kMaxGroupDepth) {
      add_group(object, path + "/", depth + 1);
    } else if (kind == H5I_GROUP) {
      listing_.arrays.push_back({.file = path_, .path = path, .obstacle = "is a group"});
    } else if (kind == H5I_DATASET) {
      visit_dataset(object, path);
    }
  }

  void visit_dataset(hid_t dataset, const std::string& path) {
    StoredArray array = describe_dataset(dataset, path);
    array.file = path_;
    const Handle type(H5Dget_type(dataset));
    const bool may_be_setting = array.obstacle.empty() && path.find('/') == std::string::npos;
    if (auto text = may_be_setting ? hdf5::read_text(dataset) : std::nullopt) {
      add_text(path, std::move(*text), H5Tget_size(type));
    } else {
      listing_.arrays.push_back(std::move(array));
    }
  }

  // Many links can lead to one string, and a string that was never written takes no room.
  void add_text(const std::string& path, std::string text, size_t declared_bytes) {
    text_bytes_ += std::max(text.size(), declared_bytes);
    if (text_bytes_ > kMaxTextBytesInAll) throw InvalidInput("its strings take more than 256 MiB");
    listing_.attributes.emplace(path, text_attribute(std::move(text)));
  }

  std::filesystem::path path_;
  Handle file_;
  Listing listing_;
  std::queue<Group> groups_;
  int64_t links_ = 0;
  int64_t inner_attributes_ = 0;
  size_t text_bytes_ = 0;
};

}  // namespace

bool is_hdf5(const std::filesystem::path& file) {
  std::error_code error;
  const auto held = hdf5::lock();
  return std::filesystem::is_regular_file(file, error) && H5Fis_hdf5(file.c_str()) > 0;
}

Listing list_archive(const std::filesystem::path& file) {
  const auto lock = hdf5::lock();
  return Lister(file).take();
}

Tensor read_array(const StoredArray& array) {
  if (array.held) return *array.held;
  if (!array.obstacle.empty()) throw InvalidInput("/" + array.path + " " + array.obstacle);
  const auto lock = hdf5::lock();
  // Opened afresh, as a dump may have more files than a process may keep open.
  const Handle file = open_file(array.file);
  const Handle dataset = open_object(file, array.path);
  const StoredArray now = describe_dataset(dataset, array.path);
  if (now.shape != array.shape || now.dtype != array.dtype || !now.obstacle.empty()) {
    throw InvalidInput("/" + array.path + " changed while it was being read");
  }
  return hdf5::read_numbers(dataset, array.dtype);
}

}  // namespace seamcheck::files
