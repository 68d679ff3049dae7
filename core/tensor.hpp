#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "core/dtype.hpp"

namespace seamcheck {

using Shape = std::vector<int64_t>;

// Saturates at the largest int64, so that an absurd shape is refused rather than wrapped.
int64_t element_count(const Shape& shape);
Shape dense_strides(const Shape& shape);
std::string to_string(const Shape& shape);

// A dense, row-major tensor in host memory. Copies share their elements; clone() does not.
class Tensor {
 public:
  Tensor() = default;
  Tensor(DType dtype, Shape shape);  // Zeros.
  Tensor(DType dtype, Shape shape, const std::vector<double>& values);

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t size() const { return size_; }
  int64_t bytes() const { return size_ * size_of(dtype_); }

  std::byte* data() { return data_.get(); }
  const std::byte* data() const { return data_.get(); }
  template <class T>
  std::span<T> as() {
    return {reinterpret_cast<T*>(data()), static_cast<std::size_t>(size_)};
  }
  template <class T>
  std::span<const T> as() const {
    return {reinterpret_cast<const T*>(data()), static_cast<std::size_t>(size_)};
  }

  // By flat index.
  double get(int64_t index) const { return load(dtype_, data() + index * size_of(dtype_)); }
  void set(int64_t index, double value) { store(dtype_, data() + index * size_of(dtype_), value); }
  void fill(double value);
  std::vector<double> values() const;

  Tensor clone() const;
  Tensor reshaped(Shape shape) const;  // Shares the elements.
  Tensor converted(DType dtype) const;

 private:
  DType dtype_ = DType::fp64;
  Shape shape_{0};
  int64_t size_ = 0;
  std::shared_ptr<std::byte> data_;
};

using TensorMap = std::map<std::string, Tensor>;

}  // namespace seamcheck
