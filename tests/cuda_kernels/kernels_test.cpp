// What the matrix cannot ask of the CUDA kernels: odd addresses, states outside fp16's range, the
// order of a selection, and equal bits in different packs.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <random>

#include "core/tensor.hpp"
#include "optimized/kernels.hpp"
#include "tests/cuda_kernels/card.hpp"

namespace seamcheck::optimized {
namespace {

class CudaKernels : public test::OnCard {
 protected:
  std::byte* upload(const void* from, std::size_t bytes) {
    void* to = memory_.emplace_back(device().allocate(bytes)).get();
    device().copy(to, from, bytes, nullptr);
    device().synchronize(nullptr);
    return static_cast<std::byte*>(to);
  }

  template <class Entry>
  Table<Entry> upload(const std::vector<Entry>& entries) {
    const void* copy = upload(entries.data(), entries.size() * sizeof(Entry));
    return {entries.data(), static_cast<const Entry*>(copy), static_cast<int32_t>(entries.size()),
            entries.back().offset + entries.back().rows};
  }

  // A tensor of tokens, heads and dim.
  View upload(const Tensor& tensor) {
    const auto size = [&](int axis) { return static_cast<int32_t>(tensor.shape()[axis]); };
    return {.data = upload(tensor.data(), tensor.bytes()),
            .dtype = tensor.dtype(),
            .batch = 1,
            .tokens = size(0),
            .heads = size(1),
            .dim = size(2),
            .token_stride = int64_t{size(1)} * size(2),
            .head_stride = size(2)};
  }

  Tensor download(const View& view) {
    Tensor tensor(view.dtype, {view.tokens, view.heads, view.dim});
    device().copy(tensor.data(), view.data, tensor.bytes(), nullptr);
    device().synchronize(nullptr);
    return tensor;
  }

  template <class Arguments>
  void run(Kernel<Arguments> Kernels::*kernel, const Arguments& arguments) {
    const Kernels kernels = cuda_kernels();
    Context sizing;
    (kernels.*kernel)(arguments, sizing);
    Context context(memory_.emplace_back(device().allocate(sizing.peak())).get(), sizing.peak(),
                    nullptr);
    (kernels.*kernel)(arguments, context);
  }

  // Uniform on [low, high).
  Tensor random(DType dtype, Shape shape, double low, double high) {
    Tensor tensor(dtype, std::move(shape));
    std::uniform_real_distribution<double> uniform(low, high);
    for (int64_t i = 0; i < tensor.size(); ++i) tensor.set(i, uniform(generator_));
    return tensor;
  }

  // Moves rows that start `shift` bytes past an aligned address, and checks every byte.
  void expect_exact_move(DType dtype, int32_t dim, int64_t shift) {
    constexpr int32_t kTokens = 9;
    constexpr uint64_t kFill = 0x0807060504030201;
    const std::vector<RowRun> runs = {
        {.from_row = 1, .from_step = 2, .to_row = 4, .rows = 4},
        {.offset = 4},
        {.from_row = RowRun::kFill, .to_step = 2, .rows = 2, .offset = 4}};
    const int64_t size = size_of(dtype);
    const int64_t row_bytes = dim * size;
    const Shape shape = {1, 1, shift + kTokens * row_bytes};
    const Tensor from = random(DType::uint8, shape, 0, 255);
    Tensor expected = random(DType::uint8, shape, 0, 255);
    const View to = upload(expected);
    const auto rows_in = [&](const View& bytes) {
      return View{
          static_cast<std::byte*>(bytes.data) + shift, dtype, 1, kTokens, 1, dim, 0, dim, dim};
    };
    run(&Kernels::move_rows, {rows_in(upload(from)), rows_in(to), upload(runs), kFill});

    for (int64_t i = 0; i < 4; ++i) {
      std::memcpy(expected.data() + shift + (4 + i) * row_bytes,
                  from.data() + shift + (1 + 2 * i) * row_bytes, row_bytes);
    }
    for (int64_t at = 0; at < row_bytes; at += size) {
      std::memcpy(expected.data() + shift + at, &kFill, size);
      std::memcpy(expected.data() + shift + 2 * row_bytes + at, &kFill, size);
    }
    EXPECT_EQ(download(to).values(), expected.values())
        << to_string(dtype) << ", dim " << dim << ", shift " << shift;
  }

  // The fp32 results of fp16 GDN, from states that are the same numbers times powers of two. With v
  // and dO at 0, they scale as the states do, and are returned with that undone.
  std::map<std::string, std::vector<double>> gdn_on_scaled_states(int state_exponent,
                                                                  int gradient_exponent) {
    constexpr int32_t kTokens = 130;
    constexpr int64_t kDim = 16;
    generator_.seed(1);
    const std::vector<Piece> pieces = {{.rows = kTokens, .length = kTokens}};
    const auto vectors = [&](double size) {
      return upload(random(DType::fp16, {kTokens, 1, kDim}, -size, size));
    };
    const auto scalars = [&](double low, double high) {
      return upload(random(DType::fp32, {kTokens, 1, 1}, low, high));
    };
    const auto state = [&](int exponent) {
      const double size = std::ldexp(1, exponent);
      return upload(random(DType::fp32, {1, 1, kDim * kDim}, -size, size));
    };
    const GdnBackward back{.q = vectors(0.4),
                           .k = vectors(0.4),
                           .v = vectors(0),
                           .g = scalars(-0.01, 0),
                           .beta = scalars(0, 0.2),
                           .h0 = state(state_exponent),
                           .d_o = vectors(0),
                           .dht = state(gradient_exponent),
                           .dq = vectors(1),
                           .dk = vectors(1),
                           .dv = vectors(1),
                           .dg = scalars(0, 1),
                           .dbeta = scalars(0, 1),
                           .dh0 = state(0),
                           .pieces = upload(pieces)};
    const View ht = state(0);
    run(&Kernels::gdn_forward,
        {back.q, back.k, back.v, back.g, back.beta, back.h0, {}, ht, back.pieces});
    run(&Kernels::gdn_backward, back);

    const auto unscaled = [&](const View& view, int exponent) {
      std::vector<double> values = download(view).values();
      for (double& value : values) value = std::ldexp(value, -exponent);
      return values;
    };
    return {{"ht", unscaled(ht, state_exponent)},
            {"dh0", unscaled(back.dh0, gradient_exponent)},
            {"dg", unscaled(back.dg, state_exponent + gradient_exponent)},
            {"dbeta", unscaled(back.dbeta, state_exponent + gradient_exponent)}};
  }

  // Checks every id of queries far into a sequence, whose scores rank as the keys' `strength` does.
  void expect_exact_selection(int32_t keys, const std::function<int64_t(int64_t)>& strength) {
    constexpr int32_t kQueries = 70;
    constexpr int64_t kDim = 128;
    constexpr int64_t kKept = 512;
    constexpr int64_t kDigit = 256;  // Exact in bf16.
    Tensor q(DType::bf16, {kQueries, 1, kDim});
    for (int64_t row = 0; row < kQueries; ++row) {
      q.set(row * kDim, 1);
      q.set(row * kDim + kDim - 1, kDigit);
    }
    Tensor k(DType::bf16, {keys, 1, kDim});
    for (int64_t id = 0; id < keys; ++id) {
      const auto [high, low] = std::div(strength(id), kDigit);
      k.set(id * kDim, static_cast<double>(low));
      k.set(id * kDim + kDim - 1, static_cast<double>(high));
    }
    const std::vector<Piece> queries = {
        {.rows = kQueries, .first_position = 480, .split = 40, .jump = keys - 480 - kQueries}};
    const std::vector<Piece> candidates = {{.rows = keys}};
    const View blocks = upload(Tensor(DType::int32, {kQueries, 1, kKept}));
    run(&Kernels::select_blocks,
        {upload(q), upload(k), blocks, upload(queries), upload(candidates)});

    std::vector<int64_t> ranked(keys);
    std::iota(ranked.begin(), ranked.end(), 0);
    std::ranges::stable_sort(ranked, std::greater(), strength);
    const std::vector<double> got = download(blocks).values();
    for (int32_t row = 0; row < kQueries; ++row) {
      std::vector<int64_t> ids;
      for (const int64_t id : ranked) {
        if (id <= queries[0].position(row) && std::ssize(ids) < kKept) ids.push_back(id);
      }
      std::ranges::sort(ids);
      ids.resize(kKept, -1);
      ASSERT_TRUE(std::equal(ids.begin(), ids.end(), got.begin() + row * kKept)) << "row " << row;
    }
  }

 private:
  std::vector<transport::Handle> memory_;
  std::mt19937 generator_{1};  // NOLINT(cert-msc32-c,cert-msc51-cpp): the test must repeat.
};

TEST_F(CudaKernels, RowsOfAnyWidthMoveFromAnyAddress) {
  for (const DType dtype : {DType::uint8, DType::bf16, DType::int32, DType::fp64}) {
    for (const int32_t dim : {1, 3, 16, 2050}) {
      for (const int64_t shift : {0, 1, 2, 4, 8}) expect_exact_move(dtype, dim, shift);
    }
  }
}

TEST_F(CudaKernels, ATableOfManyShortRunsMovesEveryRow) {
  constexpr int32_t kTokens = 5000;
  const Tensor from = random(DType::fp32, {kTokens, 1, 12}, -1, 1);
  Tensor expected(DType::fp32, from.shape());
  const View to = upload(expected);
  // Runs of 0 to 3 rows, laid down from the end.
  std::vector<RowRun> runs;
  for (int32_t done = 0; done < kTokens; done += runs.back().rows) {
    const int32_t rows = std::min(static_cast<int32_t>(runs.size() % 4), kTokens - done);
    const int32_t to_row = kTokens - done - rows;
    runs.push_back({.from_row = done, .to_row = to_row, .rows = rows, .offset = done});
    const int64_t row_bytes = from.bytes() / kTokens;
    std::copy_n(from.data() + done * row_bytes, rows * row_bytes,
                expected.data() + to_row * row_bytes);
  }
  run(&Kernels::move_rows, {upload(from), to, upload(runs)});
  EXPECT_EQ(download(to).values(), expected.values());
}

// Alone, the sequence is long enough for Hopper's pairs of blocks. In the pack it gets single ones.
TEST_F(CudaKernels, AttentionGivesALongSequenceTheSameBitsInAPack) {
  constexpr int32_t kRows = 2101;
  constexpr int64_t kHeads = 4;
  const std::vector<Piece> alone = {{.rows = kRows, .length = kRows}};
  const std::vector<Piece> pack = {alone[0],
                                   {.first_row = kRows, .rows = 1, .offset = kRows, .length = 1}};
  for (const auto& [dim, value_dim] : {std::pair{128, 128}, {192, 128}, {256, 256}}) {
    const View q = upload(random(DType::bf16, {kRows + 1, kHeads, dim}, -2, 2));
    const View k = upload(random(DType::bf16, {kRows + 1, 1, dim}, -2, 2));
    const View v = upload(random(DType::bf16, {kRows + 1, 1, value_dim}, -2, 2));
    const auto attend = [&, value_dim = value_dim](const std::vector<Piece>& pieces) {
      const AttentionForward arguments{
          .q = q,
          .k = k,
          .v = v,
          .o = upload(random(DType::fp32, {kRows + 1, kHeads, value_dim}, -1, 1)),
          .lse = upload(Tensor(DType::fp32, {kRows + 1, kHeads, 1})),
          .queries = upload(pieces),
          .keys = upload(pieces),
          .mask = {.right = 0},
          .scale = 0.1F};
      run(&Kernels::attention_forward, arguments);
      std::vector<double> values = download(arguments.o).values();
      values.resize(kRows * kHeads * value_dim);
      return values;
    };
    EXPECT_TRUE(attend(alone) == attend(pack)) << "d " << dim;
  }
}

TEST_F(CudaKernels, Fp16StatesMayLieFarOutsideItsRange) {
  const auto usual = gdn_on_scaled_states(0, 0);
  for (const auto& [name, values] : usual) {
    EXPECT_THAT(values, testing::Each(testing::Ne(0.0))) << name;
  }
  EXPECT_EQ(gdn_on_scaled_states(20, -30), usual);
  EXPECT_EQ(gdn_on_scaled_states(-30, 20), usual);
}

TEST_F(CudaKernels, SelectedIdsAscendAndTiesGoToTheLowerId) {
  constexpr int32_t kKeys = 50000;
  expect_exact_selection(kKeys, [](int64_t id) { return id; });
  expect_exact_selection(kKeys, [](int64_t id) { return kKeys - id; });
  expect_exact_selection(kKeys, [](int64_t id) { return id * id % 7; });
  expect_exact_selection(kKeys, [](int64_t id) { return id % 1000 == 0 ? 1 : 0; });
  expect_exact_selection(kKeys, [](int64_t /*id*/) { return 0; });
}

// Hopper's kernel takes 64 x 127 keys in 127 steps, each of one residue. These are the first eight
// residues, so the bar that it guesses from them is too high, and it must start again.
TEST_F(CudaKernels, SelectionIsExactWhenTheFirstKeysSeenAreTheBest) {
  constexpr int32_t kSteps = 127;
  constexpr int32_t kStride = 78;
  std::vector<int64_t> lead(kSteps);
  for (int32_t step = 0; step < 8; ++step) lead[step * kStride % kSteps] = 1000;
  expect_exact_selection(64 * kSteps, [&](int64_t id) { return lead[id % kSteps] + id % 601; });
}

}  // namespace
}  // namespace seamcheck::optimized
