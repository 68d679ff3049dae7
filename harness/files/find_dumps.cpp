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

// Links to folders are not followed, and hidden files, such as unfinished ones, are passed over.
std::vector<fs::path> case_files_under(const fs::path& folder) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string extension = normalized(entry->path().extension().string());
    if (entry->path().filename().string().starts_with('.')) {
      entry.disable_recursion_pending();
    } else if (extension == ".h5" || extension == ".hdf5" || extension == ".hdf") {
      std::error_code ignored;
      if (!entry->is_directory(ignored)) files.push_back(entry->path());
    }
  }
  if (error) throw InvalidInput(fmt::format("{}: {}", folder.string(), error.message()));
  if (files.empty()) {
    throw InvalidInput(fmt::format("{} holds no case file (*.h5 or *.hdf5)", folder.string()));
  }
  std::ranges::sort(files);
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

std::vector<Dump> find_dumps(const std::vector<fs::path>& paths) {
  std::vector<Dump> dumps;
  std::map<std::string, std::size_t> dump_with_id;
  std::set<fs::path> seen;
  for (const fs::path& path : paths) {
    std::error_code error;
    const bool is_folder = fs::is_directory(path, error);
    for (const fs::path& file : is_folder ? case_files_under(path) : std::vector{path}) {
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
