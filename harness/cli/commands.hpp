// Each command's flags, and the function that carries it out and returns the exit code.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "harness/backends/backends.hpp"
#include "harness/cli/program.hpp"
#include "harness/report/report_files.hpp"

namespace seamcheck::cli {

struct SelectionFlags {
  std::vector<std::string> ops;
  std::string tier = "standard";
  std::vector<std::string> cases;
  std::string where;
  int64_t seed = 0;
  std::string shard;
};

// What decides the cases of a run.
struct ListFlags {
  SelectionFlags selection;
  BackendOptions backend;
  std::string required;
  bool no_fit = false;
};

struct KnownFlags {
  std::string path;
  bool update = false;
};

struct RunFlags : ListFlags {
  std::string shown_backend;  // Stands for a temporary file in the commands that repeat a case.
  ReportFlags reports;
  KnownFlags known;
  int jobs = 0;
  bool fail_fast = false;
  bool no_shrink = false;
};

struct CheckFlags {
  std::vector<std::string> paths;
  int64_t sample = 0;
  ReportFlags reports;
  KnownFlags known;
};

struct ShrinkFlags {
  std::string descriptor;
  BackendOptions backend;
  std::string output;
  bool force = false;
  double seconds = 60;
};

struct ConvertFlags {
  std::string source;
  std::string target;
  std::vector<std::string> settings;
  std::vector<std::string> renames;
  bool force = false;
};

struct ModelFlags {
  std::string name;
  bool tiny = false;
  std::vector<std::string> ways;
  std::string lens;
  std::string dtype;
  std::string device;
  std::string attention;
  int64_t seed = 0;
  double timeout_seconds = 0;
  ReportFlags reports;
  KnownFlags known;
};

struct DoctorFlags {
  std::vector<std::string> names;
  std::string tier = "smoke";
  std::string where;
  int jobs = 0;
  bool list = false;
  std::string json;
  bool force = false;
};

struct LayoutFlags {
  std::string lens;
  std::string padded;
  std::string format = "thd";
  std::string partition = "zigzag";
  int64_t tail = 0;
  int cp = 1;
  int sp = 1;
};

int run_command(const RunFlags& flags);
int list_command(const ListFlags& flags);
int check_command(const CheckFlags& flags);
int shrink_command(const ShrinkFlags& flags);
int convert_command(const ConvertFlags& flags);
int model_command(const ModelFlags& flags);
int doctor_command(const DoctorFlags& flags);
int layout_command(const LayoutFlags& flags);

// These have subcommands or flags of their own kind, and set `exit_code` when they have run.
void add_faults_command(CLI::App& app, int& exit_code);
void add_perf_command(CLI::App& app, int& exit_code);

}  // namespace seamcheck::cli
