// The goldens: stored results that pin the reference, so that a change to it is never silent.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cases/case.hpp"
#include "reference/reference.hpp"

namespace seamcheck::golden {

// Every op in every format at each cp size, with types, partitions and options in rotation.
std::vector<Case> golden_cases();

// SEAMCHECK_GOLDEN_DIR if it is set, else the installed set, else the one in the source tree.
std::filesystem::path default_golden_folder();

struct Golden {
  std::filesystem::path file;
  Case c;
  TensorMap inputs;  // Packed, in the types that a backend receives.
  // Packed. Ties in a selection cannot be stored, so `judge_selection` is today's reference's.
  reference::Results results;
};

// Throws InvalidInput if the manifest or one of its files is missing or damaged.
std::vector<Golden> load_goldens(const std::filesystem::path& folder);

struct Finding {
  enum class Kind {
    missing,  // A case has no file, or the manifest does not list it.
    damaged,  // The bytes are not those in the manifest.
    stale,    // A file belongs to no case.
    drifted   // Inputs, expected values or limits are not today's.
  };

  Kind kind = Kind::missing;
  std::string file;
  std::string descriptor;
  std::vector<std::string> details;  // One for each tensor or attribute that moved.
};

std::string name_of(Finding::Kind kind);

// How the folder differs from what `cases` give today. Last bits do not count.
std::vector<Finding> verify_goldens(const std::filesystem::path& folder,
                                    const std::vector<Case>& cases);

// Mends what verify_goldens() finds, and returns it. Other files are left untouched, and nothing is
// replaced until everything is on the disk. Only stale files that the manifest lists are removed.
std::vector<Finding> regenerate_goldens(const std::filesystem::path& folder,
                                        const std::vector<Case>& cases);

}  // namespace seamcheck::golden
