// What is special to an op in the matrix: its fills, its axes and its named cases.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "cases/covering.hpp"
#include "cases/matrix.hpp"
#include "cases/random.hpp"

namespace seamcheck::cases {

// One head of one row of an input, to be filled. A tensor with one trailing axis has one head.
struct Row {
  Random root;  // Of the case.
  Random own;   // Of this tensor, sequence, position and head.
  int64_t sequence = 0;
  int64_t position = 0;  // Or the block's id.
  int64_t head = 0;
  bool real = true;
  std::span<double> values;
  std::span<std::byte> bytes;  // A fill that needs exact bits writes here, and sets `is_raw`.
  bool is_raw = false;

  // The generator of another row.
  Random of(std::string_view tensor, int64_t other_position, int64_t other_head) const {
    return root.named(tensor)[sequence][other_position][other_head];
  }
  void set_normal(Random random, double scale = 1, double mean = 0) const {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = mean + scale * random[i].normal();
  }
};

using RowFill = std::function<void(Row&)>;

RowFill normal_fill(double scale = 1, double mean = 0);
// Rounds to the case's dtype, so that an implementation may cast an fp32 input without loss.
RowFill rounded_fill(const Case& c, RowFill fill);
// For an output's gradient: under data=tiny, as small as the gradients of real training.
RowFill gradient_fill(const Case& c);
// For data=large: `for_fp16` leaves the results in the range of fp16, but not sums on the way to
// them. Other types get a scale that is itself past that range.
double large_scale(const Case& c, double for_fp16);
// For data=zeros: single rows, runs of four and whole tiles of the tensor are 0.
RowFill with_zero_rows(const TensorSpec& input, RowFill fill);

// Problems with options that the op's main axes lack. They are crossed with the layouts on their
// own, so that adding some leaves every other case, and so users' lists of known failures, alone.
struct Variant {
  std::vector<CoveringAxis> axes;
  std::vector<std::string> fills;
  int problems = 10;  // In the standard tier.
};

struct Rules {
  std::vector<std::string> fills = {"normal"};  // The first is the default.
  std::vector<std::string> named_fills;         // Those of named cases alone, on no axis.
  RowFill (*fill)(const Case&, const TensorSpec& input) = [](const Case&, const TensorSpec&) {
    return normal_fill();
  };

  // Choices that change the result, as fragments of a descriptor. Repeat one to make it likelier.
  std::vector<CoveringAxis> axes;
  // Elements in the widest row of such a problem, which bounds its tokens.
  int64_t (*row_width)(const Choice&) = [](const Choice&) { return int64_t{1}; };
  bool (*allows)(const Choice&) = nullptr;
  int problems = 50;  // In the standard tier.
  std::string slim;   // Sizes at which a thousand sequences are still cheap.
  // Descriptors of the larger cases that end the standard and full tiers. May be null.
  std::vector<std::string> (*sweeps)() = nullptr;

  // Descriptors, without the op's name, of the cases that no axis gives: inputs from public
  // reports, invalid options, and real sizes. May be null.
  std::vector<std::string> (*named_cases)(Tier) = nullptr;

  std::vector<Variant> variants;
};

const Rules& rules_of(const std::string& op);

#define SEAMCHECK_OP(name) Rules name##_rules();
#include "core/ops/list.def"
#undef SEAMCHECK_OP

// Shared by dense and sparse attention.
std::vector<std::string> attention_fills();
std::vector<std::string> attention_named_fills();
RowFill attention_fill(const Case& c, const TensorSpec& input);
CoveringAxis attention_head_dims();
CoveringAxis softcaps_and_sinks();
int64_t attention_row_width(const Choice& choice);

// {"key=a", "key=b", ...}
CoveringAxis axis_of(const std::string& key, const std::vector<std::string>& values);
// The same for first, first + step and so on, up to `last`.
CoveringAxis each_of(const std::string& key, int first, int last, int step = 1);
CoveringAxis float_dtypes();
// The head ratios 1, 2, 3 and 12, over as many key heads as some number of ranks divides.
CoveringAxis head_groups(const std::string& heads, const std::string& key_heads);
// Every fragment of `a` followed by every fragment of `b`.
std::vector<std::string> crossed(const std::vector<std::string>& a,
                                 const std::vector<std::string>& b);
// Kernels are compiled once for each size, option and dtype, and a fault may live in one of them.
// Pairs of axis values do not take each past several tiles, so these cases do.
std::vector<std::string> over_several_tiles(const std::vector<std::string>& variants);
// Every way to spread a problem over ranks, under each of these schemes.
std::vector<std::string> over_all_shardings(const std::vector<std::string>& problems,
                                            const std::vector<std::string>& schemes);
// One call for each short length, since kernels are chosen by the longest sequence.
std::vector<std::string> at_each_short_length(const std::string& problem);
void append(std::vector<std::string>& list, const std::vector<std::string>& more);

}  // namespace seamcheck::cases
