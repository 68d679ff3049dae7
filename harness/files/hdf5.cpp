#include "harness/files/hdf5.hpp"

#include <span>
#include <string>

#include "core/error.hpp"
#include "harness/files/lzf.hpp"

namespace seamcheck::files::hdf5 {
namespace {

// h5py offers LZF, but HDF5 itself does not ship it. The third parameter is a chunk's size.
size_t lzf_filter(unsigned /*flags*/, size_t parameter_count, const unsigned* parameters,
                  size_t bytes, size_t* capacity, void** buffer) {
  const size_t chunk_bytes = parameter_count >= 3 ? parameters[2] : 0;
  if (chunk_bytes == 0 || chunk_bytes / kLzfGreatestRatio > bytes) return 0;
  void* chunk = H5allocate_memory(chunk_bytes, false);
  if (chunk == nullptr) return 0;
  if (!expand_lzf({static_cast<const uint8_t*>(*buffer), bytes},
                  {static_cast<uint8_t*>(chunk), chunk_bytes})) {
    H5free_memory(chunk);
    return 0;
  }
  H5free_memory(std::exchange(*buffer, chunk));
  return *capacity = chunk_bytes;
}

herr_t keep_innermost(unsigned depth, const H5E_error2_t* error, void* reason) {
  if (depth == 0 && error->desc != nullptr) *static_cast<std::string*>(reason) = error->desc;
  return 0;
}

std::string last_reason() {
  std::string reason = "unknown HDF5 error";
  H5Ewalk2(H5E_DEFAULT, H5E_WALK_UPWARD, keep_innermost, &reason);
  return reason;
}

Handle sixteen_bit_float(size_t exponent_bits) {
  Handle type(H5Tcopy(H5T_NATIVE_FLOAT));
  const size_t fraction_bits = 15 - exponent_bits;
  checked(H5Tset_fields(type, 15, fraction_bits, exponent_bits, 0, fraction_bits));
  checked(H5Tset_size(type, 2));
  checked(H5Tset_ebias(type, (size_t{1} << (exponent_bits - 1)) - 1));
  return type;
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock() {
  static std::recursive_mutex mutex;
  static bool has_lzf = false;
  std::unique_lock held(mutex);
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);  // A thread-safe HDF5 keeps this for each thread.
  if (!std::exchange(has_lzf, true)) {
    const H5Z_class2_t lzf{H5Z_CLASS_T_VERS, 32000, 0, 1, "lzf", nullptr, nullptr, lzf_filter};
    // Where h5py shares this HDF5, its own filter, which also compresses, stays.
    if (H5Zfilter_avail(lzf.id) <= 0) checked(H5Zregister(&lzf));
  }
  return held;
}

void refuse_newer_format() {
  const std::string reason = last_reason();
  if (reason.find("version") == std::string::npos) return;
  throw InvalidInput(
      "the file seems to use a newer HDF5 format than this build's library, " H5_PACKAGE_VERSION
      ", can read (" +
      reason +
      "). Save it without libver=\"latest\", or use a build of Seamcheck with a newer HDF5, as "
      "conda-forge gives");
}

void throw_last_error() {
  refuse_newer_format();
  throw InvalidInput("the file is damaged, or is not HDF5: " + last_reason());
}

Handle memory_type(DType dtype) {
  switch (dtype) {
    case DType::bf16:
      return sixteen_bit_float(8);
    case DType::fp16:
      return sixteen_bit_float(5);
    case DType::fp32:
      return Handle(H5Tcopy(H5T_NATIVE_FLOAT));
    case DType::fp64:
      return Handle(H5Tcopy(H5T_NATIVE_DOUBLE));
    case DType::int32:
      return Handle(H5Tcopy(H5T_NATIVE_INT32));
    case DType::int64:
      return Handle(H5Tcopy(H5T_NATIVE_INT64));
    default:
      return Handle(H5Tcopy(H5T_NATIVE_UINT8));
  }
}

}  // namespace seamcheck::files::hdf5
