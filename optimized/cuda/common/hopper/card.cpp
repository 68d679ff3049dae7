#include "optimized/cuda/common/hopper/card.hpp"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "optimized/cuda/common/runtime.hpp"

namespace seamcheck::optimized::cuda::hopper {
namespace {

constexpr int64_t kElementBytes = 2;
constexpr int64_t kStrideUnit = 16;
constexpr int64_t kStrideLimit = int64_t{1} << 40;

// Gives 0 without a card, where a workspace may still be sized.
int card_attribute(cudaDeviceAttr attribute) {
  int card = 0;
  int value = 0;
  if (cudaGetDevice(&card) != cudaSuccess) return 0;
  check(cudaDeviceGetAttribute(&value, attribute, card), "asking about the card");
  return value;
}

// In bytes, for tokens, heads and batch rows. An axis of one may have any stride in a view.
std::array<int64_t, 3> strides_of(const View& view) {
  const auto bytes = [](int32_t extent, int64_t stride) {
    return extent > 1 ? stride * kElementBytes : kStrideUnit;
  };
  return {bytes(view.tokens, view.token_stride), bytes(view.heads, view.head_stride),
          bytes(view.batch, view.batch_stride)};
}

// Found at run time, so that nothing links the driver.
auto* find_encoder() {
  constexpr unsigned kSinceVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kSinceVersion,
                                         cudaEnableDefault, nullptr),
        "looking for cuTensorMapEncodeTiled");
  if (function == nullptr) throw std::runtime_error("the driver lacks cuTensorMapEncodeTiled");
  return reinterpret_cast<decltype(cuTensorMapEncodeTiled)*>(function);
}

}  // namespace

bool card_is_hopper() {
  return card_attribute(cudaDevAttrComputeCapabilityMajor) == 9 &&
         card_attribute(cudaDevAttrComputeCapabilityMinor) == 0;
}

bool can_map(const View& view) {
  return std::ranges::all_of(strides_of(view), [](int64_t stride) {
    return stride > 0 && stride < kStrideLimit && stride % kStrideUnit == 0;
  });
}

int multiprocessor_count() { return card_attribute(cudaDevAttrMultiProcessorCount); }

CUtensorMap map_panels(const View& view, int rows, int heads) {
  static auto* const encode = find_encoder();
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const auto [token, head, batch] = strides_of(view);
  const std::array extents{wide(view.dim), wide(std::max(view.tokens, rows)), wide(view.tokens),
                           wide(view.heads), wide(view.batch)};
  const std::array strides{wide(token), wide(token), wide(head), wide(batch)};
  const std::array<cuuint32_t, 5> box{kPanelColumns, static_cast<cuuint32_t>(rows), 1,
                                      static_cast<cuuint32_t>(heads), 1};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  // The driver asks for an aligned map, and GCC does not always align the place for a result.
  std::array<CUtensorMap, 1> aligned;
  const CUresult status =
      encode(aligned.data(), CU_TENSOR_MAP_DATA_TYPE_UINT16, extents.size(), view.data,
             extents.data(), strides.data(), box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA failed while describing a tensor: driver error " +
                             std::to_string(status));
  }
  return aligned[0];
}

}  // namespace seamcheck::optimized::cuda::hopper
