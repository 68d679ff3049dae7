// y[p] = x[p - shift] inside each sequence, and `fill` elsewhere. Rows move as bytes, so that large
// integers and NaN payloads survive. A sample saves nothing here, so every row is given.
#include <algorithm>
#include <cstring>

#include "reference/ops.hpp"

namespace seamcheck::reference {
namespace {

Tensor filled_like(const Tensor& like, const Value& fill) {
  Tensor result(like.dtype(), like.shape());
  const auto* integer = std::get_if<int64_t>(&fill);
  if (integer && like.dtype() == DType::int64) {
    std::ranges::fill(result.as<int64_t>(), *integer);
  } else {
    result.fill(integer ? static_cast<double>(*integer) : std::get<double>(fill));
  }
  return result;
}

// Calls copy(to, from) for each row of y that comes from a row of x.
template <class Copy>
void for_each_moved_row(const Problem& problem, Copy copy) {
  const Layout& layout = problem.layout;
  const bool padding_moves = problem.word("padding") == "shift";
  const int64_t shift = std::clamp(problem.integer("shift"), -kMaxRows, kMaxRows);
  int64_t first = 0;
  const auto roll_sequence = [&](int64_t length, int64_t padded_length) {
    const int64_t end = padding_moves ? padded_length : length;
    for (int64_t p = 0; p < end; ++p) {
      if (p - shift >= 0 && p - shift < end) copy(first + p, first + p - shift);
    }
    first += padded_length;
  };
  for (int64_t i = 0; i < layout.sequences(); ++i) {
    roll_sequence(layout.lengths[i], layout.padded[i]);
  }
  roll_sequence(0, layout.tail);
}

}  // namespace

Results roll(const Request& request) {
  const Problem& problem = request.problem;
  const int64_t channels = problem.integer("c");
  const auto copy_row = [channels](Tensor& to, int64_t row, const Tensor& from, int64_t source) {
    const int64_t bytes = channels * size_of(from.dtype());
    std::memcpy(to.data() + row * bytes, from.data() + source * bytes, bytes);
  };

  Results results;
  const Tensor& x = request.inputs.at("x");
  Tensor& y = results["y"].value = filled_like(x, problem.value("fill"));
  for_each_moved_row(problem, [&](int64_t to, int64_t from) { copy_row(y, to, x, from); });
  if (problem.gradients) {
    const Tensor& dy = request.inputs.at("dy");
    Tensor& dx = results["dx"].value = Tensor(dy.dtype(), dy.shape());
    for_each_moved_row(problem, [&](int64_t to, int64_t from) { copy_row(dx, from, dy, to); });
  }
  return results;
}

}  // namespace seamcheck::reference
