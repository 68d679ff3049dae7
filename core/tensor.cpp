#include "core/tensor.hpp"

#include <fmt/ranges.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <new>
#include <stdexcept>

namespace seamcheck {
namespace {

constexpr std::size_t kHugePage = std::size_t{2} << 20;

// Fresh pages are zeroed by whichever threads first use them, where calloc would clear recycled
// memory on this one. Huge ones spare those threads most of their faults.
std::shared_ptr<std::byte> fresh_pages(std::size_t bytes) {
  const std::size_t mapped = bytes + 2 * kHugePage;
  void* first = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (first == MAP_FAILED) throw std::bad_alloc();
  madvise(first, mapped, MADV_HUGEPAGE);
  std::byte* aligned =
      static_cast<std::byte*>(first) + -reinterpret_cast<std::uintptr_t>(first) % kHugePage;
  return {aligned, [first, mapped](std::byte* /*aligned*/) { munmap(first, mapped); }};
}

std::shared_ptr<std::byte> zeros(std::size_t count, std::size_t size) {
  if (count > std::numeric_limits<std::ptrdiff_t>::max() / size) throw std::bad_alloc();
  if (count * size >= 2 * kHugePage) return fresh_pages(count * size);
  void* memory = std::calloc(count, size);
  if (memory == nullptr) throw std::bad_alloc();
  return {static_cast<std::byte*>(memory), [](std::byte* bytes) { std::free(bytes); }};
}

}  // namespace

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (__builtin_mul_overflow(count, extent, &count)) count = std::numeric_limits<int64_t>::max();
  }
  return count;
}

Shape dense_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (std::size_t axis = shape.size(); axis-- > 1;) {
    strides[axis - 1] = strides[axis] * std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

Tensor::Tensor(DType dtype, Shape shape)
    : dtype_(dtype), shape_(std::move(shape)), size_(element_count(shape_)) {
  data_ = zeros(std::max<int64_t>(size_, 1), size_of(dtype));
}

Tensor::Tensor(DType dtype, Shape shape, const std::vector<double>& values)
    : Tensor(dtype, std::move(shape)) {
  if (static_cast<int64_t>(values.size()) != size_) {
    throw std::invalid_argument(
        fmt::format("{} values do not fill shape {}", values.size(), to_string(shape_)));
  }
  store(dtype_, data(), size_, values.data());
}

void Tensor::fill(double value) {
  if (size_ == 0) return;
  set(0, value);
  for (int64_t done = size_of(dtype_); done < bytes(); done *= 2) {
    std::memcpy(data() + done, data(), std::min(done, bytes() - done));
  }
}

std::vector<double> Tensor::values() const {
  std::vector<double> result(size_);
  load(dtype_, data(), size_, result.data());
  return result;
}

Tensor Tensor::clone() const {
  Tensor copy(dtype_, shape_);
  std::copy_n(data(), bytes(), copy.data());
  return copy;
}

Tensor Tensor::reshaped(Shape shape) const {
  if (element_count(shape) != size_) {
    throw std::invalid_argument(
        fmt::format("cannot reshape {} to {}", to_string(shape_), to_string(shape)));
  }
  Tensor view = *this;
  view.shape_ = std::move(shape);
  return view;
}

Tensor Tensor::converted(DType dtype) const {
  if (dtype == dtype_) return clone();
  Tensor result(dtype, shape_);
  std::array<double, 1024> batch{};
  for (int64_t start = 0; start < size_; start += batch.size()) {
    const int64_t count = std::min<int64_t>(batch.size(), size_ - start);
    load(dtype_, data() + start * size_of(dtype_), count, batch.data());
    store(dtype, result.data() + start * size_of(dtype), count, batch.data());
  }
  return result;
}

}  // namespace seamcheck
