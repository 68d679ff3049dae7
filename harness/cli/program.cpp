#include "harness/cli/program.hpp"

#include <fmt/core.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <span>

#include "core/error.hpp"
#include "core/text.hpp"
#include "core/version.hpp"
#include "harness/cli/commands.hpp"

namespace seamcheck::cli {
namespace {

constexpr int kNothingJudged = 2;

// Adds a command whose flags are the returned struct.
template <class Flags>
std::pair<CLI::App*, Flags*> add_command(CLI::App& app, const std::string& name,
                                         const std::string& summary, int (*command)(const Flags&),
                                         int& exit_code) {
  const auto flags = std::make_shared<Flags>();
  CLI::App* parser = app.add_subcommand(name, summary);
  parser->callback([flags, command, &exit_code] { exit_code = command(*flags); });
  return {parser, flags.get()};
}

CLI::Validator at_least(double least) {
  const auto check = [least](const std::string& text) -> std::string {
    try {
      return parse_real("its value", text) >= least ? ""
                                                    : fmt::format("must be at least {}", least);
    } catch (const InvalidInput& error) {
      return error.what();  // CLI11 adds the flag's name.
    }
  };
  return {check, ""};
}

void add_selection_flags(CLI::App& app, SelectionFlags& flags) {
  app.add_option("--op", flags.ops, "Only these ops")->delimiter(',');
  app.add_option("--tier", flags.tier, "smoke, standard (the default) or full");
  app.add_option("--case", flags.cases, "A descriptor, in place of the matrix; may be repeated");
  app.add_option("--where", flags.where, "Only the cases that match, such as 'format=thd cp=2|4'");
  app.add_option("--seed", flags.seed, "Other data for the same cases")->check(at_least(0));
  app.add_option("--shard", flags.shard,
                 "I/N: part I of N, for I from 0 to N-1 or from 1 to N (part N is part 0)");
}

void add_backend_flags(CLI::App& app, BackendOptions& flags) {
  app.add_option(
      "--backend", flags.backend,
      "cpu, cuda, cuda:portable, PLUGIN.so, FILE.py:FUNCTION, fault:NAME, or an adapter such as "
      "flash-attn (see doctor --list). The default is cuda where usable, else cpu.");
  app.add_option("--transport", flags.transport,
                 "threads (the default); under mpirun, mpi or nccl");
  app.add_option(
         "--timeout", flags.timeout_seconds,
         "Seconds after which a case counts as a hang (default: 60; 600 for Python on a GPU)")
      ->check(at_least(0.01));
}

void add_list_flags(CLI::App& app, ListFlags& flags) {
  add_backend_flags(app, flags.backend);
  add_selection_flags(app, flags.selection);
  app.add_option("--require", flags.required,
                 "Never fit a matching case, and fail if it is unsupported: 'format=thd cp=2'");
  app.add_flag("--no-fit", flags.no_fit, "Do not fit the matrix to a plug-in or a Python function");
  add_memory_flag(app);
}

void add_report_flags(CLI::App& app, ReportFlags& flags) {
  app.add_option("--json", flags.json, "Write a JSON report to this file");
  app.add_option("--junit", flags.junit, "Write a JUnit report to this file");
  app.add_option("--html", flags.html, "Write a self-contained page to this file");
  app.add_flag("--force", flags.force, "Let a report replace a file that is no such report");
}

void add_known_flags(CLI::App& app, KnownFlags& flags) {
  CLI::Option* file =
      app.add_option("--known", flags.path, "A file of patterns, whose failures count as known");
  app.add_flag("--update-known", flags.update, "Make that file list this run's failures")
      ->needs(file);
}

// A slip in the flags must not leave an earlier run's green report in place either.
void discard_old_reports(const CLI::App& app) {
  for (const CLI::App* command : app.get_subcommands()) {
    const auto path = [&](const char* flag) {
      const CLI::Option* option = command->get_option_no_throw(flag);
      return option == nullptr || option->empty() ? "" : option->results().back();
    };
    claim_reports({path("--json"), path("--junit"), path("--html")});
  }
}

void add_run(CLI::App& app, int& exit_code) {
  const auto [run, flags] =
      add_command(app, "run", "Judge a backend on the generated matrix", run_command, exit_code);
  add_list_flags(*run, *flags);
  run->add_option("--shown-backend", flags->shown_backend)->group("");  // For the Python package.
  run->add_option("-j,--jobs", flags->jobs, "Cases judged at once (default: one a core)")
      ->check(at_least(1));
  run->add_flag("--fail-fast", flags->fail_fast, "Stop at the first failure");
  run->add_flag("--no-shrink", flags->no_shrink, "Do not shrink or diagnose failures");
  add_report_flags(*run, flags->reports);
  add_known_flags(*run, flags->known);
}

void add_model(CLI::App& app, int& exit_code) {
  const auto [model, flags] = add_command(
      app, "model", "Check that a model gives each token one answer, packed, padded or decoded",
      model_command, exit_code);
  model
      ->add_option("NAME", flags->name,
                   "A transformers model: its name on the hub, a folder, or a type such as llama")
      ->required();
  model->add_flag("--tiny", flags->tiny, "The same architecture, shrunk, with random weights");
  model
      ->add_option("--ways", flags->ways,
                   "Of packed, padded, left_padded, decoded, chunked, accumulated (the default is "
                   "these six) and batched")
      ->delimiter(',')
      ->allow_extra_args(false);
  model->add_option("--lens", flags->lens, "The sequences' lengths, such as 37,1,70");
  model->add_option("--dtype", flags->dtype,
                    "fp32, bf16 or fp16 (default: fp32 on a CPU, the model's own on a GPU)");
  model->add_option("--device", flags->device, "Such as cpu or cuda (default: cuda where usable)");
  model->add_option("--attention", flags->attention,
                    "The attention implementation, such as eager, sdpa or flash_attention_2");
  model->add_option("--seed", flags->seed, "Other lengths and data")->check(at_least(0));
  model
      ->add_option("--timeout", flags->timeout_seconds,
                   "Seconds without progress that count as a hang (default: 120; 600 on a GPU)")
      ->check(at_least(0.01));
  add_report_flags(*model, flags->reports);
  add_known_flags(*model, flags->known);
}

void add_doctor(CLI::App& app, int& exit_code) {
  const auto [doctor, flags] =
      add_command(app, "doctor", "Judge the kernel libraries that are installed here",
                  doctor_command, exit_code);
  doctor->add_option("NAME", flags->names, "Libraries or adapters (default: all)");
  doctor->add_option("--tier", flags->tier, "smoke (the default), standard or full");
  doctor->add_option("--where", flags->where, "Only the cases that match, such as 'format=thd'");
  doctor->add_option("-j,--jobs", flags->jobs, "Adapters judged at once")->check(at_least(1));
  doctor->add_flag("--list", flags->list, "Only say which adapters could run here");
  doctor->add_option("--json", flags->json, "Write a JSON report to this file");
  doctor->add_flag("--force", flags->force, "Let it replace a file that is no such report");
}

void add_list(CLI::App& app, int& exit_code) {
  const auto [list, flags] = add_command(
      app, "list", "Print the selected cases, one descriptor a line", list_command, exit_code);
  add_list_flags(*list, *flags);
}

void add_check(CLI::App& app, int& exit_code) {
  const auto [check, flags] =
      add_command(app, "check", "Judge the outputs in case files", check_command, exit_code);
  check->add_option("PATH", flags->paths, "HDF5 case files, or folders of them")->required();
  check->add_option("--sample", flags->sample, "Judge the rows at every edge and this many others")
      ->check(at_least(1));
  add_report_flags(*check, flags->reports);
  add_known_flags(*check, flags->known);
  add_memory_flag(*check);
}

void add_shrink(CLI::App& app, int& exit_code) {
  const auto [shrink, flags] = add_command(app, "shrink", "Find the smallest case that still fails",
                                           shrink_command, exit_code);
  shrink->add_option("--case", flags->descriptor, "The failing case")->required();
  add_backend_flags(*shrink, flags->backend);
  shrink->add_option("-o,--output", flags->output, "Write the smallest case to this case file");
  shrink->add_flag("--force", flags->force, "Replace that file if it exists");
  shrink->add_option("--seconds", flags->seconds, "Stop looking after this long")
      ->check(at_least(0))
      ->capture_default_str();
  add_memory_flag(*shrink);
}

void add_convert(CLI::App& app, int& exit_code) {
  const auto [convert, flags] =
      add_command(app, "convert", "Turn a .pt, .safetensors or .npz dump into a case file",
                  convert_command, exit_code);
  convert->add_option("SOURCE", flags->source)->required();
  convert->add_option("TARGET", flags->target)->required();
  convert->add_option(
      "SETTING", flags->settings,
      "The op, options, offsets and conventions: op=attention causal=1 heads_first=1");
  convert->add_option("--rename", flags->renames, "THEIRS=OURS; THEIRS= leaves that entry out")
      ->allow_extra_args(false);
  convert->add_flag("--force", flags->force, "Replace TARGET if it exists");
}

void add_layout(CLI::App& app, int& exit_code) {
  const auto [layout, flags] =
      add_command(app, "layout", "Draw which rank holds which token", layout_command, exit_code);
  layout->add_option("--lens", flags->lens, "Real lengths, such as 7,11")->required();
  layout->add_option("--padded", flags->padded, "Padded lengths (default: the least that fit)");
  layout->add_option("--tail", flags->tail, "Rows past the last sequence");
  layout->add_option("--format", flags->format, "thd (the default), bshd or sbhd");
  layout->add_option("--cp", flags->cp, "Context-parallel size");
  layout->add_option("--sp", flags->sp, "Sequence-parallel size");
  layout->add_option("--partition", flags->partition,
                     "zigzag (the default), contiguous or striped");
  add_memory_flag(*layout);
}

// CLI11 would only say that a command is missing.
void refuse_unknown_command(const CLI::App& app, std::span<char*> words) {
  const std::vector<const CLI::App*> commands = app.get_subcommands({});
  if (commands.empty() || words.empty() || words[0][0] == '-') return;
  std::vector<std::string> names(commands.size());
  std::ranges::transform(commands, names.begin(), &CLI::App::get_name);
  refuse_unknown_command(*commands[parse_choice("command", words[0], names)], words.subspan(1));
}

int parse_and_run(int argc, char** argv, const std::vector<AddCommand>& more) {
  CLI::App app("Seamcheck judges the ops of long-context training against float64 references.",
               "seamcheck");
  app.footer(
      "Exit codes: 0 everything judged passed; 1 something failed; 2 nothing could be judged.");
  app.set_version_flag("--version", std::string("seamcheck ") + version());
  app.require_subcommand(1);
  int exit_code = 0;
  for (const auto add : {add_model, add_doctor, add_run, add_list, add_check, add_shrink,
                         add_convert, add_layout, add_faults_command, add_perf_command}) {
    add(app, exit_code);
  }
  for (const AddCommand add : more) add(app, exit_code);
  if (argc < 2) {
    std::cerr << app.help();
    return kNothingJudged;
  }
  refuse_unknown_command(app, {argv + 1, argv + argc});
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (app.exit(error) == 0) return 0;
    discard_old_reports(app);
    return kNothingJudged;
  }
  return exit_code;
}

// Output that a full disk has cut short must not look like a success.
int after_flushing(int exit_code) {
  if (std::fflush(stdout) == 0 && std::ferror(stdout) == 0) return exit_code;
  std::cerr << "seamcheck: cannot write to the standard output\n";
  return exit_code == 0 ? kNothingJudged : exit_code;
}

}  // namespace

void add_memory_flag(CLI::App& command) {
  command
      .add_option_function<double>(
          "--max-memory",
          [](double gib) {
            set_memory_limit(static_cast<int64_t>(std::min(gib, 0x1p30) * 0x1p30));
          },
          "GiB that one case's tensors may take (default: 16)")
      ->check(at_least(1e-6));
}

int run_program(int argc, char** argv, const std::vector<AddCommand>& more) {
  try {
    return after_flushing(parse_and_run(argc, argv, more));
  } catch (const std::bad_alloc&) {
    std::cerr << "seamcheck: out of memory\n";
  } catch (const std::exception& error) {
    std::cerr << "seamcheck: " << error.what() << '\n';
  }
  return kNothingJudged;
}

}  // namespace seamcheck::cli
