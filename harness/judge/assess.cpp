#include "harness/judge/assess.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

namespace seamcheck::judge {
namespace {

Site site_of(const Observation& observation, const Geometry& geometry, const OutputErrors& errors,
             const OutputErrors::Worst& worst) {
  const TensorSpec& spec = *errors.spec;
  const RowOrigin origin = geometry.origin(spec, worst.row);
  const bool own_rank = spec.is_sharded() || spec.axis == Axis::rank;
  const bool has_copies = observation.outputs.at(spec.name).size() > 1;
  return {.sequence = origin.sequence,
          .position = spec.axis == Axis::block
                          ? origin.position / observation.problem.integer("block_size")
                          : origin.position,
          .rank = own_rank ? origin.rank : (has_copies ? static_cast<int64_t>(worst.copy) : -1),
          .row = own_rank ? origin.local_row : worst.row,
          .head = errors.shape.has_heads ? worst.element / errors.shape.width : -1,
          .channel = errors.shape.width > 1 && worst.element >= 0
                         ? worst.element % errors.shape.width
                         : -1,
          .got = worst.got,
          .expected = worst.expected,
          .limit = worst.limit};
}

std::string in_words(const Problem& problem, const TensorSpec& spec, const Site& site, bool real) {
  std::vector<std::string> parts;
  const auto add = [&](const char* label, int64_t number) {
    if (number >= 0) parts.push_back(fmt::format("{} {}", label, number));
  };
  if (site.sequence == problem.layout.sequences()) {
    parts.emplace_back("the tail");
  } else {
    add("sequence", site.sequence);
  }
  add(spec.axis == Axis::block ? "block" : "position", site.position);
  if (!real) parts.back() += " (padding)";
  add("rank", site.rank);
  if (spec.has_tokens() || spec.axis == Axis::shared) add("row", site.row);
  add("head", site.head);
  add("channel", site.channel);
  return fmt::format("{} at {}", spec.name, fmt::join(parts, ", "));
}

// The first element of output padding for which `is_wrong` holds.
template <class Predicate>
std::optional<OutputErrors::Worst> find_in_padding(const Observation& observation,
                                                   const Geometry& geometry,
                                                   const OutputErrors& errors, Predicate is_wrong) {
  const Tensor& got = observation.outputs.at(errors.spec->name)[0];
  const int64_t size = errors.shape.row_size();
  std::vector<double> values(size);
  for (int64_t row = 0; row < errors.shape.rows; ++row) {
    if (geometry.origin(*errors.spec, row).packed >= 0) continue;
    load(got.dtype(), got.data() + row * size * size_of(got.dtype()), size, values.data());
    const auto wrong = std::find_if(values.begin(), values.end(), is_wrong);
    if (wrong == values.end()) continue;
    return {{.row = row,
             .element = wrong - values.begin(),
             .got = *wrong,
             .expected = errors.spec->padding}};
  }
  return std::nullopt;
}

void assess_padding(const Observation& observation, const Geometry& geometry,
                    const OutputErrors& errors, Verdict& verdict) {
  const TensorSpec& spec = *errors.spec;
  if (observation.promises.zero_padding) {
    const auto wrong = find_in_padding(observation, geometry, errors,
                                       [&](double value) { return value != spec.padding; });
    if (!wrong) return;
    const Site site = site_of(observation, geometry, errors, *wrong);
    add_finding(verdict, {Check::output_padding, spec.name,
                          fmt::format("{}: got {:.6g}, but {} was promised in padding",
                                      in_words(observation.problem, spec, site, false), site.got,
                                      spec.padding),
                          site});
  } else if (spec.is_gradient() && find_in_padding(observation, geometry, errors,
                                                   [](double x) { return !std::isfinite(x); })) {
    verdict.warnings.push_back(fmt::format(
        "the padding of {} is not finite; the next layer's weight gradient may sum over it",
        spec.name));
  }
}

}  // namespace

Verdict blank_verdict(const Problem& problem) {
  return {.op = problem.op,
          .format = to_string(problem.layout.format),
          .dtype = to_string(problem.dtype),
          .cp = problem.sharding.cp};
}

void add_finding(Verdict& verdict, Finding finding) {
  if (verdict.findings.empty()) verdict.reason = finding.message;
  verdict.status = Status::fail;
  verdict.findings.push_back(std::move(finding));
}

Finding worst_of(const Observation& observation, const Geometry& geometry,
                 const OutputErrors& errors) {
  const OutputErrors::Worst& worst = errors.worst;
  const Site site = site_of(observation, geometry, errors, worst);
  const std::string numbers = !worst.detail.empty()
                                  ? worst.detail
                                  : fmt::format("got {:.9g}, expected {:.9g}, limit {:.3g}",
                                                site.got, site.expected, site.limit);
  const std::string times =
      std::isfinite(worst.ratio) ? fmt::format("{:.3g} times the limit; ", worst.ratio) : "";
  const bool real = geometry.origin(*errors.spec, worst.row).real;
  return {Check::value, errors.spec->name,
          fmt::format("{}: {} ({}{} of {} rows wrong)",
                      in_words(observation.problem, *errors.spec, site, real), numbers, times,
                      errors.wrong_rows.size(), errors.judged_rows),
          site};
}

void assess(const Observation& observation, const Geometry& geometry,
            const std::vector<OutputErrors>& errors, Verdict& verdict) {
  for (const TensorSpec* spec : observation.problem.outputs()) {
    if (!observation.outputs.contains(spec->name)) verdict.absent.push_back(spec->name);
  }
  for (const OutputErrors& output : errors) {
    const std::string& name = output.spec->name;
    verdict.ratios[name] = output.worst.ratio;
    verdict.has_evidence |= output.judged_rows > 0 && !output.zeros_would_pass;
    if (output.failed()) {
      add_finding(verdict, worst_of(observation, geometry, output));
      if (!verdict.heat_map) verdict.heat_map = heat_map_of(geometry, output);
    } else if (output.zeros_would_pass && output.judged_rows > 0) {
      verdict.warnings.push_back(fmt::format("{} {}", name, kProvesLittle));
    }
    if (output.flipped_infinity) {
      verdict.warnings.push_back(fmt::format(
          "{} is +inf where a row sees no key; merging partial results needs -inf", name));
    }
  }
  for (const OutputErrors& output : errors) {
    if (output.spec->has_tokens()) assess_padding(observation, geometry, output, verdict);
  }
}

}  // namespace seamcheck::judge
