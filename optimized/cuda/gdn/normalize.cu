// The l2 norm of q and k, before the other stages, and its gradient after them.
#include "optimized/cuda/common/launch.cuh"
#include "optimized/cuda/gdn/job.cuh"

namespace seamcheck::optimized::cuda::gdn {
namespace {

constexpr int kThreads = 256;
constexpr int kLanesPerRow = 8;

// One head of one token, shared by a few lanes. Lanes past the last row have no columns.
class HeadRow {
 public:
  __device__ HeadRow(const View& x, const Table<Piece>& pieces) {
    const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kLanesPerRow;
    const int64_t row = index / x.heads;
    if (row >= held_rows(pieces)) return;
    const TablePlace place = find_row(pieces, static_cast<int32_t>(row));
    batch_ = pieces.device[place.entry].batch;
    token_ = pieces.device[place.entry].first_row + place.row;
    head_ = static_cast<int32_t>(index - row * x.heads);
    columns_ = x.dim;
  }

  template <class T>
  __device__ T* in(const View& view) const {
    return view.at<T>(batch_, token_, head_);
  }

  // Calls body(column, values) for each of the lane's groups of 8 columns.
  template <class T, class Body>
  __device__ __forceinline__ void for_each_group(const View& x, Body body) const {
    for (int column = threadIdx.x % kLanesPerRow * 8; column < columns_;
         column += kLanesPerRow * 8) {
      float values[8];
      load_8(values, in<T>(x) + column);
      body(column, values);
    }
  }

  template <class T>
  __device__ __forceinline__ float inverse_norm(const View& x) const {
    float squares = 0;
    for_each_group<T>(x, [&](int /*column*/, const float(&values)[8]) {
#pragma unroll
      for (const float value : values) squares += value * value;
    });
    return rsqrtf(sum_over_lanes<kLanesPerRow>(squares) + kNormEpsilon);
  }

 private:
  int32_t batch_ = 0, token_ = 0, head_ = 0, columns_ = 0;
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    normalize_rows(const View x, const View unit, const Table<Piece> pieces) {
  const HeadRow row(x, pieces);
  const float inverse_norm = row.inverse_norm<T>(x);
  row.for_each_group<T>(x, [&](int column, float(&values)[8]) {
#pragma unroll
    for (float& value : values) value *= inverse_norm;
    store_8(row.in<T>(unit) + column, values);
  });
}

// With u = x / n, dx = (du - u (u . du)) / n.
template <class T>
__global__ void __launch_bounds__(kThreads)
    project_rows(const View x, const View d_unit, const View dx, const Table<Piece> pieces) {
  const HeadRow row(x, pieces);
  const float inverse_norm = row.inverse_norm<T>(x);
  const auto* du = static_cast<const float*>(__builtin_assume_aligned(row.in<float>(d_unit), 32));
  float along = 0;
  row.for_each_group<T>(x, [&](int column, const float(&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) along += values[i] * inverse_norm * du[column + i];
  });
  along = sum_over_lanes<kLanesPerRow>(along);
  row.for_each_group<T>(x, [&](int column, float(&values)[8]) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[i] = (du[column + i] - values[i] * inverse_norm * along) * inverse_norm;
    }
    store_8(row.in<T>(dx) + column, values);
  });
}

Grid grid_for(const View& x, const Table<Piece>& pieces) {
  return {ceil_div(int64_t{pieces.rows} * x.heads * kLanesPerRow, kThreads), kThreads};
}

}  // namespace

template <class T>
void normalize(const View& x, const View& unit, const Table<Piece>& pieces, Context& context) {
  launch(normalize_rows<T>, grid_for(x, pieces), context, x, unit, pieces);
}

template <class T>
void differentiate_norm(const View& x, const View& d_unit, const View& dx,
                        const Table<Piece>& pieces, Context& context) {
  launch(project_rows<T>, grid_for(x, pieces), context, x, d_unit, dx, pieces);
}

template void normalize<bf16>(const View&, const View&, const Table<Piece>&, Context&);
template void normalize<fp16>(const View&, const View&, const Table<Piece>&, Context&);
template void differentiate_norm<bf16>(const View&, const View&, const View&, const Table<Piece>&,
                                       Context&);
template void differentiate_norm<fp16>(const View&, const View&, const View&, const Table<Piece>&,
                                       Context&);

}  // namespace seamcheck::optimized::cuda::gdn
