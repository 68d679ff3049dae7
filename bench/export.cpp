#include "bench/export.hpp"

#include <fmt/ranges.h>

#include <fstream>
#include <future>

#include "core/error.hpp"

namespace seamcheck::bench {
namespace {

void write(const std::filesystem::path& path, const void* data, std::size_t bytes) {
  std::ofstream file(path, std::ios::binary);
  file.write(static_cast<const char*>(data), static_cast<std::streamsize>(bytes));
  file.close();
  if (!file) throw InvalidInput(fmt::format("cannot write {}", path.string()));
}

// Returns their description. No name or word in it needs escaping.
std::string write_tensors(const std::filesystem::path& folder, const TensorMap& tensors) {
  std::vector<std::string> entries;
  std::vector<std::future<void>> writing;
  for (const auto& [name, tensor] : tensors) {
    writing.push_back(std::async(std::launch::async, write, folder / (name + ".bin"), tensor.data(),
                                 tensor.bytes()));
    entries.push_back(fmt::format(R"("{}": {{"dtype": "{}", "shape": {}}})", name,
                                  to_string(tensor.dtype()), seamcheck::to_string(tensor.shape())));
  }
  for (std::future<void>& file : writing) file.get();
  return fmt::format("{{{}}}", fmt::join(entries, ", "));
}

}  // namespace

void export_configuration(const std::filesystem::path& folder, const Configuration& configuration,
                          const TensorMap& inputs, const TensorMap& results) {
  const Problem& problem = configuration.c.problem;
  const bool only_copied = configuration.peers == Peers::copy;
  std::filesystem::create_directories(folder);
  std::vector<std::string> parameters;
  for (const ParameterSpec& spec : problem.signature().parameters) {
    parameters.push_back(fmt::format(R"("{}": "{}")", spec.name, problem.word(spec.name)));
  }
  const std::string json = fmt::format(
      R"({{"op": "{}", "backend": "{}", "shape": "{}", "lengths": [{}], "cp": {}, )"
      R"("deterministic": {}, "parameters": {{{}}}, "inputs": {}, "results": {}}})"
      "\n",
      problem.op, configuration.backend, configuration.shape,
      fmt::join(problem.layout.lengths, ", "), problem.sharding.cp, problem.deterministic,
      fmt::join(parameters, ", "), only_copied ? "{}" : write_tensors(folder, inputs),
      only_copied ? "{}" : write_tensors(folder, results));
  write(folder / "case.json", json.data(), json.size());
}

}  // namespace seamcheck::bench
