// Mutating an HDF5 file would try the HDF5 library, and seldom get past its checksums. So an input
// lists what a file holds, one entry a line:
//
//   op=roll                      a string attribute
//   @cp int64 - 2                a numeric attribute: type, shape (- for a scalar) and values
//   inputs/x fp32 4x2 1 2 3      a dataset, whose values repeat until it is full
#include "harness/files/case_file.hpp"

#include <algorithm>

#include "core/error.hpp"
#include "core/text.hpp"
#include "reference/placement.hpp"
#include "reference/reference.hpp"
#include "tests/fuzz/targets.hpp"

namespace seamcheck::fuzz {
namespace {

constexpr int64_t kMostElements = 1024;

Tensor tensor_from(const std::vector<std::string>& words) {
  Shape shape;
  for (const std::string& extent : split(words[2], "x-")) {
    shape.push_back(parse_integer("an extent", extent));
  }
  if (element_count(shape) > kMostElements) throw InvalidInput("too slow to fuzz");
  std::vector<double> values;
  for (std::size_t i = 3; i < words.size(); ++i) values.push_back(parse_real("a value", words[i]));
  Tensor tensor(parse_dtype(words[1]), shape);
  for (int64_t i = 0; i < tensor.size() && !values.empty(); ++i) {
    tensor.set(i, values[i % values.size()]);
  }
  return tensor;
}

files::Archive archive_from(std::string_view input) {
  files::Archive archive;
  for (const std::string& line : split(input, "\n")) {
    const std::vector<std::string> words = split(line, " ");
    if (const std::size_t equals = line.find('='); equals != std::string::npos) {
      archive.attributes[line.substr(0, equals)] = files::text_attribute(line.substr(equals + 1));
    } else if (words.size() >= 3 && words[0][0] == '@') {
      archive.attributes[words[0].substr(1)] = {.numbers = tensor_from(words)};
    } else if (words.size() >= 3) {
      archive.arrays[words[0]] = tensor_from(words);
    }
  }
  return archive;
}

}  // namespace

void case_file(std::string_view input) {
  const Observation read = files::read_call(archive_from(input)).observation;
  const Problem& problem = read.problem;
  for (const TensorSpec* spec : problem.inputs()) {
    const Tensor& tensor = read.inputs.at(spec->name);
    require(tensor.shape() == problem.whole_shape(*spec), spec->name + " has its whole shape");
    require(tensor.dtype() == problem.dtype_of(*spec), spec->name + " has its own type");
  }
  for (const auto& [name, copies] : read.outputs) {
    const Shape whole = problem.whole_shape(*problem.signature().output(name));
    require(!copies.empty() && std::ranges::count(copies, whole, &Tensor::shape) == ssize(copies),
            name + " has its whole shape");
  }
  reference::evaluate(problem, reference::pack(problem, read.inputs));
}

}  // namespace seamcheck::fuzz
