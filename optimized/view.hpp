#pragma once

#include <cstdint>

#include "core/dtype.hpp"

#ifdef __CUDACC__
#define SEAMCHECK_HOST_DEVICE __host__ __device__
#else
#define SEAMCHECK_HOST_DEVICE
#endif

namespace seamcheck::optimized {

// Borrowed memory as [batch, token, head, dim]. Formats differ only in strides, and thd has one
// batch row. The last axis is dense; a scalar per head (lse, g, beta) has dim 1.
struct View {
  void* data = nullptr;
  DType dtype = DType::fp32;
  int32_t batch = 0;
  int32_t tokens = 0;
  int32_t heads = 0;
  int32_t dim = 0;
  int64_t batch_stride = 0;  // In elements, as are the next two.
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  // An optional argument is left as View{}. `data` does not tell: an empty tensor has none.
  SEAMCHECK_HOST_DEVICE bool present() const { return dim > 0; }

  SEAMCHECK_HOST_DEVICE int64_t offset(int64_t b, int64_t token, int64_t head) const {
    return b * batch_stride + token * token_stride + head * head_stride;
  }
  template <class T>
  SEAMCHECK_HOST_DEVICE T* at(int64_t b, int64_t token, int64_t head) const {
    return static_cast<T*>(data) + offset(b, token, head);
  }
};

}  // namespace seamcheck::optimized
