// Rows of bf16, fp16 or fp32 views, read and written as fp32. Stores round to nearest even.
#pragma once

#include <cstddef>
#include <cstdint>

#include "optimized/cpu/matrix.hpp"
#include "optimized/piece.hpp"

namespace seamcheck::optimized::cpu {

// One head's elements of one token.
struct Row {
  std::byte* data = nullptr;
  DType dtype = DType::fp32;
  int64_t size = 0;

  Row part(int64_t first, int64_t count) const {
    return {data + first * size_of(dtype), dtype, count};
  }
};

inline Row row_at(const View& view, int64_t batch, int64_t token, int64_t head) {
  return {
      static_cast<std::byte*>(view.data) + view.offset(batch, token, head) * size_of(view.dtype),
      view.dtype, view.dim};
}

inline Row row_at(const View& view, const Piece& piece, int64_t row, int64_t head) {
  return row_at(view, piece.batch, piece.first_row + row, head);
}

// The element of an fp32 view that has one for each token and head.
inline float& scalar_at(const View& view, const Piece& piece, int64_t row, int64_t head) {
  return *view.at<float>(piece.batch, piece.first_row + row, head);
}

// Fills whole lanes of `to`, the last one up with zeros.
void load_row(float* to, const Row& from);
void store_row(const Row& to, const float* from);
// With `add`, `to` is fp32 and is added to.
void store_row(const Row& to, const float* from, bool add);

// Neighbouring rows of a piece, from `first_row` on, as the rows of a matrix.
void load_rows(const Matrix& to, const View& from, const Piece& piece, int64_t first_row,
               int64_t head);
void store_rows(const View& to, const Piece& piece, int64_t first_row, int64_t head,
                const Matrix& from);

}  // namespace seamcheck::optimized::cpu
