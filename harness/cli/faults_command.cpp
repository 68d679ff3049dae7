// `seamcheck faults`: shows that the standard matrix catches each known fault.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>

#include "core/files.hpp"
#include "harness/cli/fault_detection.hpp"
#include "harness/judge/judge.hpp"
#include "harness/report/report_files.hpp"

namespace seamcheck::cli {
namespace {

using Json = nlohmann::ordered_json;

struct FaultsFlags {
  std::vector<std::string> names;
  bool list = false;
  bool baseline = false;
  std::string json;
  bool force = false;
};

// In the catalogue's order, and each once.
std::vector<KnownFault> chosen_faults(const std::vector<std::string>& names) {
  for (const std::string& name : names) known_fault(name);
  std::vector<KnownFault> faults = known_faults();
  std::erase_if(faults, [&](const KnownFault& fault) {
    return !names.empty() && std::ranges::count(names, fault.name) == 0;
  });
  return faults;
}

void print_family(const std::vector<KnownFault>& faults, std::size_t i) {
  if (i > 0 && faults[i - 1].family == faults[i].family) return;
  fmt::print("{}{}\n", i > 0 ? "\n" : "", faults[i].family);
}

Json to_json(const KnownFault& fault) {
  return {{"name", fault.name},           {"op", fault.op},
          {"family", fault.family},       {"report", fault.report},
          {"mechanism", fault.mechanism}, {"gradients_only", fault.in_gradients}};
}

Json to_json(const std::optional<Detection>& caught) {
  if (!caught) return nullptr;
  return {{"check", caught->check},
          {"case", caught->descriptor},
          {"case_number", caught->case_number},
          {"reason", caught->reason}};
}

void list(const std::vector<KnownFault>& faults) {
  for (std::size_t i = 0; i < faults.size(); ++i) {
    print_family(faults, i);
    fmt::print("  {} ({}; {})\n      {}\n", faults[i].name, faults[i].op, faults[i].report,
               faults[i].mechanism);
  }
}

// Adds its findings to `report`, and returns whether every fault was caught.
bool detect(const std::vector<KnownFault>& faults, bool with_baseline, Json& report) {
  const Detections detections = detect_with_judge(faults);
  const Detections baseline = with_baseline ? detect_with_allclose(faults) : Detections{};
  std::size_t survived = 0;
  std::size_t missed = 0;
  for (std::size_t i = 0; i < faults.size(); ++i) {
    const std::optional<Detection>& caught = detections[i];
    const bool is_missed = with_baseline && !baseline[i];
    survived += caught ? 0 : 1;
    missed += is_missed ? 1 : 0;
    print_family(faults, i);
    fmt::print("  {:<42} {}{}\n", faults[i].name,
               caught ? fmt::format("caught by {}, case {}", caught->check, caught->case_number)
                      : "SURVIVED",
               is_missed ? "; allclose misses it" : "");
    if (caught) fmt::print("      --case {}\n", shell_word(caught->descriptor));
    report["faults"][i]["caught"] = to_json(caught);
    if (with_baseline) report["faults"][i]["baseline"] = to_json(baseline[i]);
  }
  report["summary"] = {{"caught", faults.size() - survived}, {"survived", survived}};
  fmt::print(
      "\n{} of {} known faults caught. To see one: seamcheck run --backend fault:NAME --case "
      "'...'\n",
      faults.size() - survived, faults.size());
  if (with_baseline) {
    report["summary"]["baseline_missed"] = missed;
    fmt::print("allclose(1e-2) on even-length, unpadded, random data misses {} of them.\n", missed);
  }
  return survived == 0;
}

int run_faults(const FaultsFlags& flags) {
  if (!flags.json.empty()) claim_output(flags.json, R"({"faults":*"gradients_only":)", flags.force);
  const std::vector<KnownFault> faults = chosen_faults(flags.names);
  Json report;
  for (const KnownFault& fault : faults) report["faults"].push_back(to_json(fault));
  if (flags.list) list(faults);
  const bool passed = flags.list || detect(faults, flags.baseline, report);
  if (!flags.json.empty()) {
    write_file_atomically(flags.json,
                          report.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
  }
  return passed ? 0 : 1;
}

}  // namespace

void add_faults_command(CLI::App& app, int& exit_code) {
  const auto flags = std::make_shared<FaultsFlags>();
  CLI::App* command =
      app.add_subcommand("faults", "Check that the standard matrix catches each known fault");
  command->add_option("NAME", flags->names, "The faults to try (default: all)");
  CLI::Option* list =
      command->add_flag("--list", flags->list, "Describe the faults, and run nothing");
  command
      ->add_flag(
          "--baseline", flags->baseline,
          "Also count those that allclose(1e-2) on even-length, unpadded, random data misses")
      ->excludes(list);
  command->add_option("--json", flags->json, "Write the results to this file")->type_name("FILE");
  command->add_flag("--force", flags->force, "Replace a file that is no earlier output");
  command->callback([flags, &exit_code] { exit_code = run_faults(*flags); });
}

}  // namespace seamcheck::cli
