// Slow and simple access to the elements of views, and ways to cut up a kernel's work.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <vector>

#include "harness/faults/injector.hpp"

namespace seamcheck::faults {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
inline constexpr int32_t kTile = 64;  // Of keys in attention, and of tokens in GDN.

// A piece of a view. Rows may lie outside the piece.
struct Rows {
  using Change = std::function<double(double)>;

  std::byte* address(int64_t row, int64_t head, int64_t i = 0) const;
  double get(int64_t row, int64_t head, int64_t i = 0) const;
  void set(int64_t row, int64_t head, int64_t i, double value) const;
  std::vector<double> values(int64_t row, int64_t head) const;
  void change(int64_t row, int64_t head, const Change& change) const;
  void fill(int64_t row, int64_t head, double value) const;

  View view;
  Piece piece;
};

// One head of one row of piece number `entry`.
struct HeadRow {
  Rows in(const View& view) const { return {view, piece}; }

  int32_t entry = 0;
  Piece piece;
  int32_t row = 0;
  int32_t head = 0;
};

void for_each_row(const Table<Piece>& pieces, int32_t heads,
                  const std::function<void(const HeadRow&)>& visit);
void change_all(const View& view, const Table<Piece>& pieces, const Rows::Change& change);
// Rounds to the type of `to`.
void copy_rows(const View& from, const View& to, const Table<Piece>& pieces);

double dot(const std::vector<double>& a, const std::vector<double>& b);

// Dense fp32 zeros with the sizes of `like`.
class Buffer {
 public:
  explicit Buffer(const View& like);
  // With a copy of these rows.
  Buffer(const View& like, const Table<Piece>& pieces);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;

  const View& view() const { return view_; }

 private:
  std::vector<float> elements_;
  View view_;
};

Pieces pieces_of(const Table<Piece>& table);
// These borrow the pieces, and set their offsets.
Table<Piece> table_of(Pieces& pieces);
Table<Piece> table_of(Piece& piece);

// Computes one query row again, under another mask or at another position.
void attend_again(AttentionForward args, const HeadRow& at, int32_t position, const Mask& mask);

// The arguments for one piece alone.
GdnForward only_piece(GdnForward args, int32_t entry, Piece& piece);

}  // namespace seamcheck::faults
