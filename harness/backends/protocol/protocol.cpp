#include "harness/backends/protocol/protocol.hpp"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "core/text.hpp"

namespace seamcheck::backends {
namespace {

using Json = nlohmann::json;
using Numbers = std::vector<int64_t>;

constexpr int kProtocol = 1;

const std::vector<std::string>& status_names() {
  static const std::vector<std::string> names = {"ok", "unsupported", "refused", "error"};
  return names;
}

// A backend's message may be any bytes.
std::string line_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

const std::string& word(const Json& json, const char* key) {
  return json.at(key).get_ref<const std::string&>();
}

Json layout_json(const Layout& layout) {
  Json json;
  json["lengths"] = layout.lengths;
  json["padded"] = layout.padded;
  json["tail"] = layout.tail;
  return json;
}

Layout layout_of(const Json& json, Format format) {
  return {format, json.at("lengths").get<Numbers>(), json.at("padded").get<Numbers>(),
          json.at("tail").get<int64_t>()};
}

Json problem_json(const Problem& problem) {
  Json json;
  json["op"] = problem.op;
  json["dtype"] = to_string(problem.dtype);
  json["format"] = to_string(problem.layout.format);
  json["cp"] = problem.sharding.cp;
  json["sp"] = problem.sharding.sp;
  json["partition"] = to_string(problem.sharding.partition);
  json["scheme"] = to_string(problem.scheme);
  json["gradients"] = problem.gradients;
  json["deterministic"] = problem.deterministic;
  json["layout"] = layout_json(problem.layout);
  if (problem.key_layout) json["key_layout"] = layout_json(*problem.key_layout);
  Json& parameters = json["parameters"] = Json::object();
  for (const ParameterSpec& spec : problem.signature().parameters) {
    std::visit([&](const auto& value) { parameters[spec.name] = value; }, problem.value(spec.name));
  }
  json["extras"] = problem.extras;
  json["ignored_offsets"] = problem.ignored_offsets;
  return json;
}

Value value_of(const Json& json) {
  if (json.is_string()) return json.get<std::string>();
  if (json.is_number_integer()) return json.get<int64_t>();
  // JSON writes what is not finite as null.
  return json.is_null() ? std::numeric_limits<double>::quiet_NaN() : json.get<double>();
}

Problem problem_of(const Json& json) {
  const Format format = parse_format(word(json, "format"));
  Problem problem{.op = word(json, "op"),
                  .dtype = parse_dtype(word(json, "dtype")),
                  .layout = layout_of(json.at("layout"), format),
                  .sharding = {json.at("cp").get<int>(), json.at("sp").get<int>(),
                               parse_partition(word(json, "partition"))},
                  .scheme = parse_scheme(word(json, "scheme")),
                  .extras = json.at("extras").get<std::set<std::string>>(),
                  .gradients = json.at("gradients").get<bool>(),
                  .deterministic = json.at("deterministic").get<bool>(),
                  .ignored_offsets = json.at("ignored_offsets").get<Numbers>()};
  if (json.contains("key_layout")) problem.key_layout = layout_of(json.at("key_layout"), format);
  for (const auto& item : json.at("parameters").items()) {
    problem.parameters[item.key()] = value_of(item.value());
  }
  return problem;
}

bool same_tensors(const RankJob& one, const RankJob& other) {
  return std::equal(one.slots.begin(), one.slots.end(), other.slots.begin(), other.slots.end(),
                    [&](const Slot& a, const Slot& b) {
                      return a.name == b.name && a.dtype == b.dtype && a.shape == b.shape &&
                             a.strides == b.strides && a.is_output == b.is_output &&
                             a.offset - one.begin == b.offset - other.begin;
                    });
}

Json tensors_json(const RankJob& rank) {
  Json tensors = Json::array();
  for (const Slot& slot : rank.slots) {
    Json& json = tensors.emplace_back();
    json["name"] = slot.name;
    json["dtype"] = to_string(slot.dtype);
    json["shape"] = slot.shape;
    json["strides"] = slot.strides;
    json["offset"] = slot.offset - rank.begin;
    json["is_output"] = slot.is_output;
  }
  return tensors;
}

std::vector<RankJob> ranks_of(const Json& list) {
  std::vector<RankJob> ranks;
  std::vector<Slot> slots;  // With offsets from a rank's beginning.
  for (const Json& json : list) {
    if (json.contains("tensors")) {
      slots.clear();
      for (const Json& tensor : json.at("tensors")) {
        slots.push_back({word(tensor, "name"), parse_dtype(word(tensor, "dtype")),
                         tensor.at("shape").get<Numbers>(), tensor.at("strides").get<Numbers>(),
                         tensor.at("offset").get<int64_t>(), tensor.at("is_output").get<bool>()});
      }
    }
    ranks.push_back({json.at("begin").get<int64_t>(), json.at("end").get<int64_t>(), slots});
    for (Slot& slot : ranks.back().slots) slot.offset += ranks.back().begin;
  }
  return ranks;
}

}  // namespace

Outcome too_many_ranks(const Job& job, const BackendInfo& info) {
  return {.kind = Outcome::Kind::unsupported,
          .message = "the case needs " + std::to_string(job.ranks.size()) +
                     " ranks, but there are only " + std::to_string(info.max_ranks)};
}

bool fits(const Job& job, std::size_t arena_bytes) {
  return std::all_of(job.ranks.begin(), job.ranks.end(), [&](const RankJob& rank) {
    return 0 <= rank.begin && rank.begin <= rank.end &&
           rank.end <= static_cast<int64_t>(arena_bytes);
  });
}

double time_limit(const Job& job, double seconds) {
  constexpr double kBytesPerLimit = 32 << 20;
  constexpr double kFinite = 1e8;  // JSON has no infinity.
  double bytes = 0;
  for (const RankJob& rank : job.ranks) bytes += static_cast<double>(rank.end - rank.begin);
  return std::min(seconds * std::max(1.0, bytes / kBytesPerLimit), kFinite);
}

std::string encode(const Greeting& greeting) {
  Json json;
  json["status"] = greeting.failure ? "error" : "ok";
  json["protocol"] = kProtocol;
  json["message"] = greeting.failure.value_or("");
  json["name"] = greeting.info.name;
  json["device"] = greeting.info.device;
  json["flags"] = greeting.info.flags;
  json["max_ranks"] = greeting.info.max_ranks;
  json["features"] = greeting.info.features;
  return line_of(json);
}

Greeting decode_greeting(const std::string& line) {
  const Json json = Json::parse(line);
  if (word(json, "status") != "ok") return {.failure = json.value("message", "it gave no reason")};
  if (json.at("protocol").get<int>() != kProtocol) {
    return {.failure = "the worker speaks protocol " + line_of(json.at("protocol")) + ", not " +
                       std::to_string(kProtocol)};
  }
  BackendInfo info{.name = word(json, "name")};
  const auto read = [&](const char* key, auto& field) {
    if (json.contains(key)) json.at(key).get_to(field);
  };
  read("device", info.device);
  read("flags", info.flags);
  read("max_ranks", info.max_ranks);
  read("features", info.features);
  read("choices", info.choices);
  read("timeout_seconds", info.timeout_seconds);
  validate(info.features);
  return {.info = std::move(info)};
}

std::string encode(const Order& order, const Job& job) {
  Json json;
  json["command"] = order.run ? "run" : "supports";
  json["arena_bytes"] = order.arena_bytes;
  json["threads"] = order.threads;
  json["timeout_seconds"] = order.timeout_seconds;
  json["workspace_fill"] = job.workspace_fill;
  json["expect_refusal"] = job.expect_refusal;
  json["problem"] = problem_json(job.problem);
  Json& ranks = json["ranks"] = Json::array();
  const RankJob* previous = nullptr;
  for (const RankJob& rank : job.ranks) {
    Json& entry = ranks.emplace_back();
    entry["begin"] = rank.begin;
    entry["end"] = rank.end;
    if (previous == nullptr || !same_tensors(*previous, rank))
      entry["tensors"] = tensors_json(rank);
    previous = &rank;
  }
  return line_of(json);
}

Request decode_request(const std::string& line) {
  const Json json = Json::parse(line);
  return {.order = {.run = parse_choice("command", word(json, "command"), {"supports", "run"}) == 1,
                    .arena_bytes = json.at("arena_bytes").get<std::size_t>(),
                    .threads = json.at("threads").get<int>(),
                    .timeout_seconds = json.at("timeout_seconds").get<double>()},
          .job = {.problem = problem_of(json.at("problem")),
                  .ranks = ranks_of(json.at("ranks")),
                  .workspace_fill = json.at("workspace_fill").get<uint8_t>(),
                  .expect_refusal = json.at("expect_refusal").get<bool>()}};
}

std::string encode(const Reply& reply) {
  const Outcome& outcome = reply.outcome;
  Json json;
  json["status"] = status_names()[static_cast<std::size_t>(outcome.kind)];
  if (!outcome.message.empty()) json["message"] = outcome.message;
  if (!outcome.skipped.empty()) json["skipped"] = outcome.skipped;
  if (outcome.workspace_overrun) json["workspace_overrun"] = true;
  if (reply.restart) json["restart"] = true;
  return line_of(json);
}

Reply decode_reply(const std::string& line) {
  const Json json = Json::parse(line);
  if (json.contains("crashed_rank")) return {.crashed_rank = json.at("crashed_rank").get<int>()};
  const std::size_t kind = parse_choice("status", word(json, "status"), status_names());
  return {.outcome = {.kind = static_cast<Outcome::Kind>(kind),
                      .message = json.value("message", ""),
                      .skipped = json.value("skipped", std::set<std::string>{}),
                      .workspace_overrun = json.value("workspace_overrun", false)},
          .restart = json.value("restart", false)};
}

}  // namespace seamcheck::backends
