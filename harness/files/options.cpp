#include "harness/files/options.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "core/aliases.hpp"
#include "core/error.hpp"
#include "core/features.hpp"
#include "core/text.hpp"

namespace seamcheck::files {
namespace {

using Names = std::vector<std::string>;

// Those that change a verdict, for every op.
Names common_settings() {
  return {"cp",         "sp",           "partition",           "zero_padding",
          "accumulate", "dump_id",      "cu_seqlens",          "cu_seqlens_padded",
          "seqlens",    "cu_seqlens_k", "cu_seqlens_k_padded", "seqlens_k"};
}

bool is_reserved(const std::string& name) {
  static const std::set<std::string> others = {
      "seamcheck_format", "op",          "format",        "dtype", "descriptor", "origin",
      "scheme",           "call",        "deterministic", "group", "rank",       "padding_rows",
      "score_dtype",      "state_dtype", "sum_dtype"};
  return others.contains(name) || std::ranges::count(common_settings(), name) > 0;
}

bool is_loss_convention(const Problem& problem, const std::string& name) {
  return problem.op == "loss" && (name == "loss" || name == "gradients");
}

template <class Specs>
Names names_of(const Specs& specs) {
  Names names;
  names.reserve(specs.size());
  for (const auto& spec : specs) names.push_back(spec.name);
  return names;
}

std::string required(const Settings& settings, const std::string& name, const char* example) {
  if (const auto text = settings.text(name)) return *text;
  throw InvalidInput(
      fmt::format("there is no root attribute {0}; add one, such as {0}=\"{1}\"", name, example));
}

int rank_count(const Settings& settings, const std::string& name) {
  const int64_t count = parse_integer(name, settings.text(name).value_or("1"));
  if (count >= 1 && count <= kMaxRanks) return static_cast<int>(count);
  throw InvalidInput(fmt::format("{}={} must be between 1 and {}", name, count, kMaxRanks));
}

bool is_misspelling(const std::string& name, const std::string& known) {
  return name.size() > 3 && suggestion(name, {known}).starts_with("Did you mean");
}

// Whether an op of format 1 has gained this option or optional tensor since.
bool is_addition(const Signature& op, const std::string& name) {
  if (!first_features().contains(op.name)) return false;
  if (const ParameterSpec* spec = op.parameter(name)) {
    return !knows_parameter(first_features(), op, *spec);
  }
  const TensorSpec* spec = op.input(name) != nullptr ? op.input(name) : op.output(name);
  return spec != nullptr && spec->optional && !first_features().contains(op.name + "." + name);
}

// The setting that `name` may stand for, as "casual" and "is_causal" do for "causal".
std::optional<std::string> likely_meaning(const std::string& name, const Problem& problem,
                                          const Settings& settings) {
  Names absent;
  Names additions;
  for (const ParameterSpec& spec : problem.signature().parameters) {
    if (spec.kind != ParameterSpec::Kind::size) absent.push_back(spec.name);
    if (is_addition(problem.signature(), spec.name)) additions.push_back(spec.name);
  }
  for (const std::string& known : common_settings()) {
    const bool is_offsets = known.starts_with("cu_");
    if (!is_offsets || problem.layout.format == Format::thd) absent.push_back(known);
  }
  std::erase_if(absent, [&](const std::string& known) { return settings.has(known); });
  for (const std::string& known : absent) {
    if (known.size() > 3 && is_misspelling(name, known)) return known;
  }
  // A shared word is too weak a sign to refuse a file that an earlier release judged.
  std::erase_if(absent,
                [&](const std::string& known) { return std::ranges::count(additions, known) > 0; });
  const Names words = split(name, "_- .");
  for (const std::string& known : absent) {
    const std::string stem = split(known, "_").front();
    if (stem != "dump" && std::ranges::count(words, stem) > 0) return known;
  }
  return std::nullopt;
}

std::string family_of(const std::string& op) { return split(op, "_").front(); }

// Frameworks hand one set of options to every layer, so some that belong to other ops are harmless.
// Only the options of format 1 count, so that a later op never changes the verdict on a file.
void refuse_option_of_other_op(const std::string& name, const std::string& text,
                               const Problem& problem) {
  const Signature& own = problem.signature();
  const Signature* owner = nullptr;
  for (const Signature& other : signatures()) {
    const ParameterSpec* spec = other.parameter(name);
    if (spec == nullptr || spec->kind == ParameterSpec::Kind::size) continue;
    if (!knows_parameter(first_features(), other, *spec)) continue;
    if (family_of(other.name) == family_of(own.name)) return;
    if (name == "causal" && own.is_causal != nullptr) {
      if (parse_flag(name, text)) return;
    } else if (own.moves_rows || spec->parse(text) == spec->fallback) {
      return;
    }
    owner = &other;
  }
  if (owner == nullptr) return;
  throw InvalidInput(fmt::format("{}={} is an option of {}, and is not modelled for {}", name, text,
                                 owner->name, own.name));
}

bool is_switched_off(const std::string& text) {
  const std::string word = normalized(text);
  return word == "0" || word == "0.0" || word == "false" || word == "none";
}

void refuse_tensor_outside_groups(const std::string& path, const Signature& signature) {
  const Names parts = split(normalized(path), "/");
  if (parts.empty()) return;
  if (!signature.input(parts.back()) && !signature.output(parts.back())) return;
  throw InvalidInput(
      fmt::format("/{0} is in no known group; store it as /{1}/{2}, or a shard as /rank<r>/{1}/{2}",
                  path, signature.input(parts.back()) ? "inputs" : "outputs", parts.back()));
}

void review_unknown_setting(const std::string& name, const Problem& problem, Contents& contents) {
  const std::string text = contents.settings.first_text(name);
  if (!is_switched_off(text)) refuse_unmodelled_option(name);
  refuse_tensor_outside_groups(name, problem.signature());
  refuse_option_of_other_op(name, text, problem);
  if (const auto known = likely_meaning(name, problem, contents.settings)) {
    if (name == "sliding_window") {
      throw InvalidInput(
          "sliding_window=W counts the query itself, and window_left does not; in its place, store "
          "window_left = W - 1");
    }
    throw InvalidInput(fmt::format("{} has no option '{}'. Did you mean '{}'? Rename or remove it.",
                                   problem.op, name, *known));
  }
  if (is_switched_off(text)) return contents.notes.push_back(name + " is off, and was ignored");
  contents.notes.push_back(
      fmt::format("'{}' means nothing to {}, and was ignored", name, problem.op));
}

void review_strays(const Problem& problem, Contents& contents) {
  std::set<std::string> tops;
  for (const std::string& path : contents.strays) {
    const std::string top = path.substr(0, path.find('/'));
    const std::string last = normalized(path.substr(path.rfind('/') + 1));
    refuse_tensor_outside_groups(path, problem.signature());
    refuse_unmodelled_option(last);
    const bool is_ignored = last.starts_with("cu_") && problem.layout.format != Format::thd;
    if (!is_ignored && (is_reserved(last) || problem.signature().parameter(last) != nullptr)) {
      throw InvalidInput(fmt::format(
          "/{} belongs at the root, as one value or one list of integers; offsets are global",
          path));
    }
    tops.insert(top);
  }
  for (const std::string& top : tops) {
    contents.notes.push_back(fmt::format("/{} holds data that were ignored", top));
  }
}

void review_inner_attributes(const Problem& problem, Contents& contents) {
  for (const auto& [given, path] : contents.inner_attributes) {
    std::string name = normalized(given);
    if (name == "window_size" || name == "sliding_window") name = "window_left";
    for (const Alias& alias : kAliases) {
      if (alias.theirs == name) name = alias.ours;
    }
    const ParameterSpec* option = problem.signature().parameter(name);
    if (option != nullptr && option->kind != ParameterSpec::Kind::size &&
        !contents.settings.has(name)) {
      throw InvalidInput(fmt::format(
          "/{} has the attribute '{}', but options are read only at the root; state {} there", path,
          given, name));
    }
  }
  if (contents.inner_attributes.empty()) return;
  const auto& [name, path] = *contents.inner_attributes.begin();
  contents.notes.push_back(
      fmt::format("attributes below the root were ignored, such as '{}' of /{}", name, path));
}

void refuse_unknown_tensors(const StoredTensors& tensors, const Signature& signature,
                            bool are_inputs) {
  const Names known = names_of(are_inputs ? signature.inputs : signature.outputs);
  for (const auto& [name, tensor] : tensors) {
    if (std::ranges::count(known, name) > 0) continue;
    const std::string& path = tensor.first().path;
    if ((are_inputs ? signature.output(name) : signature.input(name)) != nullptr) {
      throw InvalidInput(fmt::format("/{0}: {1} is an {2} of {3}; move it to the group {2}s", path,
                                     name, are_inputs ? "output" : "input", signature.name));
    }
    refuse_unmodelled_option(name);
    throw InvalidInput(fmt::format(
        "/{}: {} has no {} '{}'. {}", path, signature.name, are_inputs ? "input" : "output", name,
        is_reserved(name) ? "It belongs at the root." : suggestion(name, known)));
  }
}

void require_input(const TensorSpec& spec, const Problem& problem, bool has_forward_output) {
  if (spec.is_gradient()) {
    throw InvalidInput(fmt::format(
        "there is a gradient among the outputs, but no /inputs/{0}; add {0}, the gradient that "
        "was passed in for {1}",
        spec.name, spec.gradient_of));
  }
  // Where rows are moved, the adjoint does not depend on them.
  if (problem.signature().moves_rows && !has_forward_output) return;
  throw InvalidInput(fmt::format("{} needs /inputs/{}, which is missing", problem.op, spec.name));
}

}  // namespace

Problem read_options(Contents& contents) {
  const Settings& settings = contents.settings;
  // The file's writer knows that it lacks something that the call had.
  if (settings.has("seamcheck_refusal"))
    throw InvalidInput(settings.first_text("seamcheck_refusal"));
  Problem problem;
  problem.op = signature_of(normalized(required(settings, "op", "attention"))).name;
  problem.layout.format = parse_format(required(settings, "format", "thd"));
  problem.dtype = parse_dtype(required(settings, "dtype", "bf16"));
  problem.sharding = {.cp = rank_count(settings, "cp"),
                      .sp = rank_count(settings, "sp"),
                      .partition = parse_partition(settings.text("partition").value_or("zigzag"))};
  validate(problem.sharding);
  if (const auto scheme = settings.text("scheme")) problem.scheme = parse_scheme(*scheme);
  problem.deterministic = parse_flag("deterministic", settings.text("deterministic").value_or("0"));

  for (const std::string& name : settings.names()) {
    // Frameworks write None or False for what they do not use.
    if (is_addition(problem.signature(), name) && is_switched_off(settings.first_text(name)))
      continue;
    if (problem.signature().parameter(name) != nullptr) {
      problem.set(name, settings.text(name).value_or(""));
    } else if (!is_reserved(name) && !is_loss_convention(problem, name)) {
      review_unknown_setting(name, problem, contents);
    }
  }
  review_strays(problem, contents);
  review_inner_attributes(problem, contents);
  return problem;
}

Promises read_promises(const Settings& settings, DType data) {
  const auto held_in = [&](const std::string& name) {
    const std::string text = settings.text(name).value_or("fp32");
    if (normalized(text) == "data") return is_float(data) ? data : DType::fp32;
    const DType dtype = parse_dtype(text);
    if (!is_float(dtype)) throw InvalidInput(name + " must be a float type");
    return dtype;
  };
  return {.zero_padding = parse_flag("zero_padding", settings.text("zero_padding").value_or("0")),
          .accumulate = held_in("accumulate"),
          .score_dtype = held_in("score_dtype"),
          .state_dtype = held_in("state_dtype"),
          .sum_dtype = held_in("sum_dtype")};
}

void choose_tensors(Contents& contents, Problem& problem) {
  const Signature& signature = problem.signature();
  refuse_unknown_tensors(contents.inputs, signature, true);
  refuse_unknown_tensors(contents.outputs, signature, false);
  // With no outputs, as when the reference is called, the inputs tell what is wanted.
  bool has_forward_output = contents.outputs.empty();
  for (const auto& [name, tensor] : contents.inputs) {
    if (contents.outputs.empty() && signature.input(name)->is_gradient()) problem.gradients = true;
  }
  for (const auto& [name, tensor] : contents.outputs) {
    const TensorSpec& spec = *signature.output(name);
    (spec.is_gradient() ? problem.gradients : has_forward_output) = true;
    if (spec.optional) problem.extras.insert(name);
    const TensorSpec* primal = signature.input(spec.gradient_of);
    if (primal != nullptr && primal->optional) problem.extras.insert(primal->name);
  }
  for (const TensorSpec& spec : signature.inputs) {
    if (spec.is_gradient() && !problem.gradients) {
      if (contents.inputs.erase(spec.name) > 0 && !spec.optional) {
        contents.notes.push_back(fmt::format(
            "the backward pass was not judged: there is {}, but no gradient among the outputs",
            spec.name));
      }
    } else if (contents.inputs.contains(spec.name)) {
      if (spec.optional) problem.extras.insert(spec.name);
    } else if (!spec.optional || (spec.name == "sinks" && problem.extras.contains(spec.name))) {
      // Other optional inputs are 0 if only their gradient is given, but a sink of 0 is a sink.
      require_input(spec, problem, has_forward_output);
    }
  }
}

}  // namespace seamcheck::files
