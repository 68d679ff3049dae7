#include "golden/command.hpp"

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <memory>

#include "cases/matrix.hpp"
#include "core/error.hpp"
#include "golden/difference.hpp"
#include "golden/goldens.hpp"
#include "harness/files/export.hpp"

namespace seamcheck::golden {
namespace {

namespace fs = std::filesystem;

struct GoldenOptions {
  std::string folder = default_golden_folder().string();
  std::vector<std::string> files;
  Selection selection;
  std::string tier = "smoke";
  std::string output = "cases";
  bool force = false;
};

void print_findings(const std::vector<Finding>& findings, bool in_detail) {
  for (const Finding& finding : findings) {
    fmt::print("{:8} {}\n", name_of(finding.kind), finding.file);
    if (in_detail && !finding.descriptor.empty()) fmt::print("         {}\n", finding.descriptor);
    for (const std::string& detail : finding.details) {
      fmt::print("         {}\n", detail);
      if (!in_detail) break;
    }
  }
}

int regenerate(const GoldenOptions& options) {
  const std::vector<Case> cases = golden_cases();
  const auto findings = regenerate_goldens(options.folder, cases);
  print_findings(findings, false);
  const auto written = std::ranges::count_if(findings, [](const Finding& finding) {
    return finding.kind != Finding::Kind::stale && !finding.descriptor.empty();
  });
  fmt::print("{} goldens in {}: {} written, {} unchanged\n", cases.size(), options.folder, written,
             cases.size() - written);
  return 0;
}

int verify(const GoldenOptions& options, bool in_detail) {
  const std::vector<Case> cases = golden_cases();
  const auto findings = verify_goldens(options.folder, cases);
  print_findings(findings, in_detail);
  if (findings.empty()) {
    fmt::print("All {} goldens in {} match the reference\n", cases.size(), options.folder);
    return 0;
  }
  fmt::print("{} finding(s) in {}. {}If the change is meant, run `seamcheck golden regen`.\n",
             findings.size(), options.folder,
             in_detail ? "" : "`seamcheck golden diff` shows what moved. ");
  return 1;
}

int compare_files(const std::string& before, const std::string& after) {
  const auto read = [](const std::string& path) {
    try {
      return files::read_archive(path);
    } catch (const InvalidInput& error) {
      throw InvalidInput(path + ": " + error.what());
    }
  };
  const std::vector<std::string> lines = differences(read(before), read(after));
  for (const std::string& line : lines) fmt::print("{}\n", line);
  if (lines.empty()) fmt::print("Nothing moved\n");
  return lines.empty() ? 0 : 1;
}

// An exported file is there for its user to add outputs to, and those must not be lost.
void refuse_to_lose_outputs(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) return;
  bool is_plain_export = false;
  try {
    const files::Listing listing = files::list_archive(path);
    is_plain_export = listing.attributes.contains("descriptor") &&
                      std::ranges::none_of(listing.arrays, [](const files::StoredArray& array) {
                        return array.path.find("outputs/") != std::string::npos;
                      });
  } catch (const InvalidInput&) {
    is_plain_export = false;
  }
  if (is_plain_export) return;
  throw InvalidInput(path.string() + " exists and is more than an export; --force replaces it");
}

int export_cases(GoldenOptions options) {
  options.selection.tier = parse_tier(options.tier);
  std::vector<Case> cases = select_cases(options.selection);
  const auto invalid = std::erase_if(cases, [](const Case& c) { return c.expect_refusal; });
  if (cases.empty()) throw InvalidInput("the selection holds no valid case to export");
  const fs::path output = options.output;
  const bool is_file = output.extension() == ".h5" || output.extension() == ".hdf5";
  if (is_file && cases.size() > 1) {
    throw InvalidInput(
        fmt::format("{} cases do not fit in one file; give a folder to --output", cases.size()));
  }
  const auto path_of = [&](const Case& c) {
    return is_file ? output : output / files::file_name_of(c);
  };
  if (!options.force) {
    for (const Case& c : cases) refuse_to_lose_outputs(path_of(c));
  }
  for (const Case& c : cases) files::write_case(path_of(c), c);
  fmt::print("Exported {} case(s) to {}\n", cases.size(),
             (cases.size() == 1 ? path_of(cases[0]) : output).string());
  if (invalid > 0) fmt::print("Left out {} invalid case(s), which have no result\n", invalid);
  return 0;
}

void add_export_options(CLI::App& command, GoldenOptions& options) {
  command.add_option("--case", options.selection.descriptors, "A case, by its descriptor")
      ->allow_extra_args(false);
  command.add_option("--op", options.selection.ops, "Only these ops")
      ->delimiter(',')
      ->allow_extra_args(false);
  command.add_option("--tier", options.tier, "smoke, standard or full")->capture_default_str();
  command.add_option("--where", options.selection.where, "Only cases like 'format=thd cp=2'");
  command.add_option("--seed", options.selection.seed, "Replaces each case's seed");
  command.add_option("-o,--output", options.output, "A folder, or FILE.h5 for one case")
      ->capture_default_str();
  command.add_flag("--force", options.force, "Replace files to which outputs were added");
  cli::add_memory_flag(command);
}

}  // namespace

void add_command(CLI::App& app, int& exit_code) {
  const auto options = std::make_shared<GoldenOptions>();
  CLI::App* parent = app.add_subcommand("golden", "Maintain the goldens, or export cases as files");
  parent->require_subcommand(1);
  const auto on_folder = [&](const char* name, const char* description) {
    CLI::App* command = parent->add_subcommand(name, description);
    command->add_option("--dir", options->folder, "The goldens' folder")->capture_default_str();
    return command;
  };

  on_folder("regen", "Write the goldens that are missing, damaged or out of date")
      ->callback([options, &exit_code] { exit_code = regenerate(*options); });
  on_folder("verify", "Check the goldens against their manifest and the reference")
      ->callback([options, &exit_code] { exit_code = verify(*options, false); });

  CLI::App* diff = on_folder("diff", "Show what regen would change, or how two files differ");
  diff->add_option("files", options->files, "OLD.h5 NEW.h5")->expected(2);
  cli::add_memory_flag(*diff);
  diff->callback([options, &exit_code] {
    const std::vector<std::string>& files = options->files;
    exit_code = files.empty() ? verify(*options, true) : compare_files(files[0], files[1]);
  });

  CLI::App* exporter =
      parent->add_subcommand("export", "Write cases with their expected values and limits");
  add_export_options(*exporter, *options);
  exporter->callback([options, &exit_code] { exit_code = export_cases(*options); });
}

}  // namespace seamcheck::golden
