// How the judge reaches a backend: plain data in, plain data out, and tensors in one arena.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "core/features.hpp"
#include "core/problem.hpp"

namespace seamcheck {

// A tensor in the arena. The slots of fused tensors interleave.
struct Slot {
  std::string name;
  DType dtype = DType::fp32;
  Shape shape;
  Shape strides;       // In elements.
  int64_t offset = 0;  // In bytes from the arena's start.
  bool is_output = false;
};

// The bytes [begin, end) hold one rank's tensors and their guard bands. An executor that copies
// them elsewhere brings all of them back. `begin` is a multiple of 256.
struct RankJob {
  int64_t begin = 0;
  int64_t end = 0;
  std::vector<Slot> slots;
};

struct Job {
  Problem problem;  // May be invalid, and its shards then unequal.
  std::vector<RankJob> ranks;
  uint8_t workspace_fill = 0xFF;  // Every byte of the workspace starts as this.
  bool expect_refusal = false;    // For executors that cannot tell a refusal from a failure.
};

struct Outcome {
  enum class Kind { ok, unsupported, refused, error };

  Kind kind = Kind::ok;
  std::string message;             // Names the rank, where one is to blame.
  std::set<std::string> skipped;   // Outputs that the backend does not produce.
  bool workspace_overrun = false;  // A guard band round the workspace changed.
};

struct BackendInfo {
  std::string name;    // "cpu", "cuda", a plug-in's name.
  std::string device;  // The card or the processor, in words.
  uint32_t flags = 0;  // Of SeamcheckFlag.
  int max_ranks = kMaxRanks;
  Features features = first_features();
  // For some keys of a descriptor, the only values that it serves. Fitting takes its own from them.
  std::map<std::string, std::vector<std::string>> choices;
  double timeout_seconds = 60;  // For one small case, unless the user says otherwise.
};

// Used from one thread at a time. A crash or a hang of the backend is an `error`, and the next
// call works again.
class Executor {
 public:
  virtual ~Executor() = default;

  virtual const BackendInfo& info() const = 0;

  // Asks without running: the arena is not touched.
  virtual Outcome supports(const Job& job) = 0;

  // At least `bytes` bytes, aligned to 256, of unspecified content. Valid until the next arena().
  virtual std::span<std::byte> arena(std::size_t bytes) = 0;

  // Runs every rank on the arena.
  virtual Outcome run(const Job& job) = 0;
};

// Starts an executor that may keep `threads` cores busy. Throws InvalidInput if the backend is
// missing or cannot start.
using ExecutorFactory = std::function<std::unique_ptr<Executor>(int threads)>;

}  // namespace seamcheck
