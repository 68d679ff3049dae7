#include "core/module.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <vector>

#include "core/error.hpp"

namespace seamcheck {
namespace {

namespace fs = std::filesystem;

struct AddedPrefixes {
  std::mutex mutex;
  std::vector<fs::path> paths;
};

AddedPrefixes& added_prefixes() {
  static AddedPrefixes prefixes;
  return prefixes;
}

std::vector<fs::path> search_roots() {
  std::vector<fs::path> roots;
  const auto add = [&](const fs::path& root) {
    if (!root.empty() && std::count(roots.begin(), roots.end(), root) == 0) roots.push_back(root);
  };
  const auto add_near = [&](const fs::path& file) {
    std::error_code missing;
    const fs::path folder = fs::canonical(file, missing).parent_path();
    add(folder);
    add(folder.parent_path());
  };
  if (const char* prefix = std::getenv("SEAMCHECK_PREFIX")) add(prefix);
  // For the main program the loader only echoes argv[0], which need not be a path.
  Dl_info holder{};
  if (dladdr(reinterpret_cast<void*>(&search_roots), &holder) != 0 && holder.dli_fname != nullptr &&
      fs::path(holder.dli_fname).filename().string().find(".so") != std::string::npos) {
    add_near(holder.dli_fname);
  }
  add_near("/proc/self/exe");
  const std::lock_guard lock(added_prefixes().mutex);
  for (const fs::path& prefix : added_prefixes().paths) add(prefix);
  return roots;
}

}  // namespace

Module::Module(const fs::path& path)
    : path_(path),
      handle_(dlopen(fs::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE), dlclose) {
  if (!handle_) throw InvalidInput(fmt::format("cannot load {}: {}", path.string(), dlerror()));
}

bool Module::exports(const char* name) const { return dlsym(handle_.get(), name) != nullptr; }

void* Module::address_of(const char* name) const {
  if (void* address = dlsym(handle_.get(), name)) return address;
  throw InvalidInput(fmt::format("{} does not export {}() with C linkage", path_.string(), name));
}

std::optional<fs::path> find_own_file(const std::string& name) {
  for (const fs::path& root : search_roots()) {
    for (const char* folder : {"", "libexec", "bin", "lib", "lib64"}) {
      std::error_code unreadable;
      fs::path path = root / folder / name;
      if (fs::is_regular_file(path, unreadable)) return path;
    }
  }
  return std::nullopt;
}

fs::path own_file(const std::string& name) {
  if (const auto path = find_own_file(name)) return *path;
  std::string roots;
  for (const fs::path& root : search_roots()) roots += (roots.empty() ? "" : ", ") + root.string();
  throw InvalidInput(
      fmt::format("{} was not found under {}; SEAMCHECK_PREFIX can name the folder where Seamcheck "
                  "is installed",
                  name, roots));
}

void add_install_prefix(const fs::path& prefix) {
  const std::lock_guard lock(added_prefixes().mutex);
  added_prefixes().paths.push_back(prefix);
}

}  // namespace seamcheck
