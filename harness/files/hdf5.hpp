// Safe use of HDF5's C interface: owned handles, errors as exceptions, one thread at a time.
#pragma once

#include <hdf5.h>

#include <mutex>
#include <utility>

#include "core/dtype.hpp"

namespace seamcheck::files::hdf5 {

// Held while any handle lives.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock();

// Throws InvalidInput with HDF5's own reason for its last failure.
[[noreturn]] void throw_last_error();

// Throws InvalidInput if the last failure was for a file format that this HDF5 does not know.
void refuse_newer_format();

template <class Result>
Result checked(Result result) {
  if (result < 0) throw_last_error();
  return result;
}

class Handle {
 public:
  explicit Handle(hid_t id) : id_(checked(id)) {}
  Handle(Handle&& other) noexcept : id_(std::exchange(other.id_, H5I_INVALID_HID)) {}
  Handle& operator=(Handle&&) = delete;
  ~Handle() {
    if (id_ != H5I_INVALID_HID) H5Idec_ref(id_);
  }

  operator hid_t() const { return id_; }

 private:
  hid_t id_;
};

// The HDF5 type of a tensor's elements in memory.
Handle memory_type(DType dtype);

}  // namespace seamcheck::files::hdf5
