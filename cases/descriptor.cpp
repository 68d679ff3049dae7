#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "cases/case.hpp"
#include "cases/fill.hpp"
#include "cases/words.hpp"
#include "core/error.hpp"
#include "core/text.hpp"

namespace seamcheck {
namespace {

using cases::read_lengths;
using cases::read_words;
using cases::Words;
using cases::write_lengths;

std::vector<std::string> poison_names() { return {"nan", "large", "zero"}; }
std::vector<std::string> memory_names() { return {"dense", "strided", "fused", "broadcast"}; }
std::vector<std::string> expect_names() { return {"pass", "refuse"}; }
std::vector<std::string> probe_names() {
  return {"none", "isolation", "causality", "repeat", "history", "split"};
}

DType default_dtype(const Signature& op) { return op.moves_rows ? DType::int64 : DType::bf16; }

struct Field {
  std::string key;
  std::string value;
  bool shown;
};

void add_layout(std::vector<Field>& fields, const Layout& layout, const Sharding& sharding,
                const std::string& suffix, bool shown) {
  const bool batched = layout.format != Format::thd;
  const int64_t multiple = sharding.length_multiple();
  const bool needs_no_padding = layout.padded == layout.lengths &&
                                layout.axis_length() % sharding.ranks() == 0 && layout.tail == 0 &&
                                std::all_of(layout.padded.begin(), layout.padded.end(),
                                            [&](int64_t length) { return length % multiple == 0; });
  fields.push_back({"lens" + suffix, write_lengths(layout.lengths), shown});
  fields.push_back({"padded" + suffix,
                    batched ? std::to_string(layout.axis_length()) : write_lengths(layout.padded),
                    shown && !needs_no_padding});
  fields.push_back({"tail" + suffix, std::to_string(layout.tail), shown && layout.tail != 0});
}

// Every key of a case, in the order in which it is written.
std::vector<Field> fields_of(const Case& c) {
  const Problem& problem = c.problem;
  const Sharding& sharding = problem.sharding;
  std::vector<Field> fields = {{"op", problem.op, false},
                               {"format", to_string(problem.layout.format), true},
                               {"dtype", to_string(problem.dtype), true}};
  const auto add = [&](const char* key, const std::string& value, std::string_view fallback) {
    fields.push_back({key, value, value != fallback});
  };
  add_layout(fields, problem.layout, sharding, "", true);
  add_layout(fields, problem.keys(), sharding, "_k", problem.key_layout.has_value());
  add("offsets", fmt::format("{}", fmt::join(problem.ignored_offsets, ",")), "");
  add("cp", std::to_string(sharding.cp), "");
  add("sp", std::to_string(sharding.sp), "1");
  add("partition", to_string(sharding.partition), "zigzag");
  add("scheme", to_string(problem.scheme), "auto");
  for (const ParameterSpec& spec : problem.signature().parameters) {
    const std::string value = to_string(problem.value(spec.name));
    const bool is_free_size = spec.kind == ParameterSpec::Kind::size && spec.derive == nullptr;
    fields.push_back(
        {spec.name, value, is_free_size || value != to_string(spec.default_for(problem))});
  }
  add("with", fmt::format("{}", fmt::join(problem.extras, ",")), "");
  add("grad", problem.gradients ? "1" : "0", "0");
  add("deterministic", problem.deterministic ? "1" : "0", "0");
  add("data", c.data, fill_names(problem.op)[0]);
  add("seed", std::to_string(c.seed), "0");
  add("poison", poison_names()[static_cast<int>(c.poison)], "nan");
  add("memory", memory_names()[static_cast<int>(c.memory)], "dense");
  add("probe", probe_names()[static_cast<int>(c.probe)], "none");
  add("sample", std::to_string(c.sample), "0");
  add("expect", c.expect_refusal ? "refuse" : "pass", "pass");
  return fields;
}

std::vector<std::string> keys_of(const Signature& op) {
  std::vector<std::string> keys;
  for (const Field& field : fields_of({.problem = {.op = op.name}})) keys.push_back(field.key);
  return keys;
}

// Hands out each key's value once.
class Reader {
 public:
  explicit Reader(std::string_view line) : words_(read_words(line)) {}

  const Words& remaining() const { return words_; }
  bool has(const std::string& key) const { return words_.contains(key); }

  std::string take(const std::string& key, const std::string& fallback) {
    const auto node = words_.extract(key);
    return node.empty() ? fallback : node.mapped();
  }

  int64_t take_count(const std::string& key, int64_t fallback, int64_t least, int64_t most) {
    if (!has(key)) return fallback;
    const int64_t count = parse_integer(key, take(key, ""));
    if (count >= least && count <= most) return count;
    throw InvalidInput(fmt::format("{} must be from {} to {}, not {}", key, least, most, count));
  }

  template <class Enum>
  Enum take_choice(const std::string& key, const std::vector<std::string>& names) {
    return static_cast<Enum>(has(key) ? parse_choice(key, take(key, ""), names) : 0);
  }

  Layout take_layout(Format format, const Sharding& sharding, const std::string& suffix,
                     const std::string& fallback) {
    Layout layout = padded_layout(
        format, read_lengths("lens" + suffix, take("lens" + suffix, fallback)), sharding);
    if (has("padded" + suffix)) {
      layout.padded = read_lengths("padded" + suffix, take("padded" + suffix, ""));
      if (format != Format::thd && layout.padded.size() == 1) {
        layout.padded.resize(layout.lengths.size(), int64_t{layout.padded[0]});
      }
    }
    layout.tail = take_count("tail" + suffix, 0, 0, kMaxRows);
    return layout;
  }

 private:
  Words words_;
};

void read_problem(Reader& reader, Problem& problem) {
  const Signature& op = problem.signature();
  problem.dtype = parse_dtype(reader.take("dtype", to_string(default_dtype(op))));
  problem.sharding = {.cp = static_cast<int>(reader.take_count("cp", 1, 1, kMaxRanks)),
                      .sp = static_cast<int>(reader.take_count("sp", 1, 1, kMaxRanks)),
                      .partition = parse_partition(reader.take("partition", "zigzag"))};
  const Format format = parse_format(reader.take("format", "thd"));
  problem.layout = reader.take_layout(format, problem.sharding, "", "7,11");
  if (reader.has("lens_k") || reader.has("padded_k") || reader.has("tail_k")) {
    problem.key_layout =
        reader.take_layout(format, problem.sharding, "_k", write_lengths(problem.layout.lengths));
  }
  problem.ignored_offsets = read_lengths("offsets", reader.take("offsets", ""));
  if (format == Format::thd && !problem.ignored_offsets.empty()) {
    throw InvalidInput("offsets= is for bshd and sbhd, which ignore it; under thd, give lens=");
  }
  problem.scheme = parse_scheme(reader.take("scheme", "auto"));
  for (const std::string& name : split(reader.take("with", ""), ",")) problem.extras.insert(name);
  problem.gradients = parse_flag("grad", reader.take("grad", "0"));
  problem.deterministic = parse_flag("deterministic", reader.take("deterministic", "0"));
}

// An invalid case must still have tensors that can be laid out and handed to a backend.
void require_invalid(const Problem& problem) {
  for (Layout layout : {problem.layout, problem.keys()}) {
    std::fill(layout.lengths.begin(), layout.lengths.end(), 0);
    validate(layout, {});
  }
  try {
    validate(problem);
  } catch (const InvalidInput&) {
    return;
  }
  throw InvalidInput("expect=refuse is given, but the case is valid");
}

// The spelling that fields_of() gives.
std::string canonical(const std::string& key, const std::string& value) {
  if (key == "op") return signature_of(value).name;
  if (key == "format") return to_string(parse_format(value));
  if (key == "dtype") return to_string(parse_dtype(value));
  if (key == "partition") return to_string(parse_partition(value));
  if (key == "scheme") return to_string(parse_scheme(value));
  if (key == "cp" || key == "sp") return std::to_string(parse_integer(key, value));
  if (key == "grad" || key == "deterministic") return parse_flag(key, value) ? "1" : "0";
  for (const auto& [name, choices] : {std::pair{"poison", poison_names()},
                                      {"memory", memory_names()},
                                      {"probe", probe_names()},
                                      {"expect", expect_names()}}) {
    if (key == name) return choices[parse_choice(key, value, choices)];
  }
  if (key.starts_with("lens")) return write_lengths(read_lengths(key, value));
  // Ops may give one name to different options, so a value need only suit one of them.
  std::optional<InvalidInput> refusal;
  for (const Signature& op : signatures()) {
    try {
      if (const ParameterSpec* spec = op.parameter(key)) return to_string(spec->parse(value));
    } catch (const InvalidInput& error) {
      if (!refusal) refusal = error;
    }
  }
  if (refusal) throw InvalidInput(*refusal);
  return value;
}

}  // namespace

std::string describe(const Case& c) {
  std::string line = c.problem.op;
  for (const Field& field : fields_of(c)) {
    if (field.shown) line += " " + field.key + "=" + field.value;
  }
  return line;
}

Case parse_case(std::string_view descriptor) {
  Reader reader(descriptor);
  if (!reader.has("op")) {
    throw InvalidInput("a descriptor starts with an op, as in 'roll format=thd lens=7,11 cp=2'");
  }
  const Signature& op = signature_of(reader.take("op", ""));
  Case c{.problem = {.op = op.name}};
  read_problem(reader, c.problem);
  const std::vector<std::string> fills = fill_names(op.name);
  c.data = fills[reader.take_choice<std::size_t>("data", fills)];
  c.seed = reader.take_count("seed", 0, 0, std::numeric_limits<int64_t>::max());
  c.poison = reader.take_choice<Poison>("poison", poison_names());
  c.memory = reader.take_choice<Memory>("memory", memory_names());
  c.probe = reader.take_choice<Probe>("probe", probe_names());
  c.sample = reader.take_count("sample", 0, 0, kMaxRows);
  c.expect_refusal = reader.take_choice<bool>("expect", expect_names());
  for (const auto& [key, value] : reader.remaining()) {
    if (op.parameter(key) == nullptr) {
      refuse_unmodelled_option(key);
      if (key.find("seqlens") != std::string::npos) {
        throw InvalidInput(fmt::format(
            "a descriptor has no key '{}'; it takes lengths, as lens=7,11 for offsets 0,7,18, and "
            "padded= for the padded ones",
            key));
      }
      throw InvalidInput(
          fmt::format("{} has no key '{}'. {}", op.name, key, suggestion(key, keys_of(op))));
    }
    c.problem.set(key, value);
  }
  if (c.expect_refusal) {
    require_invalid(c.problem);
  } else {
    validate(c.problem);
  }
  return c;
}

Pattern::Pattern(std::string_view text) {
  std::set<std::string> known;
  for (const Signature& op : signatures()) {
    for (const std::string& key : keys_of(op)) known.insert(key);
  }
  for (const auto& [key, values] : read_words(text)) {
    if (!known.contains(key)) {
      throw InvalidInput(fmt::format("no case has the key '{}'. {}", key,
                                     suggestion(key, {known.begin(), known.end()})));
    }
    if (values.empty()) wanted_[key].emplace_back();
    for (const std::string& value : split(values, "|"))
      wanted_[key].push_back(canonical(key, value));
  }
}

bool Pattern::matches(const Case& c) const {
  if (wanted_.empty()) return true;
  std::size_t met = 0;
  for (const Field& field : fields_of(c)) {
    const auto wanted = wanted_.find(field.key);
    if (wanted == wanted_.end()) continue;
    if (std::count(wanted->second.begin(), wanted->second.end(), field.value) == 0) return false;
    ++met;
  }
  return met == wanted_.size();
}

std::string reference_key(const Case& c) {
  static const std::set<std::string> arrangement = {"format",    "offsets",      "cp",     "sp",
                                                    "partition", "scheme",       "poison", "probe",
                                                    "memory",    "deterministic"};
  const bool reads_padding = c.problem.signature().moves_rows;
  std::string key;
  for (const Field& field : fields_of(c)) {
    if (field.value == "broadcast") key += "broadcast ";  // It changes the data too.
    const bool is_padding = field.key.starts_with("padded") || field.key.starts_with("tail");
    if (arrangement.contains(field.key) || (is_padding && !reads_padding)) continue;
    key += field.value + " ";
  }
  // A sample's rows include the edges of ranks.
  return c.sample > 0 ? describe(c) : key;
}

}  // namespace seamcheck
