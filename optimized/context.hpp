#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>

namespace seamcheck::optimized {

// A stream and the caller's workspace, which is handed out as a stack and holds anything at first.
//
// To learn how much workspace a call needs, make it with a default Context and read peak(). While
// sizing(), code takes its scratch and then touches no memory, so no size is written down twice.
class Context {
 public:
  static constexpr std::size_t kAlignment = 256;

  Context() = default;
  // `workspace` is aligned to kAlignment.
  Context(void* workspace, std::size_t bytes, void* stream)
      : base_(reinterpret_cast<std::uintptr_t>(workspace)),
        capacity_(bytes),
        stream_(stream),
        sizing_(false) {}

  bool sizing() const { return sizing_; }
  void* stream() const { return stream_; }
  std::size_t peak() const { return peak_; }

  template <class T>
  T* take(int64_t count) {
    const std::size_t start = used_;
    used_ += (count * sizeof(T) + kAlignment - 1) / kAlignment * kAlignment;
    peak_ = std::max(peak_, used_);
    if (!sizing_ && used_ > capacity_) throw std::length_error("the workspace is too small");
    return reinterpret_cast<T*>(base_ + start);
  }

  // Gives back what was taken during its life. Stream order makes the reuse safe.
  class Scope {
   public:
    explicit Scope(Context& context) : context_(context), used_(context.used_) {}
    ~Scope() { context_.used_ = used_; }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Context& context_;
    std::size_t used_;
  };

 private:
  std::uintptr_t base_ = kAlignment;
  std::size_t capacity_ = 0;
  std::size_t used_ = 0;
  std::size_t peak_ = 0;
  void* stream_ = nullptr;
  bool sizing_ = true;
};

}  // namespace seamcheck::optimized
