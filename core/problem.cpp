#include "core/problem.hpp"

#include <fmt/core.h>

#include "core/error.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

const ParameterSpec& parameter_of(const Signature& signature, const std::string& name) {
  if (const ParameterSpec* spec = signature.parameter(name)) return *spec;
  refuse_unmodelled_option(name);
  std::vector<std::string> known;
  for (const ParameterSpec& spec : signature.parameters) known.push_back(spec.name);
  throw InvalidInput(
      fmt::format("{} has no option '{}'. {}", signature.name, name, suggestion(name, known)));
}

bool is_present(const Problem& problem, const TensorSpec& spec) {
  return (!spec.optional || problem.extras.contains(spec.name)) &&
         (!spec.is_gradient() || problem.gradients);
}

Shape leading_axes(const Problem& problem, const TensorSpec& spec, int ranks) {
  const Layout& layout = problem.layout_of(spec);
  switch (spec.axis) {
    case Axis::shared:
      return {};
    case Axis::sequence:
      return {layout.sequences()};
    case Axis::rank:
      return {problem.sharding.ranks() / ranks};
    case Axis::block: {
      const int64_t block_size = problem.integer("block_size");
      int64_t blocks = 0;
      for (const int64_t length : layout.lengths) blocks += length / block_size;
      return {blocks};
    }
    default: {
      const int64_t tokens = layout.axis_length() / (spec.whole ? 1 : ranks);
      if (layout.format == Format::thd) return {tokens};
      return layout.format == Format::bshd ? Shape{layout.batch(), tokens}
                                           : Shape{tokens, layout.batch()};
    }
  }
}

Shape joined(Shape leading, const Shape& trailing) {
  leading.insert(leading.end(), trailing.begin(), trailing.end());
  return leading;
}

}  // namespace

Value Problem::value(const std::string& name) const {
  if (const auto given = parameters.find(name); given != parameters.end()) return given->second;
  return parameter_of(signature(), name).default_for(*this);
}

int64_t Problem::integer(const std::string& name) const {
  const Value held = value(name);
  if (const auto* integer = std::get_if<int64_t>(&held)) return *integer;
  return parse_integer(name, to_string(held));
}

double Problem::real(const std::string& name) const {
  const Value held = value(name);
  if (const auto* real = std::get_if<double>(&held)) return *real;
  return static_cast<double>(integer(name));
}

std::string Problem::word(const std::string& name) const { return to_string(value(name)); }

void Problem::set(const std::string& name, std::string_view text) {
  parameters[name] = parameter_of(signature(), name).parse(text);
}

std::vector<const TensorSpec*> Problem::inputs() const {
  std::vector<const TensorSpec*> present;
  for (const TensorSpec& spec : signature().inputs) {
    if (is_present(*this, spec)) present.push_back(&spec);
  }
  return present;
}

std::vector<const TensorSpec*> Problem::outputs() const {
  std::vector<const TensorSpec*> present;
  for (const TensorSpec& spec : signature().outputs) {
    if (spec.is_gradient() && !is_present(*this, *signature().input(spec.gradient_of))) continue;
    if (is_present(*this, spec)) present.push_back(&spec);
  }
  return present;
}

DType Problem::dtype_of(const TensorSpec& spec) const {
  if (spec.storage == Storage::data) return dtype;
  if (spec.storage == Storage::index) return DType::int32;
  if (spec.storage == Storage::total && !is_float(dtype)) return DType::int64;
  return dtype == DType::fp64 ? DType::fp64 : DType::fp32;
}

std::vector<std::string> Problem::dims_of(const TensorSpec& spec) const {
  const auto& [name, when] = spec.optional_dim;
  const std::size_t sign = when.find('=');
  const bool has_it = sign == std::string::npos
                          ? extras.contains(when)
                          : word(when.substr(0, sign)) == when.substr(sign + 1);
  std::vector<std::string> dims = spec.dims;
  if (has_it) dims.push_back(name);
  return dims;
}

Shape Problem::row_shape(const TensorSpec& spec) const {
  Shape shape;
  for (const std::string& text : dims_of(spec)) {
    const Dim dim(text);
    shape.push_back((dim.parameter.empty() ? 0 : integer(dim.parameter) / dim.divisor) +
                    dim.offset);
  }
  return shape;
}

Shape Problem::whole_shape(const TensorSpec& spec) const {
  return joined(leading_axes(*this, spec, 1), row_shape(spec));
}

Shape Problem::shard_shape(const TensorSpec& spec) const {
  return joined(leading_axes(*this, spec, sharding.ranks()), row_shape(spec));
}

}  // namespace seamcheck
