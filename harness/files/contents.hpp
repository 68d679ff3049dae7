// What a dump's files hold, merged and sorted by meaning, before any tensor is read.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "harness/files/archive.hpp"
#include "harness/files/case_file.hpp"

namespace seamcheck::files {

// Every place where one tensor is given.
struct StoredTensor {
  std::vector<StoredArray> whole;  // Each file of a dump may hold a copy.
  std::map<int, std::vector<StoredArray>> by_rank;

  const StoredArray& first() const {
    return whole.empty() ? by_rank.begin()->second.front() : whole.front();
  }
};

using StoredTensors = std::map<std::string, StoredTensor>;

// Attributes and small datasets at the root, by their names in lower case.
class Settings {
 public:
  void add(const std::string& name, const Attribute& value, const std::filesystem::path& file);

  bool has(const std::string& name) const { return values_.contains(name); }
  std::vector<std::string> names() const;
  // Throws InvalidInput if two files disagree.
  std::optional<Attribute> get(const std::string& name) const;
  std::optional<std::string> text(const std::string& name) const;
  // The first file's, for what files may differ in.
  std::string first_text(const std::string& name) const;

 private:
  struct Given {
    Attribute value;
    std::filesystem::path file;
  };
  std::map<std::string, std::vector<Given>> values_;
};

struct Contents {
  Settings settings;
  StoredTensors inputs;
  StoredTensors outputs;
  std::vector<std::string> strays;  // Paths of arrays that have no meaning in a case file.
  std::map<std::string, std::string> inner_attributes;  // As in Listing.
  std::vector<std::string> notes;
};

// Refuses a format that this release does not read.
Contents list_contents(const Dump& dump);
Contents list_contents(const Archive& archive);

}  // namespace seamcheck::files
