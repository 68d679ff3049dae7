// A crash of Seamcheck itself names the case that it was on.
#pragma once

#include <cstddef>
#include <string>

namespace seamcheck {

// While one lives, a fatal signal prints its subject, and then takes its usual course.
class CrashNote {
 public:
  explicit CrashNote(std::string subject);
  ~CrashNote();
  CrashNote(const CrashNote&) = delete;
  CrashNote& operator=(const CrashNote&) = delete;

 private:
  std::string subject_;
  std::size_t slot_ = 0;
  const std::string* outer_;
};

}  // namespace seamcheck
