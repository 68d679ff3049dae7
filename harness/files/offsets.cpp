#include "harness/files/offsets.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "core/error.hpp"
#include "harness/files/values.hpp"

namespace seamcheck::files {
namespace {

using Integers = std::vector<int64_t>;

std::optional<Integers> read_integers(const Settings& settings, const std::string& name) {
  const std::optional<Attribute> value = settings.get(name);
  if (!value) return std::nullopt;
  const auto refuse = [&](int64_t /*index*/) {
    throw InvalidInput(fmt::format("{} must be a list of integers from 0 to {}", name, kMaxRows));
  };
  if (value->numbers.size() == 0) refuse(0);
  const Tensor tensor = convert_exactly(value->numbers, DType::int64, refuse);
  const std::span<const int64_t> integers = tensor.as<int64_t>();
  if (std::ranges::min(integers) < 0 || std::ranges::max(integers) > kMaxRows) refuse(0);
  return Integers(integers.begin(), integers.end());
}

int64_t total(const Integers& values) {
  return std::accumulate(values.begin(), values.end(), int64_t{0});
}

std::optional<Integers> read_offsets_as_lengths(const Settings& settings, const std::string& name) {
  const std::optional<Integers> offsets = read_integers(settings, name);
  if (!offsets) return std::nullopt;
  if (offsets->front() != 0) {
    throw InvalidInput(fmt::format(
        "{} starts at {}, so it seems to hold lengths; it takes offsets, the running sums of the "
        "lengths from 0, as [0, 7, 18] for lengths 7 and 11",
        name, offsets->front()));
  }
  return lengths_of(name, *offsets);
}

// Keys without lengths of their own have the queries'.
std::string suffix_of(const Settings& settings, Axis axis, Format format) {
  if (axis != Axis::key) return "";
  const bool has_offsets = settings.has("cu_seqlens_k") || settings.has("cu_seqlens_k_padded");
  return settings.has("seqlens_k") || (format == Format::thd && has_offsets) ? "_k" : "";
}

Layout read_pack(const Settings& settings, Axis axis) {
  const std::string suffix = suffix_of(settings, axis, Format::thd);
  const std::string name = "cu_seqlens" + suffix;
  const auto lengths = read_offsets_as_lengths(settings, name);
  const auto listed = read_integers(settings, "seqlens" + suffix);
  if (lengths && listed && lengths != listed) {
    throw InvalidInput(fmt::format("seqlens{} disagrees with {}; keep one", suffix, name));
  }
  Layout layout{.format = Format::thd};
  if (lengths) {
    layout.lengths = *lengths;
  } else if (listed) {
    layout.lengths = *listed;
  } else {
    throw InvalidInput(fmt::format(
        "format thd needs /{}, the running sums of the sequences' lengths from 0", name));
  }
  layout.padded = read_offsets_as_lengths(settings, name + "_padded").value_or(layout.lengths);
  if (layout.padded.size() != layout.lengths.size()) {
    throw InvalidInput(fmt::format("{0} has {1} sequences, but {0}_padded has {2}", name,
                                   layout.lengths.size(), layout.padded.size()));
  }
  return layout;
}

Layout read_thd(Contents& contents, const Problem& problem, Axis axis, const TokenAxes& axes) {
  Layout layout = read_pack(contents.settings, axis);
  const int64_t addressed = total(layout.padded);
  if (axes.length < addressed) {
    const bool may_be_shard = axes.length * problem.sharding.ranks() >= addressed;
    if (!may_be_shard && axes.length * 2 > addressed) validate(layout, problem.sharding);
    throw InvalidInput(fmt::format(
        "the offsets address {} rows, but {} gives {}{}", addressed, axes.witness, axes.length,
        may_be_shard ? "; a shard belongs under /rank<r>, and offsets are global" : ""));
  }
  layout.tail = axes.length - addressed;
  if (layout.tail > 0 && axis == Axis::query) {
    contents.notes.push_back(
        fmt::format("the {} rows past the last offset were taken as padding", layout.tail));
  }
  return layout;
}

Layout read_batch(Contents& contents, const Problem& problem, Axis axis, const TokenAxes& axes) {
  const Format format = problem.layout.format;
  Layout layout{.format = format, .padded = Integers(axes.batch, axes.length)};
  const std::string name = "seqlens" + suffix_of(contents.settings, axis, format);
  const bool has_other_length = axis == Axis::key && axes.length != problem.layout.axis_length();
  layout.lengths = name == "seqlens" && has_other_length
                       ? layout.padded
                       : read_integers(contents.settings, name).value_or(layout.padded);
  if (layout.sequences() != axes.batch) {
    throw InvalidInput(fmt::format(
        "{} has {} entries, but under {} {} has a batch of {}; it takes one length for each "
        "sequence, not offsets",
        name, layout.sequences(), to_string(format), axes.witness, axes.batch));
  }
  if (axis == Axis::query && contents.settings.has("cu_seqlens")) {
    contents.notes.push_back(fmt::format("offsets are ignored under {}", to_string(format)));
  }
  return layout;
}

}  // namespace

int64_t addressed_rows(const Settings& settings, Axis axis) {
  return total(read_pack(settings, axis).padded);
}

Layout read_layout(Contents& contents, const Problem& problem, Axis axis, const TokenAxes& axes) {
  if (axes.batch > kMaxSequences || element_count({axes.batch, axes.length}) > kMaxRows) {
    throw InvalidInput(fmt::format("{} is past the limits of {} sequences and {} rows",
                                   axes.witness, kMaxSequences, kMaxRows));
  }
  return problem.layout.format == Format::thd ? read_thd(contents, problem, axis, axes)
                                              : read_batch(contents, problem, axis, axes);
}

}  // namespace seamcheck::files
