// Commands whose work only Python can do. Their flags are read here like any others.
#include <fmt/core.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <nlohmann/json.hpp>
#include <system_error>

#include "cases/words.hpp"
#include "core/error.hpp"
#include "harness/cli/commands.hpp"

namespace seamcheck::cli {
namespace {

// Becomes the process of one of the package's modules.
[[noreturn]] void hand_to_python(const std::string& module,
                                 const std::vector<std::string>& arguments) {
  constexpr const char* kStarter = R"(
import importlib.util, runpy, sys
if importlib.util.find_spec("seamcheck") is None:
    print(f"seamcheck: this command needs the Python package, which {sys.executable} lacks;"
          " `pip install .` provides it, or SEAMCHECK_PYTHON names an interpreter that has it", file=sys.stderr)
    sys.exit(2)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
)";
  const std::string python = python_interpreter();
  std::vector<const char*> argv = {python.c_str(), "-c", kStarter, module.c_str()};
  for (const std::string& argument : arguments) argv.push_back(argument.c_str());
  argv.push_back(nullptr);
  std::fflush(nullptr);
  execvp(argv[0], const_cast<char**>(argv.data()));
  throw InvalidInput(fmt::format("this command needs Python, but {} cannot be started: {}", python,
                                 std::system_category().message(errno)));
}

}  // namespace

int model_command(const ModelFlags& flags) {
  claim_reports(flags.reports);
  nlohmann::json options = {{"name", flags.name},
                            {"tiny", flags.tiny},
                            {"seed", flags.seed},
                            {"force", flags.reports.force},
                            {"update_known", flags.known.update}};
  for (const auto& [key, text] : {std::pair{"dtype", flags.dtype},
                                  {"device", flags.device},
                                  {"attention", flags.attention},
                                  {"json", flags.reports.json},
                                  {"junit", flags.reports.junit},
                                  {"html", flags.reports.html},
                                  {"known", flags.known.path}}) {
    if (!text.empty()) options[key] = text;
  }
  if (!flags.ways.empty()) options["ways"] = flags.ways;
  if (!flags.lens.empty()) options["lens"] = cases::read_lengths("--lens", flags.lens);
  if (flags.timeout_seconds > 0) options["timeout"] = flags.timeout_seconds;
  hand_to_python("seamcheck.models", {options.dump()});
}

int doctor_command(const DoctorFlags& flags) {
  claim_reports({.json = flags.json, .force = flags.force});
  std::vector<std::string> arguments = {flags.tier,
                                        flags.where,
                                        std::to_string(flags.jobs),
                                        flags.list ? "list" : "",
                                        flags.json,
                                        flags.force ? "force" : ""};
  arguments.insert(arguments.end(), flags.names.begin(), flags.names.end());
  hand_to_python("seamcheck.adapters", arguments);
}

int convert_command(const ConvertFlags& flags) {
  std::vector<std::string> arguments = {flags.source, flags.target, flags.force ? "force" : ""};
  for (const auto& [kind, pairs] : {std::pair{"set", flags.settings}, {"rename", flags.renames}}) {
    for (const std::string& pair : pairs) {
      const std::size_t equals = pair.find('=');
      if (equals == std::string::npos)
        throw InvalidInput(fmt::format("'{}' is not of the form NAME=VALUE", pair));
      arguments.insert(arguments.end(), {kind, pair.substr(0, equals), pair.substr(equals + 1)});
    }
  }
  hand_to_python("seamcheck.dumps", arguments);
}

}  // namespace seamcheck::cli
