// Adds to a file on the disk, so that a large one never has to be whole in memory.
#pragma once

#include "harness/files/archive.hpp"

namespace seamcheck::files {

// Sets root attributes.
void amend_attributes(const std::filesystem::path& file,
                      const std::map<std::string, Attribute>& attributes);

// Writes `part` at the index `start` of an array of shape `whole`. The first part makes the array.
void amend_array(const std::filesystem::path& file, const std::string& path, const Shape& whole,
                 const Shape& start, const Tensor& part);

}  // namespace seamcheck::files
