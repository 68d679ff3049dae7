// Reducing the tokens' losses. All sums are in fp64, where counts are exact.
#include "optimized/cpu/convert.hpp"
#include "optimized/cpu/entries.hpp"
#include "optimized/cpu/tasks.hpp"

namespace seamcheck::optimized::cpu {
namespace {

constexpr double kTokenWork = 8 * kElementWork;

double element(const View& view, const Piece& piece, int32_t row) {
  return load(view.dtype, row_at(view, piece, row, 0).data);
}

bool counts(const View& mask, const Piece& piece, int32_t row) {
  return !mask.present() || element(mask, piece, row) != 0;
}

struct Counts {
  explicit Counts(const LossParts& parts) {
    for (int32_t i = 0; i < parts.sequences; ++i) {
      tokens += parts.count(i);
      sequences += parts.count(i) > 0 ? 1 : 0;
    }
  }

  double tokens = 0;
  double sequences = 0;
};

}  // namespace

void loss_sums(const LossSums& args) {
  run_tasks(args.pieces.count, kTokenWork * args.pieces.rows, [&](int64_t entry) {
    const Piece& piece = args.pieces.host[entry];
    double sum = 0;
    double count = 0;
    for (int32_t row = 0; row < piece.rows; ++row) {
      if (!counts(args.mask, piece, row)) continue;
      if (args.x.present()) sum += element(args.x, piece, row);
      ++count;
    }
    args.sums[2 * entry] = sum;
    args.sums[2 * entry + 1] = count;
  });
}

void loss_forward(const LossForward& args) {
  const Counts all(args.parts);
  double loss = 0;
  for (int32_t i = 0; i < args.parts.sequences; ++i)
    loss += args.parts.sum(i) * args.parts.weight(i, all.tokens, all.sequences);
  *args.loss = static_cast<float>(loss);
  *args.count = static_cast<int32_t>(all.tokens);
}

void loss_backward(const LossBackward& args) {
  const Counts all(args.parts);
  run_tasks(args.pieces.count, kTokenWork * args.pieces.rows, [&](int64_t entry) {
    const Piece& piece = args.pieces.host[entry];
    const double slope = *args.dloss * args.parts.weight(entry, all.tokens, all.sequences);
    for (int32_t row = 0; row < piece.rows; ++row) {
      store(args.dx.dtype, row_at(args.dx, piece, row, 0).data,
            counts(args.mask, piece, row) ? slope : 0);
    }
  });
}

}  // namespace seamcheck::optimized::cpu
