// Reading goes from cheap to dear: names, then options, then shapes, and only then values.
#include <fmt/core.h>

#include <algorithm>
#include <cstring>

#include "core/error.hpp"
#include "core/text.hpp"
#include "harness/files/case_file.hpp"
#include "harness/files/options.hpp"
#include "harness/files/shapes.hpp"
#include "harness/files/values.hpp"
#include "reference/placement.hpp"

namespace seamcheck::files {
namespace {

using reference::Placement;

Tensor read_as(const StoredArray& array, const Shape& shape, DType dtype) {
  const Tensor tensor = read_array(array);
  if (array.is_16_bit_integer && is_float(dtype) && looks_like_bit_patterns(tensor)) {
    throw InvalidInput(fmt::format(
        "/{} holds 16-bit integers that look like raw bit patterns; store the values as float32, "
        "as in t.float().cpu()",
        array.path));
  }
  return tensor.reshaped(shape);
}

Tensor concatenate(const std::vector<Tensor>& parts) {
  Tensor whole(parts[0].dtype(), {static_cast<int64_t>(parts.size())});
  for (std::size_t i = 0; i < parts.size(); ++i) {
    std::memcpy(whole.data() + i * parts[i].bytes(), parts[i].data(), parts[i].bytes());
  }
  return whole;
}

// The whole tensor in the type that stores it: once if it was sharded, else each copy given.
std::vector<Tensor> read_copies(const Problem& problem, const TensorSpec& spec,
                                const StoredTensor& stored) {
  const DType dtype = problem.dtype_of(spec);
  std::vector<Tensor> parts;
  parts.reserve(stored.whole.size() + stored.by_rank.size());
  for (const StoredArray& array : stored.whole) {
    parts.push_back(read_as(array, problem.whole_shape(spec), dtype));
  }
  const Shape shard_shape = problem.shard_shape(spec);
  for (const auto& [rank, arrays] : stored.by_rank) {
    for (const StoredArray& array : arrays) parts.push_back(read_as(array, shard_shape, dtype));
  }
  if (stored.by_rank.empty() || (!spec.is_sharded() && spec.axis != Axis::rank)) return parts;

  DType common = parts[0].dtype();
  for (const Tensor& part : parts) common = common_dtype(common, part.dtype());
  for (Tensor& part : parts) part = convert_exactly(part, common, [](int64_t /*index*/) {});
  return {spec.axis == Axis::rank ? concatenate(parts) : Placement(problem, spec).gather(parts)};
}

bool all_agree(const std::vector<Tensor>& copies) {
  return std::all_of(copies.begin() + 1, copies.end(),
                     [&](const Tensor& copy) { return same_values(copy, copies[0]); });
}

Tensor read_input(const Problem& problem, const TensorSpec& spec, const StoredTensor& stored) {
  const std::vector<Tensor> copies = read_copies(problem, spec, stored);
  if (!all_agree(copies)) {
    throw InvalidInput(fmt::format(
        "the copies of the input {} differ, though every rank has all of it; if they come from "
        "different calls or tensor-parallel peers, give each a dump_id of its own",
        spec.name));
  }
  const Tensor& given = copies[0];
  const DType dtype = problem.dtype_of(spec);
  const int64_t row_size = element_count(problem.row_shape(spec));
  std::optional<Placement> placement;
  return convert_exactly(given, dtype, [&](int64_t index) {
    std::string where = fmt::format("element {}", index);
    if (spec.has_tokens()) {
      if (!placement) placement.emplace(problem, spec);
      const reference::RowOrigin& origin = placement->origins()[index / row_size];
      if (!origin.real) return;  // Padding may hold anything.
      where = fmt::format("position {} of sequence {}", origin.position, origin.sequence);
    }
    throw InvalidInput(fmt::format(
        "the input {} is {} at {}, which {} cannot hold; store the very tensor that the "
        "implementation received, after any cast, or correct the attribute dtype",
        spec.name, given.get(index), where, to_string(dtype)));
  });
}

std::vector<Tensor> read_output(const Problem& problem, const TensorSpec& spec,
                                const StoredTensor& stored, std::vector<std::string>& notes) {
  std::vector<Tensor> copies = read_copies(problem, spec, stored);
  const auto count = static_cast<int>(copies.size());
  if (count > 1 && (spec.is_sharded() || spec.axis == Axis::rank)) {
    if (!all_agree(copies)) {
      throw InvalidInput(fmt::format(
          "the files hold different /{}; a rank's own part belongs under /rank<r>/outputs",
          stored.first().path));
    }
    copies.resize(1);
  } else if (count > 1 && count != problem.sharding.ranks()) {
    notes.push_back(fmt::format("{} has {} copies for {} ranks, which are numbered as they came",
                                spec.name, count, problem.sharding.ranks()));
  }
  const DType dtype = problem.dtype_of(spec);
  const bool keeps_type = !is_float(dtype) || spec.comparison == Comparison::exact;
  int64_t lost = 0;
  for (Tensor& copy : copies) {
    const DType judged = keeps_type ? dtype : common_dtype(dtype, copy.dtype());
    copy = convert_exactly(copy, judged, [&](int64_t /*index*/) { ++lost; });
  }
  if (lost > 0) {
    notes.push_back(fmt::format("{} has {} value(s) that {} cannot hold; they count as wrong",
                                spec.name, lost, to_string(dtype)));
  }
  return copies;
}

// Turns the ranks' shares of a loss, and gradients that the trainer will still divide, into ours.
void undo_loss_conventions(const Settings& settings, Observation& observation) {
  const auto says = [&](const std::string& name, const std::vector<std::string>& choices) {
    return parse_choice(name, settings.text(name).value_or(choices[0]), choices) == 1;
  };
  const int ranks = observation.problem.sharding.ranks();
  auto& outputs = observation.outputs;
  if (says("loss", {"total", "share"}) && outputs.contains("loss")) {
    if (std::ssize(outputs["loss"]) != ranks) {
      throw InvalidInput(
          fmt::format("under loss=share, each of the {} ranks must give its "
                      "/rank<r>/outputs/loss",
                      ranks));
    }
    double total = 0;
    for (const Tensor& share : outputs["loss"]) total += share.get(0);
    outputs["loss"] = {Tensor(DType::fp64, {1}, {total})};
  }
  if (says("gradients", {"summed", "averaged"}) && outputs.contains("dx")) {
    Tensor& dx = outputs["dx"][0] = outputs["dx"][0].converted(DType::fp64).clone();
    for (double& value : dx.as<double>()) value /= ranks;
  }
}

CaseFile read_contents(Contents contents, bool needs_output) {
  Observation observation{.problem = read_options(contents)};
  Problem& problem = observation.problem;
  observation.promises = read_promises(contents.settings, problem.dtype);
  choose_tensors(contents, problem);
  if (needs_output && contents.outputs.empty()) {
    throw InvalidInput(fmt::format(
        "there is no output to judge; add one, such as /outputs/{0} or /rank<r>/outputs/{0}",
        problem.signature().outputs.front().name));
  }
  infer_shapes(contents, problem);

  for (const TensorSpec* spec : problem.inputs()) {
    const auto stored = contents.inputs.find(spec->name);
    observation.inputs[spec->name] =
        stored == contents.inputs.end()
            ? Tensor(problem.dtype_of(*spec), problem.whole_shape(*spec))
            : read_input(problem, *spec, stored->second);
  }
  validate_values(problem, reference::pack(problem, observation.inputs));
  for (const auto& [name, stored] : contents.outputs) {
    observation.outputs[name] =
        read_output(problem, *problem.signature().output(name), stored, contents.notes);
  }
  if (problem.op == "loss") undo_loss_conventions(contents.settings, observation);
  const std::optional<std::string> stated = contents.settings.text("padding_rows");
  const int64_t padding = problem.layout.rows() - problem.layout.tokens();
  if (stated && parse_integer("padding_rows", *stated) != padding) {
    throw InvalidInput(fmt::format("padding_rows is {}, but the offsets leave {} rows as padding",
                                   *stated, padding));
  }
  return {.observation = std::move(observation),
          .origin = contents.settings.first_text("origin"),
          .descriptor = contents.settings.first_text("descriptor"),
          .notes = std::move(contents.notes),
          .padding_is_stated = stated || contents.settings.has("descriptor")};
}

}  // namespace

CaseFile read_dump(const Dump& dump) {
  if (needs_converting(dump.files.at(0))) {
    throw InvalidInput("this is no case file; `seamcheck convert` makes one of it");
  }
  return read_contents(list_contents(dump), true);
}

CaseFile read_call(const Archive& call) { return read_contents(list_contents(call), false); }

}  // namespace seamcheck::files
