#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "core/error.hpp"
#include "core/text.hpp"
#include "harness/files/case_file.hpp"
#include "harness/files/contents.hpp"

namespace seamcheck::files {
namespace {

namespace fs = std::filesystem;

bool has_extension(const fs::path& file, const std::vector<std::string>& extensions) {
  return std::ranges::count(extensions, normalized(file.extension().string())) > 0;
}

bool is_case_file(const fs::path& file) {
  return has_extension(file, {".h5", ".hdf5", ".hdf"}) || is_hdf5(file);
}

// Links are followed, each folder once. A dump that has not been converted is taken, to be refused.
void collect(const fs::path& folder, std::set<fs::path>& visited, std::vector<fs::path>& files,
             std::vector<std::string>& passed_over) {
  std::error_code error;
  if (!visited.insert(fs::canonical(folder, error)).second) return;
  const fs::directory_iterator listing(folder, error);
  if (error) throw InvalidInput(fmt::format("{}: {}", folder.string(), error.message()));
  const std::set<fs::path> entries(begin(listing), end(listing));
  for (const fs::path& entry : entries) {
    const bool is_hidden = entry.filename().string().starts_with('.');
    const bool is_unconverted =
        needs_converting(entry) && !entries.contains(fs::path(entry).replace_extension(".h5"));
    if (!is_hidden && fs::is_directory(entry, error)) {
      collect(entry, visited, files, passed_over);
    } else if (!is_hidden && (is_unconverted || is_case_file(entry))) {
      files.push_back(entry);
    } else {
      passed_over.push_back(entry.string());
    }
  }
}

std::vector<fs::path> case_files_under(const fs::path& folder,
                                       std::vector<std::string>& passed_over) {
  std::set<fs::path> visited;
  std::vector<fs::path> files;
  collect(folder, visited, files, passed_over);
  if (files.empty()) throw InvalidInput(fmt::format("{} holds no case file", folder.string()));
  return files;
}

std::string dump_id_of(const fs::path& file) {
  try {
    return normalized(list_contents(Dump{.files = {file}}).settings.first_text("dump_id"));
  } catch (const InvalidInput&) {
    return "";  // read_dump() gives the reason.
  }
}

}  // namespace

bool needs_converting(const fs::path& file) {
  return has_extension(file, {".pt", ".pth", ".npz", ".safetensors"}) && !is_hdf5(file);
}

std::vector<Dump> find_dumps(const std::vector<fs::path>& paths,
                             std::vector<std::string>& passed_over) {
  std::vector<Dump> dumps;
  std::map<std::string, std::size_t> dump_with_id;
  std::set<fs::path> seen;
  for (const fs::path& path : paths) {
    std::error_code error;
    const bool is_folder = fs::is_directory(path, error);
    for (const fs::path& file :
         is_folder ? case_files_under(path, passed_over) : std::vector{path}) {
      const fs::path identity = fs::weakly_canonical(file, error);
      if (!seen.insert(error ? file : identity).second) continue;
      const std::string id = dump_id_of(file);
      const std::size_t index =
          id.empty() ? dumps.size() : dump_with_id.emplace(id, dumps.size()).first->second;
      if (index == dumps.size()) dumps.push_back({.name = file.string()});
      dumps[index].files.push_back(file);
    }
  }
  for (Dump& dump : dumps) {
    if (dump.files.size() > 1) dump.name += fmt::format(" and {} more", dump.files.size() - 1);
  }
  return dumps;
}

}  // namespace seamcheck::files
