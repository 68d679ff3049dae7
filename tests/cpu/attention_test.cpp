#include <omp.h>

#include <algorithm>

#include "tests/cpu/arrays.hpp"

namespace seamcheck::optimized {
namespace {

constexpr float kScale = 0.7F;

struct Layer {
  Layer(int queries, int keys)
      : q(random_array(queries, 3, 5)),
        k(random_array(keys, 1, 5)),
        v(random_array(keys, 1, 9)),
        d_o(random_array(queries, 3, 9)),
        o(queries, 3, 9),
        lse(queries, 3, 1),
        dq(queries, 3, 5),
        dk(keys, 1, 5),
        dv(keys, 1, 9) {}

  std::pair<Array, Array> naive() {
    Array out(q.tokens, q.heads, v.dim);
    Array logs(q.tokens, q.heads, 1);
    std::fill(out.values.begin(), out.values.end(), 0);
    for (int i = 0; i < q.tokens; ++i) {
      for (int h = 0; h < q.heads; ++h) {
        double sum = 0;
        for (int j = 0; j < k.tokens; ++j) {
          if (!sees(i, j)) continue;
          double score = 0;
          for (int c = 0; c < q.dim; ++c) score += q(i, h, c) * k(j, 0, c);
          const double weight = std::exp(kScale * score);
          sum += weight;
          for (int c = 0; c < v.dim; ++c) out(i, h, c) += weight * v(j, 0, c);
        }
        for (int c = 0; sum > 0 && c < v.dim; ++c) out(i, h, c) /= sum;
        logs(i, h) = std::log(sum);
      }
    }
    return {out, logs};
  }

  void expect_outputs() {
    const auto [out, logs] = naive();
    expect_close(o, out);
    expect_close(lse, logs);
  }

  void expect_gradients() {
    const auto loss = [&] { return inner(naive().first, d_o); };
    expect_gradient(dq, q, loss);
    expect_gradient(dk, k, loss);
    expect_gradient(dv, v, loss);
  }

  AttentionForward forward(const Piece& queries, const Piece& keys, const Mask& mask) {
    return {q.view(),          k.view(),       v.view(), o.view(), lse.view(),
            table_of(queries), table_of(keys), mask,     kScale};
  }

  void run_dense(const Mask& mask) {
    const Piece queries = whole(q.tokens);
    const Piece keys = whole(k.tokens);
    const AttentionForward f = forward(queries, keys, mask);
    launch(cpu_kernels().attention_forward, f);
    launch(cpu_kernels().attention_backward,
           {f.q, f.k, f.v, f.o, f.lse, d_o.view(), dq.view(), dk.view(), dv.view(), f.queries,
            f.keys, mask, kScale});
  }

  Array q, k, v, d_o, o, lse, dq, dk, dv;
  std::function<bool(int, int)> sees;
};

TEST(CpuAttention, WindowWithRowsThatSeeNothing) {
  Layer layer(83, 75);
  layer.sees = [](int i, int j) { return j >= i - 8 - 66 && j <= i - 8 + 2; };
  layer.run_dense({.left = 66, .right = 2});
  layer.expect_outputs();
  layer.expect_gradients();
}

TEST(CpuAttention, MergingTwoZigzagShardsGivesTheWhole) {
  Layer layer(40, 40);
  layer.sees = [](int i, int j) { return j <= i; };
  const Piece queries = whole(40);
  Piece keys{.first_row = 10, .rows = 20, .length = 40, .first_position = 10};
  AttentionForward args = layer.forward(queries, keys, {.right = 0});
  launch(cpu_kernels().attention_forward, args);

  // The other shard: positions 0-9 and 30-39, moved into neighbouring rows.
  for (Array* array : {&layer.k, &layer.v}) {
    float* rows = array->floats.data();
    std::copy_n(rows + 30 * array->dim, 10 * array->dim, rows + 10 * array->dim);
  }
  keys = {.rows = 20, .length = 40, .split = 10, .jump = 20};
  args.merge = true;
  launch(cpu_kernels().attention_forward, args);
  layer.expect_outputs();
}

TEST(CpuAttention, ThreadCountChangesNoBit) {
  Layer layer(1100, 1100);
  const auto run_with = [&](int threads) {
    omp_set_num_threads(threads);
    layer.run_dense({.right = 0});
    return std::vector{layer.o.floats, layer.dq.floats, layer.dk.floats, layer.dv.floats};
  };
  const int usual = omp_get_max_threads();
  EXPECT_TRUE(run_with(1) == run_with(3));
  omp_set_num_threads(usual);
}

// The short sequence shares key tiles, and the long one gathers them.
TEST(CpuSparseAttention, SeesItsBlocksAndItsTail) {
  for (const int length : {70, 150}) {
    Layer layer(length, length);
    std::vector<int32_t> ids;
    for (int i = 0; i < length; ++i)
      ids.insert(ids.end(), {i % 4 == 0 ? -1 : i / 3, i / 7 - 1, -1});
    layer.sees = [&](int i, int j) {
      const bool selected = j / 3 == ids[3 * i] || j / 3 == ids[3 * i + 1];
      return j <= i && (j >= (i + 1) / 3 * 3 || selected);
    };
    const Piece piece = whole(length);
    const AttentionForward f = layer.forward(piece, piece, {});
    const View blocks{ids.data(), DType::int32, 1, length, 1, 3, 0, 3, 3};
    const SparseAttentionForward args{f.q,   f.k,       f.v,    blocks, f.o,
                                      f.lse, f.queries, f.keys, 3,      kScale};
    launch(cpu_kernels().sparse_attention_forward, args);
    launch(cpu_kernels().sparse_attention_backward,
           {args, layer.d_o.view(), layer.dq.view(), layer.dk.view(), layer.dv.view()});
    layer.expect_outputs();
    layer.expect_gradients();
  }
}

TEST(CpuIndexer, KeepsTheBestBlocksWithTiesToTheLowerId) {
  constexpr int kLength = 150;
  constexpr int kKept = 20;
  Array q = random_array(kLength, 2, 3, -2, 2);
  Array keys = random_array(kLength / 2, 1, 3, -2, 2);
  for (Array* array : {&q, &keys}) {
    for (double& value : array->values) value = std::round(value);
  }
  std::vector<int32_t> ids(std::size_t{kLength} * kKept);
  const Piece queries = whole(kLength);
  const Piece candidates = whole(kLength / 2);
  launch(cpu_kernels().select_blocks,
         {q.view(),
          keys.view(),
          {ids.data(), DType::int32, 1, kLength, 1, kKept, 0, kKept, kKept},
          table_of(queries),
          table_of(candidates),
          2});
  for (int i = 0; i < kLength; ++i) {
    std::vector<std::pair<double, int32_t>> ranking;
    for (int id = 0; id < (i + 1) / 2; ++id) {
      double score = 0;
      for (int h = 0; h < 2; ++h) {
        score += std::max(0.0, q(i, h, 0) * keys(id, 0, 0) + q(i, h, 1) * keys(id, 0, 1) +
                                   q(i, h, 2) * keys(id, 0, 2));
      }
      ranking.emplace_back(-score, id);
    }
    std::sort(ranking.begin(), ranking.end());
    ranking.resize(kKept, {0, -1});
    std::vector<int32_t> expected(kKept);
    for (int slot = 0; slot < kKept; ++slot) expected[slot] = ranking[slot].second;
    ASSERT_TRUE(std::is_permutation(expected.begin(), expected.end(), &ids[i * kKept])) << i;
  }
}

TEST(CpuIndexer, PoolsNormsAndRotates) {
  Array x(2, 1, 3);
  x.values = {0, 1, 3, 2, 3, 1};  // The mean is (1, 2, 2).
  Array y(1, 1, 3);
  const std::vector<float> weight = {0, 1, -0.5F};
  const Piece from{.rows = 2, .length = 8, .first_position = 6};
  const Piece to = whole(1);
  launch(cpu_kernels().norm_rotate,
         {x.view(), y.view(), table_of(from), table_of(to), weight.data(), 2, 2, 100, 1});
  Array expected(1, 1, 3);
  expected.values = {0.5 * std::cos(6) - 2 * std::sin(6), 2 * std::cos(6) + 0.5 * std::sin(6), 0.5};
  expect_close(y, expected);
}

}  // namespace
}  // namespace seamcheck::optimized
