#include "harness/files/export.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "cases/fill.hpp"
#include "core/features.hpp"
#include "core/files.hpp"
#include "reference/placement.hpp"
#include "reference/reference.hpp"

namespace seamcheck::files {
namespace {

using reference::Placement;

Tensor integer_tensor(const std::vector<int64_t>& values) {
  Tensor tensor(DType::int64, {static_cast<int64_t>(values.size())});
  std::ranges::copy(values, tensor.as<int64_t>().begin());
  return tensor;
}

Attribute attribute_of(const Value& value) {
  if (const auto* integer = std::get_if<int64_t>(&value)) return integer_attribute(*integer);
  if (const auto* real = std::get_if<double>(&value)) return real_attribute(*real);
  return text_attribute(to_string(value));
}

const char* name_of(Comparison comparison) {
  switch (comparison) {
    case Comparison::element:
      return "element";
    case Comparison::row_rms:
      return "row_rms";
    case Comparison::selection:
      return "selection";
    default:
      return "exact";
  }
}

void add_layout(const Layout& layout, const std::string& suffix, Archive& archive) {
  if (layout.format == Format::thd) {
    archive.arrays["cu_seqlens" + suffix] = integer_tensor(offsets_of(layout.lengths));
    archive.arrays["cu_seqlens" + suffix + "_padded"] = integer_tensor(offsets_of(layout.padded));
  } else {
    archive.arrays["seqlens" + suffix] = integer_tensor(layout.lengths);
  }
}

void add_problem(const Problem& problem, Archive& archive) {
  archive.attributes = {{"seamcheck_format", integer_attribute(kFormat)},
                        {"op", text_attribute(problem.op)},
                        {"format", text_attribute(to_string(problem.layout.format))},
                        {"dtype", text_attribute(to_string(problem.dtype))},
                        {"cp", integer_attribute(problem.sharding.cp)},
                        {"sp", integer_attribute(problem.sharding.sp)},
                        {"partition", text_attribute(to_string(problem.sharding.partition))}};
  for (const ParameterSpec& spec : problem.signature().parameters) {
    if (spec.kind == ParameterSpec::Kind::size) continue;
    // A case that needs no later option is written as the first release wrote it.
    const bool is_later = first_features().contains(problem.op) &&
                          !knows_parameter(first_features(), problem.signature(), spec);
    if (is_later && problem.value(spec.name) == spec.default_for(problem)) continue;
    archive.attributes[spec.name] = attribute_of(problem.value(spec.name));
  }
  if (!problem.ignored_offsets.empty()) {
    archive.arrays["cu_seqlens"] = integer_tensor(problem.ignored_offsets);
  }
  add_layout(problem.layout, "", archive);
  if (problem.key_layout) add_layout(*problem.key_layout, "_k", archive);
}

Tensor unpacked(const Problem& problem, const TensorSpec& spec, const Tensor& packed,
                double padding) {
  return spec.has_tokens() ? Placement(problem, spec).unpack(packed, padding) : packed;
}

void add_expected(const Problem& problem, const Promises& promises, const TensorMap& packed,
                  Archive& archive) {
  for (const auto& [name, expected] :
       reference::evaluate(problem, packed, std::nullopt, promises)) {
    const TensorSpec& spec = *problem.signature().output(name);
    archive.arrays["expected/" + name] = unpacked(problem, spec, expected.value, spec.padding);
    archive.array_attributes["expected/" + name]["comparison"] =
        text_attribute(name_of(spec.comparison));
    if (spec.comparison == Comparison::exact) continue;
    Tensor limit = expected.limit.clone().reshaped(limit_shape(spec, expected.value.shape()));
    const double factor = reference::limit_factor(problem, promises, spec);
    for (double& value : limit.as<double>()) value *= factor;
    archive.arrays["limits/" + name] =
        unpacked(problem, spec, limit, std::numeric_limits<double>::infinity());
  }
}

void add_promises(const Promises& promises, Archive& archive) {
  archive.attributes["zero_padding"] = integer_attribute(promises.zero_padding ? 1 : 0);
  archive.attributes["accumulate"] = text_attribute(to_string(promises.accumulate));
  for (const auto& [name, dtype] : {std::pair{"score_dtype", promises.score_dtype},
                                    {"state_dtype", promises.state_dtype},
                                    {"sum_dtype", promises.sum_dtype}}) {
    if (dtype != DType::fp32) archive.attributes[name] = text_attribute(to_string(dtype));
  }
}

void add_observed(const Observation& observed, Archive& archive) {
  add_promises(observed.promises, archive);
  for (const auto& [name, copies] : observed.outputs) {
    for (std::size_t rank = 0; rank < copies.size(); ++rank) {
      const std::string group = copies.size() == 1 ? "" : fmt::format("rank{}/", rank);
      archive.arrays[fmt::format("{}outputs/{}", group, name)] = copies[rank];
    }
  }
}

}  // namespace

Shape limit_shape(const TensorSpec& output, Shape value_shape) {
  if (output.comparison != Comparison::element) value_shape.pop_back();
  return value_shape;
}

Archive export_case(const Case& c, const Observation* observed) {
  const Problem& problem = c.problem;
  validate(problem);
  check_memory(problem);
  const TensorMap packed = make_inputs(c);
  validate_values(problem, packed);

  Archive archive;
  add_problem(problem, archive);
  archive.attributes["descriptor"] = text_attribute(describe(c));
  for (const TensorSpec* spec : problem.inputs()) {
    archive.arrays["inputs/" + spec->name] =
        unpacked(problem, *spec, packed.at(spec->name), poison_value(c, *spec));
  }
  if (c.sample == 0) {
    add_expected(problem, observed != nullptr ? observed->promises : Promises{}, packed, archive);
  }
  if (observed != nullptr) add_observed(*observed, archive);
  return archive;
}

Archive export_expected(const Observation& call) {
  Archive archive;
  add_expected(call.problem, call.promises, reference::pack(call.problem, call.inputs), archive);
  return archive;
}

Archive export_settings(const Observation& call) {
  const Problem& problem = call.problem;
  Archive archive;
  add_problem(problem, archive);
  add_promises(call.promises, archive);
  for (const ParameterSpec& spec : problem.signature().parameters) {
    if (!problem.parameters.contains(spec.name)) archive.attributes.erase(spec.name);
  }
  if (problem.layout.lengths == problem.layout.padded) archive.arrays.erase("seqlens");
  if (problem.keys().lengths == problem.keys().padded) archive.arrays.erase("seqlens_k");
  return archive;
}

void write_case(const std::filesystem::path& path, const Case& c, const Observation* observed) {
  write_file_atomically(path, serialize(export_case(c, observed)));
}

std::string file_name_of(const Case& c) {
  return fmt::format("{}-{}-cp{}-{}.h5", c.problem.op, to_string(c.problem.layout.format),
                     c.problem.sharding.cp, checksum(describe(c)));
}

}  // namespace seamcheck::files
