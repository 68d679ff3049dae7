#include "bench/suite.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "core/error.hpp"

namespace seamcheck::bench {
namespace {

// Rows judged besides those at the edges.
constexpr int kSampledRows = 16;

// 32,768 tokens in odd lengths from 1 to 8,191.
constexpr const char* kOddPack = "lens=1,8191,37,4097,1023,6001,255,3071,129,5003,2049,2911";

std::string lengths(int64_t length) { return fmt::format("lens={}", length); }

// Odd lengths, each about half the one before.
std::string ragged_lengths(int64_t total) {
  std::string text = "lens=1";
  for (int64_t length = total / 2; length > 2; length /= 2) {
    text += fmt::format(",{}", (length - 2) | 1);
  }
  return text;
}

// 32,768 tokens in lengths that are spread exponentially, in no order.
std::string pack_with_mean(int64_t mean) {
  std::string text = "lens=";
  for (int64_t left = 32768, i = 1; left > 0; ++i) {
    const double quantile = std::fmod(static_cast<double>(i) * std::numbers::phi, 1);
    const auto drawn = static_cast<int64_t>(-std::log(quantile) * static_cast<double>(mean));
    const int64_t length = std::min(drawn + 1, left);
    left -= length;
    text += fmt::format("{}{}", length, left > 0 ? "," : "");
  }
  return text;
}

std::string arrangement_of(const Problem& problem) {
  const std::vector<int64_t>& all = problem.layout.lengths;
  std::string text;
  if (all.size() > 1) {
    text = fmt::format("/{}:{}",
                       std::ranges::min(all) == std::ranges::max(all) ? "sequences" : "ragged",
                       all.size());
  }
  if (problem.sharding.cp > 1) text += fmt::format("/cp:{}", problem.sharding.cp);
  if (problem.scheme != Scheme::automatic) text += "/scheme:" + to_string(problem.scheme);
  return text + fmt::format("/length:{}", problem.layout.tokens());
}

// One op at one set of sizes, in several arrangements.
class Family {
 public:
  Family(std::vector<Configuration>& suite, std::string backend, std::string sizes,
         std::string descriptor)
      : suite_(suite),
        backend_(std::move(backend)),
        sizes_(std::move(sizes)),
        descriptor_(std::move(descriptor)) {}

  Family& with(const std::vector<std::string>& arrangements, Peers peers = Peers::none) {
    for (const std::string& arrangement : arrangements) {
      Case c = parse_case(fmt::format("{} {} sample={}", descriptor_, arrangement, kSampledRows));
      c.problem.gradients = c.problem.signature().has_gradients();
      const Configuration added{backend_, sizes_ + arrangement_of(c.problem), c, peers};
      const auto is_same = [&](const Configuration& other) {
        return other.c.problem.op == c.problem.op && other.shape == added.shape;
      };
      if (std::ranges::none_of(suite_, is_same)) suite_.push_back(added);
    }
    return *this;
  }

  Family& beside_peers(const std::vector<std::string>& arrangements) {
    return with(arrangements, Peers::kernels);
  }
  Family& beside_copy(const std::vector<std::string>& arrangements) {
    return with(arrangements, Peers::copy);
  }

  Family& ragged_and_sharded(int64_t length) {
    return with({ragged_lengths(length), lengths(length) + " cp=2", lengths(length) + " cp=8"});
  }
  Family& swept(int64_t usual) {
    return with({lengths(usual), lengths(3 * usual), lengths(10 * usual)});
  }

 private:
  std::vector<Configuration>& suite_;
  std::string backend_, sizes_, descriptor_;
};

// Names and describes each op's sizes.
class Builder {
 public:
  Builder(std::string backend, std::string dtype)
      : backend_(std::move(backend)), dtype_(std::move(dtype)) {}

  Family rows(const char* op, int channels) {
    return family(fmt::format("c{}", channels), fmt::format("{} c={} data=normal", op, channels));
  }
  Family conv1d(int channels, bool cached = false) {
    return family(fmt::format("c{}_w4_silu{}", channels, cached ? "_cached" : ""),
                  fmt::format("conv1d c={} activation=silu with=bias{}", channels,
                              cached ? ",x0,xt,dxt grad=1" : ""));
  }
  Family rope(int heads, int d, const char* suffix = "", const char* options = "") {
    return family(fmt::format("h{}_d{}{}", heads, d, suffix),
                  fmt::format("rope h={} d={} {}", heads, d, options));
  }
  Family loss() { return family("masked", "loss with=mask reduction=sequence_mean"); }
  Family attention(int hq, int hkv, int d, const char* suffix = "", const char* options = "") {
    return family(fmt::format("h{}x{}_d{}_causal{}", hq, hkv, d, suffix),
                  fmt::format("attention hq={} hkv={} d={} causal=1 {}", hq, hkv, d, options));
  }
  Family qsa_compress() { return family("d128", "qsa_compress"); }
  Family qsa_select(int heads = 4, int d = 128) {
    return family(fmt::format("h{}_d{}", heads, d),
                  fmt::format("qsa_select hi={} di={}", heads, d));
  }
  Family weighted_select() {
    return family("h64_d128_weighted", "qsa_select hi=64 block_size=1 topk=2048 with=weights");
  }
  Family sparse(const char* op, int hq, int hkv, const std::string& selection) {
    return family(fmt::format("h{}x{}_d256_{}", hq, hkv, selection),
                  fmt::format("{} hq={} hkv={} d=256 data={}", op, hq, hkv,
                              selection == "random" ? "normal" : selection));
  }
  Family gdn(int hk, int hv, bool decays = true) {
    return family(fmt::format("h{}x{}_d128{}", hk, hv, decays ? "" : "_g0"),
                  fmt::format("gdn hk={} hv={} k=128 with=h0,dht grad=1 data={}", hk, hv,
                              decays ? "normal" : "no_decay"));
  }

  std::vector<Configuration> suite;

 private:
  Family family(const std::string& sizes, const std::string& descriptor) {
    return {suite, backend_, dtype_ + "_" + sizes, descriptor + " dtype=" + dtype_};
  }

  std::string backend_, dtype_;
};

// Sweeps take the heads of one tensor-parallel shard, so that the longest stays under a second.
std::vector<Configuration> cuda_suite() {
  Builder add("cuda", "bf16");
  add.rows("partition", 4096).beside_copy({"lens=65536", "lens=65536 cp=2", "lens=16x4096 cp=2"});
  add.rows("roll", 4096).beside_copy({"lens=65536", "lens=16x4096"});
  for (const char* op : {"partition", "roll"})
    add.rows(op, 2048).ragged_and_sharded(16384).swept(8192);
  add.conv1d(8192).beside_copy({"lens=32768"});
  add.conv1d(8192, true).with({"lens=4096x8"});
  add.conv1d(2048).ragged_and_sharded(16384).swept(8192);
  add.rope(32, 128).beside_copy({"lens=65536", "lens=16x4096"});
  add.rope(128, 192, "_last64_adjacent", "r=64 channels=last pairs=adjacent")
      .beside_copy({"lens=16384"});
  add.rope(8, 128).ragged_and_sharded(32768).swept(32768);
  add.loss().ragged_and_sharded(32768).swept(32768);

  add.attention(32, 8, 128)
      .beside_peers({"lens=16384", "lens=4093x8", "lens=512x64"})
      .beside_peers({kOddPack, pack_with_mean(600), pack_with_mean(50)})
      .ragged_and_sharded(16384)
      .with({"lens=16384 cp=8 scheme=all_gather", "lens=16384 cp=8 scheme=all_to_all"});
  add.attention(24, 2, 256).beside_peers({"lens=8192", "lens=32768"});
  add.attention(32, 8, 64).beside_peers({"lens=16384"});
  add.attention(32, 8, 128, "_deterministic", "deterministic=1").beside_peers({"lens=16384"});
  add.attention(32, 8, 128, "_sharp", "data=sharp").beside_peers({"lens=16384"});
  add.attention(64, 8, 64, "_window128", "window_left=127").beside_peers({"lens=16384"});
  add.attention(32, 32, 192, "_dv128", "dv=128").beside_peers({"lens=8192"});
  add.attention(32, 32, 96).beside_peers({"lens=8192"});
  add.attention(32, 8, 128, "_softcap", "softcap=50").with({"lens=16384"});
  add.attention(32, 8, 128, "_sinks", "with=sinks").with({"lens=16384"});
  // These ranges hide nothing that the causal mask shows, so the work is that of the plain row.
  add.attention(32, 8, 128, "_key_range", "with=key_range data=prefix").with({"lens=16384"});
  add.attention(4, 1, 128).swept(16384);

  add.qsa_compress().beside_copy({"lens=32768"}).ragged_and_sharded(32768).swept(32768);
  add.qsa_select().beside_peers({"lens=8192", "lens=32768"}).ragged_and_sharded(32768).swept(8192);
  for (const int heads : {4, 16}) add.qsa_select(heads, 256).with({"lens=32768"});
  add.weighted_select().with({"lens=16384"});
  for (const char* selection : {"random", "correlated"}) {
    add.sparse("qsa_attention", 24, 2, selection).beside_peers({"lens=8192", "lens=32768"});
  }
  add.sparse("qsa_attention", 24, 2, "correlated").beside_peers({"lens=131072"});
  add.sparse("qsa", 24, 2, "correlated").beside_peers({"lens=8192"});
  for (const char* op : {"qsa_attention", "qsa"}) {
    add.sparse(op, 24, 2, "correlated").with({"lens=8192"}).ragged_and_sharded(8192);
    add.sparse(op, 3, 1, "correlated").swept(8192);
  }

  for (const bool decays : {true, false}) {
    add.gdn(16, 48, decays).beside_peers({"lens=32768", "lens=4096x8", kOddPack});
    add.gdn(2, 8, decays).beside_peers({"lens=32768"});
  }
  add.gdn(16, 48)
      .with({"lens=8192", "lens=8192 cp=8 scheme=state_passing"})
      .ragged_and_sharded(8192);
  add.gdn(1, 3).swept(8192);
  return add.suite;
}

std::vector<Configuration> cpu_suite() {
  Builder add("cpu", "fp32");
  add.rows("partition", 1024).beside_peers({"lens=8192 cp=2"}).ragged_and_sharded(8192).swept(2048);
  add.rows("roll", 1024).beside_peers({"lens=8192"}).ragged_and_sharded(8192).swept(2048);
  add.conv1d(1024).beside_peers({"lens=8192"}).ragged_and_sharded(8192).swept(2048);
  add.rope(8, 128).ragged_and_sharded(8192).swept(2048);
  add.loss().ragged_and_sharded(32768).swept(32768);
  add.attention(8, 2, 128).beside_peers({"lens=2048"}).ragged_and_sharded(2048);
  add.attention(1, 1, 128).swept(1024);
  add.qsa_compress().ragged_and_sharded(8192).swept(8192);
  add.qsa_select().beside_peers({"lens=4096"}).ragged_and_sharded(4096).swept(1024);
  add.sparse("qsa_attention", 3, 1, "correlated").beside_peers({"lens=3072"});
  for (const char* op : {"qsa_attention", "qsa"}) {
    add.sparse(op, 3, 1, "correlated").ragged_and_sharded(3072);
    add.sparse(op, 1, 1, "correlated").swept(512);
  }
  add.gdn(16, 48).beside_peers({"lens=128"}).ragged_and_sharded(512);
  add.gdn(1, 3).swept(1024);
  return add.suite;
}

std::vector<Configuration> reference_suite() {
  Builder add("reference", "fp32");
  add.attention(8, 2, 128).beside_peers({"lens=2048"});
  add.gdn(16, 48).beside_peers({"lens=128"});
  return add.suite;
}

}  // namespace

std::string to_string(Direction direction) {
  if (direction == Direction::forward) return "forward";
  return direction == Direction::backward ? "backward" : "forward_backward";
}

std::vector<Direction> Configuration::directions() const {
  if (!c.problem.gradients) return {Direction::forward};
  return {Direction::forward,
          backend == "reference" ? Direction::forward_backward : Direction::backward};
}

std::string Configuration::name(Direction direction) const {
  return fmt::format("{}/{}/{}/{}", c.problem.op, to_string(direction), backend, shape);
}

std::vector<Configuration> suite_of(const std::string& backend) {
  if (backend == "cuda") return cuda_suite();
  return backend == "cpu" ? cpu_suite() : reference_suite();
}

Configuration configuration_of(const std::string& backend, const std::string& descriptor) {
  const Case c = parse_case(descriptor);
  if (c.expect_refusal || c.memory != Memory::dense) {
    throw InvalidInput(
        fmt::format("'{}' cannot be timed: leave out expect= and memory=", descriptor));
  }
  return {backend, describe(c).substr(c.problem.op.size() + 1), c};
}

}  // namespace seamcheck::bench
