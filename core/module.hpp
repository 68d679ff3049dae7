// Shared libraries loaded on demand, and where our own lie.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>

namespace seamcheck {

// The code stays mapped after the last owner has gone, since threads that it started may live on.
class Module {
 public:
  // Throws InvalidInput with the loader's reason.
  explicit Module(const std::filesystem::path& path);

  // Throws InvalidInput if the library does not export `name`.
  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }
  bool exports(const char* name) const;

 private:
  void* address_of(const char* name) const;

  std::filesystem::path path_;
  std::unique_ptr<void, int (*)(void*)> handle_;
};

// Finds one of our modules or programs, such as "seamcheck_worker". It looks near the library that
// holds this code and near the running program (beside it, and in the bin, lib and libexec folders
// beside or under it), and then under the prefixes added below. SEAMCHECK_PREFIX comes first.
std::optional<std::filesystem::path> find_own_file(const std::string& name);

// The same, but throws InvalidInput, saying where it looked.
std::filesystem::path own_file(const std::string& name);

// For a program that links the installed libraries and lives elsewhere.
void add_install_prefix(const std::filesystem::path& prefix);

}  // namespace seamcheck
