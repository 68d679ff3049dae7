#include <fmt/core.h>

#include "core/error.hpp"
#include "core/files.hpp"
#include "golden/goldens.hpp"
#include "golden/manifest.hpp"
#include "harness/files/export.hpp"
#include "reference/placement.hpp"

namespace seamcheck::golden {

using namespace files;

namespace {

Tensor packed_array(const Archive& archive, const std::string& group, const Problem& problem,
                    const TensorSpec& spec) {
  const auto found = archive.arrays.find(group + spec.name);
  const Shape whole = problem.whole_shape(spec);
  const Shape shape = group == "limits/" ? limit_shape(spec, whole) : whole;
  if (found == archive.arrays.end() || found->second.shape() != shape) {
    throw InvalidInput(
        fmt::format("there is no /{}{} of shape {}", group, spec.name, to_string(shape)));
  }
  const Tensor& tensor = found->second;
  return spec.has_tokens() ? reference::Placement(problem, spec).pack(tensor) : tensor;
}

Golden load_golden(const std::filesystem::path& file, const ManifestEntry& entry) {
  if (checksum(read_file(file)) != entry.checksum) throw InvalidInput("its checksum is wrong");
  const Archive archive = read_archive(file);
  Golden golden{.file = file, .c = parse_case(entry.descriptor)};
  const Problem& problem = golden.c.problem;
  for (const TensorSpec* spec : problem.inputs()) {
    golden.inputs[spec->name] =
        packed_array(archive, "inputs/", problem, *spec).converted(problem.dtype_of(*spec));
  }
  for (const TensorSpec* spec : problem.outputs()) {
    if (spec->comparison == Comparison::rank_sum) continue;
    reference::Expected& expected = golden.results[spec->name];
    expected.value = packed_array(archive, "expected/", problem, *spec);
    if (spec->comparison == Comparison::exact) {
      expected.value = expected.value.converted(problem.dtype_of(*spec));
    } else {
      expected.limit = packed_array(archive, "limits/", problem, *spec);
    }
    if (spec->comparison == Comparison::selection) {
      expected.judge_selection =
          reference::evaluate(problem, golden.inputs).at(spec->name).judge_selection;
    }
  }
  return golden;
}

}  // namespace

std::vector<Golden> load_goldens(const std::filesystem::path& folder) {
  std::vector<Golden> goldens;
  for (const auto& [name, entry] : read_manifest(folder)) {
    try {
      goldens.push_back(load_golden(current_path(folder, name), entry));
    } catch (const InvalidInput& error) {
      throw InvalidInput(fmt::format("{}: {}; `seamcheck golden regen` writes it again",
                                     (folder / name).string(), error.what()));
    }
  }
  return goldens;
}

}  // namespace seamcheck::golden
