#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

namespace seamcheck {

class FileDescriptor {
 public:
  FileDescriptor() = default;
  // Is false, with the reason in errno, if the file cannot be opened.
  FileDescriptor(const std::filesystem::path& path, int flags);
  // Takes a system call's result. If that is -1, throws std::system_error naming `action`.
  FileDescriptor(int number, const char* action);
  ~FileDescriptor();
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_ = -1;
};

// Throws std::system_error for errno: "cannot `action`".
[[noreturn]] void throw_system_error(const char* action);

// Such as /dev/stdout, which may lead to a log that the shell has open.
bool names_a_descriptor(const std::string& path);

// Also takes a pipe. Throws InvalidInput with the path and the reason.
std::string read_file(const std::filesystem::path& path, std::size_t max_bytes = SIZE_MAX);

// A reader sees the old content or the new, whatever happens to the writer. Makes missing folders.
// Throws InvalidInput with the path and the system's reason.
void write_file_atomically(const std::filesystem::path& path, std::string_view content);

// 64-bit FNV-1a, in hexadecimal. It detects damage, not forgery. It names stored files, so it must
// never change.
std::string checksum(std::string_view bytes);

}  // namespace seamcheck
