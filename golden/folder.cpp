#include <cstdlib>

#include "golden/goldens.hpp"

namespace seamcheck::golden {

std::filesystem::path default_golden_folder() {
  namespace fs = std::filesystem;
  const char* chosen = std::getenv("SEAMCHECK_GOLDEN_DIR");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  std::error_code error;
  const fs::path prefix = fs::read_symlink("/proc/self/exe", error).parent_path().parent_path();
  const fs::path installed = prefix / "share" / "seamcheck" / "golden";
  return fs::is_directory(installed, error) ? installed : fs::path(SEAMCHECK_GOLDEN_SOURCE);
}

}  // namespace seamcheck::golden
