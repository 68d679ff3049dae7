#include "harness/faults/elements.hpp"

#include <numeric>

#include "optimized/parallel/views.hpp"

namespace seamcheck::faults {

std::byte* Rows::address(int64_t row, int64_t head, int64_t i) const {
  const int64_t offset = view.offset(piece.batch, piece.first_row + row, head) + i;
  return static_cast<std::byte*>(view.data) + offset * size_of(view.dtype);
}

double Rows::get(int64_t row, int64_t head, int64_t i) const {
  return load(view.dtype, address(row, head, i));
}

void Rows::set(int64_t row, int64_t head, int64_t i, double value) const {
  store(view.dtype, address(row, head, i), value);
}

std::vector<double> Rows::values(int64_t row, int64_t head) const {
  std::vector<double> all(view.dim);
  load(view.dtype, address(row, head), view.dim, all.data());
  return all;
}

void Rows::change(int64_t row, int64_t head, const Change& change) const {
  std::vector<double> all = values(row, head);
  for (double& value : all) value = change(value);
  store(view.dtype, address(row, head), view.dim, all.data());
}

void Rows::fill(int64_t row, int64_t head, double value) const {
  change(row, head, [value](double /*old*/) { return value; });
}

void for_each_row(const Table<Piece>& pieces, int32_t heads,
                  const std::function<void(const HeadRow&)>& visit) {
  for (int32_t entry = 0; entry < pieces.count; ++entry) {
    for (int32_t row = 0; row < pieces.host[entry].rows; ++row) {
      for (int32_t head = 0; head < heads; ++head) visit({entry, pieces.host[entry], row, head});
    }
  }
}

void change_all(const View& view, const Table<Piece>& pieces, const Rows::Change& change) {
  for_each_row(pieces, view.heads,
               [&](const HeadRow& at) { at.in(view).change(at.row, at.head, change); });
}

void copy_rows(const View& from, const View& to, const Table<Piece>& pieces) {
  for_each_row(pieces, from.heads, [&](const HeadRow& at) {
    store(to.dtype, at.in(to).address(at.row, at.head), from.dim,
          at.in(from).values(at.row, at.head).data());
  });
}

double dot(const std::vector<double>& a, const std::vector<double>& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Buffer::Buffer(const View& like)
    : elements_(int64_t{like.batch} * like.tokens * like.heads * like.dim),
      view_(parallel::densely(like)) {
  view_.data = elements_.data();
  view_.dtype = DType::fp32;
}

Buffer::Buffer(const View& like, const Table<Piece>& pieces) : Buffer(like) {
  copy_rows(like, view_, pieces);
}

Pieces pieces_of(const Table<Piece>& table) { return {table.host, table.host + table.count}; }

Table<Piece> table_of(Pieces& pieces) {
  int32_t rows = 0;
  for (Piece& piece : pieces) {
    piece.offset = rows;
    rows += piece.rows;
  }
  return {pieces.data(), pieces.data(), static_cast<int32_t>(pieces.size()), rows};
}

Table<Piece> table_of(Piece& piece) {
  piece.offset = 0;
  return {&piece, &piece, 1, piece.rows};
}

void attend_again(AttentionForward args, const HeadRow& at, int32_t position, const Mask& mask) {
  Piece query{.batch = at.piece.batch,
              .first_row = at.piece.first_row + at.row,
              .rows = 1,
              .length = at.piece.length,
              .first_position = position};
  Piece keys = args.keys.host[at.entry];
  args.queries = table_of(query);
  args.keys = table_of(keys);
  args.mask = mask;
  compute(args);
}

GdnForward only_piece(GdnForward args, int32_t entry, Piece& piece) {
  args.pieces = table_of(piece);
  args.h0 = parallel::token_slice(args.h0, entry, 1);
  args.ht = parallel::token_slice(args.ht, entry, 1);
  return args;
}

}  // namespace seamcheck::faults
