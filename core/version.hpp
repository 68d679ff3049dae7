#pragma once

namespace seamcheck {

// The release, such as "0.1.0".
const char* version();

}  // namespace seamcheck
