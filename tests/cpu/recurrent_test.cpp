#include "tests/cpu/arrays.hpp"

namespace seamcheck::optimized {
namespace {

constexpr int kLength = 139;
constexpr int kKey = 5;
constexpr int kValue = 11;

class CpuGdn : public testing::Test {
 protected:
  CpuGdn() { g(70, 1) = -1e30F; }

  std::pair<Array, Array> naive() {
    Array out(kLength, 2, kValue);
    Array state = h0;
    for (int t = 0; t < kLength; ++t) {
      double q_squares = 1e-6;
      double k_squares = 1e-6;
      for (int i = 0; i < kKey; ++i) {
        q_squares += q(t, 0, i) * q(t, 0, i);
        k_squares += k(t, 0, i) * k(t, 0, i);
      }
      for (int h = 0; h < 2; ++h) {
        for (int c = 0; c < kValue; ++c) {
          double r = v(t, h, c);
          for (int i = 0; i < kKey; ++i) {
            state(0, h, i * kValue + c) *= std::exp(g(t, h));
            r -= state(0, h, i * kValue + c) * k(t, 0, i) / std::sqrt(k_squares);
          }
          out(t, h, c) = 0;
          for (int i = 0; i < kKey; ++i) {
            state(0, h, i * kValue + c) += beta(t, h) * r * k(t, 0, i) / std::sqrt(k_squares);
            out(t, h, c) += 0.5 * state(0, h, i * kValue + c) * q(t, 0, i) / std::sqrt(q_squares);
          }
        }
      }
    }
    return {out, state};
  }

  Array q = random_array(kLength, 1, kKey), k = random_array(kLength, 1, kKey);
  Array v = random_array(kLength, 2, kValue), o{kLength, 2, kValue};
  Array g = random_array(kLength, 2, 1, -0.02F, 0), beta = random_array(kLength, 2, 1, 0, 0.2F);
  Array h0 = random_array(1, 2, kKey*kValue), ht{1, 2, kKey*kValue};
  Piece piece = whole(kLength);
  GdnForward forward{q.view(), k.view(),  v.view(),        {},   beta.view(), h0.view(),
                     o.view(), ht.view(), table_of(piece), 0.5F, true};

  void SetUp() override { forward.g = g.view(); }
};

TEST_F(CpuGdn, MatchesTheRecurrence) {
  launch(cpu_kernels().gdn_forward, forward);
  const auto [out, state] = naive();
  expect_close(o, out);
  expect_close(ht, state);
}

TEST_F(CpuGdn, GradientsMatchFiniteDifferences) {
  Array d_o = random_array(kLength, 2, kValue);
  Array dht = random_array(1, 2, kKey * kValue);
  Array dq = q, dk = k, dv = v, dg = g, dbeta = beta, dh0 = h0;
  const GdnForward& f = forward;
  GdnBackward args{f.q,          f.k,        f.v,       f.g,       f.beta,    f.h0,
                   d_o.view(),   dht.view(), dq.view(), dk.view(), dv.view(), dg.view(),
                   dbeta.view(), dh0.view(), f.pieces,  f.scale,   f.l2norm};
  launch(cpu_kernels().gdn_backward, args);
  const auto loss = [&] {
    const auto [out, state] = naive();
    return inner(out, d_o) + inner(state, dht);
  };
  for (const auto& [gradient, input] :
       {std::pair{&dq, &q}, {&dk, &k}, {&dv, &v}, {&dg, &g}, {&dbeta, &beta}, {&dh0, &h0}}) {
    expect_gradient(*gradient, *input, loss);
  }

  Array alone(1, 2, kKey * kValue);
  args.v = args.h0 = args.dq = args.dk = args.dv = args.dg = args.dbeta = {};
  args.dh0 = alone.view();
  launch(cpu_kernels().gdn_backward, args);
  expect_close(alone, dh0);
}

TEST_F(CpuGdn, ATransitionCarriesAnyState) {
  const View start = forward.h0;
  forward.o = forward.h0 = {};
  launch(cpu_kernels().gdn_forward, forward);
  const View b = forward.ht;

  Array identity(1, 2, kKey * kKey);
  for (int i = 0; i < 2 * kKey * kKey; ++i)
    identity.values[i] = i % (kKey * kKey) % (kKey + 1) == 0 ? 1 : 0;
  Array m = identity;
  forward.v = {};
  forward.h0 = identity.view();
  forward.ht = m.view();
  launch(cpu_kernels().gdn_forward, forward);
  launch(cpu_kernels().apply_transition, {forward.ht, start, b, b, kKey});
  expect_close(ht, naive().second);
}

TEST(CpuConv, APieceWithHalosMatchesTheWhole) {
  constexpr int kRows = 75;
  constexpr int kChannels = 131;
  Array x = random_array(kRows, 1, kChannels);
  Array dy = random_array(kRows, 1, kChannels);
  Array weight = random_array(kChannels, 1, 4);
  Array bias = random_array(kChannels, 1, 1);
  const auto naive = [&] {
    Array y(kRows, 1, kChannels);
    for (int t = 0; t < kRows; ++t) {
      for (int c = 0; c < kChannels; ++c) {
        double z = bias(c, 0);
        for (int j = std::max(0, 3 - t); j < 4; ++j) z += weight(c, 0, j) * x(t - 3 + j, 0, c);
        y(t, 0, c) = z / (1 + std::exp(-z));
      }
    }
    return y;
  };
  Array y = x, dx = x, dweight = weight, dbias = bias;
  Piece piece = whole(kRows);
  const auto floats = [](Array& array) { return static_cast<float*>(array.view().data); };
  ConvBackward args{
      .forward = {x.view(), {}, y.view(), table_of(piece), floats(weight), floats(bias), 4, true},
      .dy = dy.view(),
      .dx = dx.view(),
      .dweight = floats(dweight),
      .dbias = floats(dbias)};
  const auto run = [&] {
    launch(cpu_kernels().conv_forward, args.forward);
    launch(cpu_kernels().conv_backward, args);
    expect_close(y, naive());
  };
  run();
  const auto loss = [&] { return inner(naive(), dy); };
  expect_gradient(dx, x, loss);
  expect_gradient(dweight, weight, loss);
  expect_gradient(dbias, bias, loss);

  // Rows 5 and 6 again, on their own.
  const auto from_row = [](View view, int row) {
    view.data = view.at<float>(0, row, 0);
    return view;
  };
  piece = {.first_row = 5, .rows = 2, .length = kRows, .first_position = 5};
  args.forward.pieces = table_of(piece);
  args.forward.x_before = from_row(args.forward.x, 2);
  args.x_after = from_row(args.forward.x, 7);
  args.dy_after = from_row(args.dy, 7);
  for (Array* array : {&y, &dx})
    std::fill_n(&array->floats[std::size_t{5} * kChannels], 2 * kChannels, NAN);
  const Array whole_dx = dx;
  run();
  expect_close(dx, whole_dx);
}

}  // namespace
}  // namespace seamcheck::optimized
