#include "core/version.hpp"

namespace seamcheck {

const char* version() { return SEAMCHECK_VERSION; }

}  // namespace seamcheck
