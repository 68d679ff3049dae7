#include "harness/files/contents.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "core/aliases.hpp"
#include "core/error.hpp"
#include "core/text.hpp"
#include "harness/files/values.hpp"

namespace seamcheck::files {
namespace {

bool same_setting(const Attribute& a, const Attribute& b) {
  if (!a.text && !b.text) return same_values(a.numbers, b.numbers);
  return normalized(text_of(a)) == normalized(text_of(b));
}

void require_known_format(const Listing& listing) {
  const auto is_format = [](const std::string& name) {
    return normalized(name) == "seamcheck_format";
  };
  std::optional<std::string> format;
  for (const auto& [name, value] : listing.attributes) {
    if (is_format(name)) format = text_of(value);
  }
  for (const StoredArray& array : listing.arrays) {
    if (is_format(array.path) && element_count(array.shape) == 1) {
      format = text_of(Attribute{.numbers = read_array(array)});
    }
  }
  if (!format) {
    throw InvalidInput(fmt::format(
        "there is no root attribute seamcheck_format; a case file sets it to {}", kFormat));
  }
  const int64_t number = parse_integer("seamcheck_format", *format);
  if (number >= 1 && number <= kFormat) return;
  throw InvalidInput(fmt::format("seamcheck_format is {}, but this release reads format {}{}",
                                 number, kFormat, number > kFormat ? "; upgrade Seamcheck" : ""));
}

// The r of "rank<r>".
std::optional<int> rank_of(const std::string& group) {
  const std::string digits = group.starts_with("rank") ? group.substr(4) : "";
  if (digits.empty() || digits.size() > 9) return std::nullopt;
  if (digits.find_first_not_of("0123456789") != std::string::npos) return std::nullopt;
  return std::stoi(digits);
}

void sort_array(const StoredArray& array, Contents& contents) {
  std::vector<std::string> parts = split(array.path, "/");
  for (std::string& part : parts) part = normalized(part);
  if (parts.size() == 1 && array.obstacle.empty() &&
      element_count(array.shape) <= kMaxSequences + 1 &&
      std::ranges::count_if(array.shape, [](int64_t extent) { return extent > 1; }) <= 1) {
    contents.settings.add(parts[0], {.numbers = read_array(array)}, array.file);
    return;
  }
  const std::optional<int> rank = parts.empty() ? std::nullopt : rank_of(parts[0]);
  if (rank) parts.erase(parts.begin());
  if (parts.size() == 2 && (parts[0] == "inputs" || parts[0] == "outputs")) {
    StoredTensor& tensor = (parts[0] == "inputs" ? contents.inputs : contents.outputs)[parts[1]];
    (rank ? tensor.by_rank[*rank] : tensor.whole).push_back(array);
  } else if (parts.empty() || (parts[0] != "expected" && parts[0] != "limits")) {
    contents.strays.push_back(array.path);
  }
}

void add_file(const std::filesystem::path& file, Contents& contents) {
  const Listing listing = list_archive(file);
  require_known_format(listing);
  std::vector<StoredArray> at_root;
  for (const StoredArray& array : listing.arrays) {
    if (array.path.find('/') == std::string::npos) at_root.push_back(array);
  }
  require_memory_for(at_root);
  for (const auto& [name, value] : listing.attributes) {
    contents.settings.add(normalized(name), value, file);
  }
  for (const StoredArray& array : listing.arrays) sort_array(array, contents);
  contents.inner_attributes.insert(listing.inner_attributes.begin(),
                                   listing.inner_attributes.end());
}

}  // namespace

void Settings::add(const std::string& name, const Attribute& value,
                   const std::filesystem::path& file) {
  for (const Alias& alias : kAliases) {
    if (alias.in_files && alias.theirs == name) return add(std::string(alias.ours), value, file);
  }
  if (name == "window_size" && value.numbers.size() == 2) {
    add("window_left", real_attribute(value.numbers.get(0)), file);
    return add("window_right", real_attribute(value.numbers.get(1)), file);
  }
  if (name == "activation" && normalized(value.text.value_or("")) == "swish") {
    return add(name, text_attribute("silu"), file);
  }
  // Two different values are enough to tell of a disagreement.
  std::vector<Given>& given = values_[name];
  if (given.empty() || (given.size() == 1 && !same_setting(given[0].value, value))) {
    given.push_back({value, file});
  }
}

std::vector<std::string> Settings::names() const {
  std::vector<std::string> names;
  names.reserve(values_.size());
  for (const auto& [name, given] : values_) names.push_back(name);
  return names;
}

std::optional<Attribute> Settings::get(const std::string& name) const {
  const auto found = values_.find(name);
  if (found == values_.end()) return std::nullopt;
  const std::vector<Given>& given = found->second;
  if (given.size() == 1) return given[0].value;
  const auto show = [](const Given& one) {
    return fmt::format("{:.60} in {}", text_of(one.value), one.file.string());
  };
  throw InvalidInput(fmt::format(
      "{} is {} but {}; give it one value, or give files of different calls different dump_id "
      "attributes",
      name, show(given[0]), show(given[1])));
}

std::optional<std::string> Settings::text(const std::string& name) const {
  const std::optional<Attribute> value = get(name);
  if (!value) return std::nullopt;
  if (!value->text && value->numbers.size() != 1) {
    throw InvalidInput(fmt::format("the attribute {} must be one word or one number", name));
  }
  return text_of(*value);
}

std::string Settings::first_text(const std::string& name) const {
  return has(name) ? text_of(values_.at(name).front().value) : "";
}

Contents list_contents(const Dump& dump) {
  Contents contents;
  for (const std::filesystem::path& file : dump.files) {
    try {
      add_file(file, contents);
    } catch (const InvalidInput& error) {
      if (dump.files.size() == 1) throw;
      throw InvalidInput(file.string() + ": " + error.what());
    }
  }
  return contents;
}

Contents list_contents(const Archive& archive) {
  Contents contents;
  for (const auto& [name, value] : archive.attributes) contents.settings.add(name, value, {});
  for (const auto& [path, tensor] : archive.arrays) {
    sort_array({.path = path, .shape = tensor.shape(), .dtype = tensor.dtype(), .held = tensor},
               contents);
  }
  return contents;
}

}  // namespace seamcheck::files
