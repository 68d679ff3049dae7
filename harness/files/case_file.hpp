// Case files: goldens, exported cases and users' dumps are one kind of HDF5 file, described in
// docs/reference/case-files.md. Any thread may call these functions; they take turns inside HDF5.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cases/case.hpp"
#include "core/observation.hpp"
#include "harness/files/archive.hpp"

namespace seamcheck::files {

// The newest `seamcheck_format` that this release reads, and the one that it writes.
inline constexpr int kFormat = 1;

// The files that together hold one call.
struct Dump {
  std::string name;
  std::vector<std::filesystem::path> files;
};

// Expands folders, and merges files with one `dump_id`. A file that cannot be read is a Dump of its
// own, which read_dump refuses. Throws InvalidInput for a folder that holds no case file.
// Whatever else a folder holds is added to `passed_over`.
std::vector<Dump> find_dumps(const std::vector<std::filesystem::path>& paths,
                             std::vector<std::string>& passed_over);

// Whether its name is that of a dump of PyTorch, NumPy or safetensors.
bool needs_converting(const std::filesystem::path& file);

struct CaseFile {
  Observation observation;
  std::string origin;              // Free text from the file.
  std::string descriptor;          // Given if the file began as an exported case.
  std::vector<std::string> notes;  // What was set aside or taken for granted in reading it.
  bool padding_is_stated = false;  // It says how many rows are padding, or we wrote its offsets.
};

// Validated and gathered. Throws InvalidInput, naming the cause and the cure, also when there is no
// output to judge.
CaseFile read_dump(const Dump& dump);

// The same for what is in memory. It may have no output; then its inputs tell whether gradients
// are wanted.
CaseFile read_call(const Archive& call);

// Writes the case's inputs, /expected, /limits and descriptor; with `observed`, its /outputs too.
// A reader sees the old file or the new, whatever happens to the writer.
void write_case(const std::filesystem::path& path, const Case& c,
                const Observation* observed = nullptr);

}  // namespace seamcheck::files
