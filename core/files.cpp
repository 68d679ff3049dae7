#include "core/files.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <random>
#include <system_error>

#include "core/error.hpp"

namespace seamcheck {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void fail(std::string_view verb, const fs::path& path, int code) {
  throw InvalidInput(
      fmt::format("cannot {} {}: {}", verb, path.string(), std::system_category().message(code)));
}

bool write_all(const FileDescriptor& file, std::string_view content) {
  while (file && !content.empty()) {
    const ssize_t written = ::write(file.get(), content.data(), content.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) content.remove_prefix(written);
  }
  return static_cast<bool>(file);
}

}  // namespace

bool names_a_descriptor(const std::string& path) {
  return path == "/dev/stdout" || path == "/dev/stderr" || path.starts_with("/dev/fd/") ||
         path.starts_with("/proc/self/fd/");
}

FileDescriptor::FileDescriptor(const fs::path& path, int flags)
    : number_(::open(path.c_str(), flags | O_CLOEXEC, 0666)) {}

FileDescriptor::FileDescriptor(int number, const char* action) : number_(number) {
  if (number < 0) throw_system_error(action);
}

FileDescriptor::~FileDescriptor() {
  if (*this) ::close(number_);
}

void throw_system_error(const char* action) {
  throw std::system_error(errno, std::generic_category(), std::string("cannot ") + action);
}

std::string read_file(const fs::path& path, std::size_t max_bytes) {
  const FileDescriptor file(path, O_RDONLY);
  if (!file) fail("read", path, errno);
  std::string content;
  std::array<char, 1 << 16> buffer{};
  while (const ssize_t count = ::read(file.get(), buffer.data(), buffer.size())) {
    if (count < 0 && errno != EINTR) fail("read", path, errno);
    if (count > 0 && content.size() + count > max_bytes) {
      throw InvalidInput(
          fmt::format("{}: larger than the limit of {} MiB", path.string(), max_bytes >> 20));
    }
    if (count > 0) content.append(buffer.data(), count);
  }
  return content;
}

void write_file_atomically(const fs::path& path, std::string_view content) {
  std::error_code error;
  const fs::file_status old = fs::status(path, error);
  // A device or a pipe must be written to and not replaced.
  if (names_a_descriptor(path) || (fs::exists(old) && !fs::is_regular_file(old))) {
    const FileDescriptor stream(path, O_WRONLY | O_APPEND);
    if (!write_all(stream, content)) fail("write", path, errno);
    return;
  }
  fs::path target = fs::weakly_canonical(path, error);
  if (error) target = path;
  if (target.has_parent_path()) fs::create_directories(target.parent_path(), error);
  if (error) fail("write", path, error.value());

  // Random, because writers on several machines may share the folder.
  std::random_device random;
  const fs::path draft =
      target.parent_path() / fmt::format(".seamcheck-{:08x}{:08x}.tmp", random(), random());
  const FileDescriptor file(draft, O_WRONLY | O_CREAT | O_EXCL);
  if (file && fs::exists(old)) fs::permissions(draft, old.permissions(), error);
  if (!write_all(file, content) || ::fsync(file.get()) != 0 ||
      ::rename(draft.c_str(), target.c_str()) != 0) {
    const int code = errno;
    fs::remove(draft, error);
    fail("write", path, code);
  }
}

std::string checksum(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return fmt::format("{:016x}", hash);
}

}  // namespace seamcheck
