// The C interface that the Python package calls: a JSON request in, a JSON reply out. An array
// crosses as its type, shape and address. The two sides ship together, so it has no version.
#include <cstring>
#include <functional>
#include <memory>
#include <nlohmann/json.hpp>

#include "core/aliases.hpp"
#include "core/error.hpp"
#include "core/features.hpp"
#include "core/files.hpp"
#include "core/plugin.h"
#include "core/text.hpp"
#include "core/version.hpp"
#include "harness/files/amend.hpp"
#include "harness/files/export.hpp"
#include "python/bridge/models.hpp"
#include "reference/placement.hpp"

namespace seamcheck::python {
namespace {

using Json = nlohmann::json;

struct Reply {
  std::string text;
  std::vector<Tensor> arrays;  // Those that `text` points into.

  Json lend(const Tensor& tensor) {
    arrays.push_back(tensor);
    return {{"dtype", to_string(tensor.dtype())},
            {"shape", tensor.shape()},
            {"address", reinterpret_cast<std::uintptr_t>(tensor.data())}};
  }
};

std::string text_at(const Json& json, const char* key) { return json.at(key).get<std::string>(); }

Tensor tensor_from(const Json& array) {
  Tensor tensor(parse_dtype(text_at(array, "dtype")), array.at("shape").get<Shape>());
  const auto* source = reinterpret_cast<const void*>(array.at("address").get<std::uintptr_t>());
  if (tensor.size() > 0) std::memcpy(tensor.data(), source, tensor.bytes());
  return tensor;
}

// Numbers among the attributes come as arrays too, since JSON has no NaN.
files::Archive archive_from(const Json& request) {
  files::Archive archive;
  for (const auto& [name, value] : request.at("attributes").items()) {
    archive.attributes[name] = value.is_string() ? files::text_attribute(value.get<std::string>())
                                                 : files::Attribute{.numbers = tensor_from(value)};
  }
  for (const auto& [path, array] : request.at("arrays").items()) {
    archive.arrays[path] = tensor_from(array);
  }
  return archive;
}

Json archive_json(const files::Archive& archive, Reply& reply) {
  Json json = {{"attributes", Json::object()}, {"arrays", Json::object()}};
  for (const auto& [name, value] : archive.attributes) {
    json["attributes"][name] = value.text ? Json(*value.text) : reply.lend(value.numbers);
  }
  for (const auto& [path, tensor] : archive.arrays) json["arrays"][path] = reply.lend(tensor);
  return json;
}

Json tensors_json(const std::vector<TensorSpec>& specs) {
  const std::vector<std::string> axes = {"query", "key", "sequence", "block", "shared", "rank"};
  const std::vector<std::string> roles = {"other", "log_sum_exp", "log_decay", "write_strength",
                                          "loss"};
  Json list = Json::array();
  for (const TensorSpec& spec : specs) {
    list.push_back(
        {{"name", spec.name},
         {"axis", axes.at(static_cast<std::size_t>(spec.axis))},
         {"role", roles.at(static_cast<std::size_t>(spec.role))},
         {"dims", spec.dims},
         {"has_heads", spec.has_heads},
         {"gradient_of", spec.gradient_of},
         {"optional", spec.optional},
         {"sharded", spec.is_sharded()},
         {"has_case_dtype", spec.storage == Storage::data},
         {"holds_block_ids", spec.comparison == Comparison::selection},
         {"is_index", spec.storage == Storage::index},
         {"optional_dim", {{"name", spec.optional_dim.name}, {"when", spec.optional_dim.when}}}});
  }
  return list;
}

Json list_signatures(const Json& /*request*/, Reply& /*reply*/) {
  Json ops;
  for (const Signature& op : signatures()) {
    Json& json = ops[op.name] = {{"inputs", tensors_json(op.inputs)},
                                 {"outputs", tensors_json(op.outputs)},
                                 {"sizes", Json::array()},
                                 {"options", Json::array()},
                                 {"flags", Json::array()},
                                 {"features", features_of(op)},
                                 {"moves_rows", op.moves_rows}};
    for (const ParameterSpec& spec : op.parameters) {
      json[spec.kind == ParameterSpec::Kind::size ? "sizes" : "options"].push_back(spec.name);
      if (spec.kind == ParameterSpec::Kind::flag) json["flags"].push_back(spec.name);
    }
  }
  return ops;
}

Json is_causal(const Json& request, Reply& /*reply*/) {
  Problem problem{.op = text_at(request, "op")};
  for (const auto& [name, value] : request.at("parameters").items()) {
    problem.set(name, value.get<std::string>());
  }
  return problem.signature().is_causal != nullptr && problem.signature().is_causal(problem);
}

// The words and numbers that C++ and Python share.
Json list_vocabulary(const Json& /*request*/, Reply& /*reply*/) {
  Json json = {{"formats", format_names()},
               {"partitions", partition_names()},
               {"flags",
                {{"strided", SEAMCHECK_STRIDED_TENSORS},
                 {"zero_padding", SEAMCHECK_ZERO_PADDING},
                 {"finite_padding", SEAMCHECK_FINITE_PADDING},
                 {"deterministic", SEAMCHECK_DETERMINISTIC},
                 {"bf16_accumulation", SEAMCHECK_BF16_ACCUMULATION},
                 {"score_dtype=data", SEAMCHECK_ROUNDED_SCORES},
                 {"score_dtype=bf16", SEAMCHECK_BF16_SCORES},
                 {"state_dtype=data", SEAMCHECK_ROUNDED_STATE},
                 {"state_dtype=bf16", SEAMCHECK_BF16_STATE},
                 {"sum_dtype=data", SEAMCHECK_ROUNDED_SUMS},
                 {"sum_dtype=bf16", SEAMCHECK_BF16_SUMS}}}};
  json["first_features"] = first_features();
  for (const Alias& alias : kAliases) json["aliases"][std::string(alias.theirs)] = alias.ours;
  for (const std::string_view name : kHarmlessArguments) json["harmless"].push_back(name);
  return json;
}

Sharding sharding_from(const Json& request) {
  const Sharding sharding{.cp = request.at("cp").get<int>(),
                          .sp = request.at("sp").get<int>(),
                          .partition = parse_partition(text_at(request, "partition"))};
  validate(sharding);
  return sharding;
}

Json pad_lengths(const Json& request, Reply& /*reply*/) {
  return padded_layout(parse_format(text_at(request, "format")), request.at("lengths").get<Shape>(),
                       sharding_from(request))
      .padded;
}

// For each row of the whole: its sequence, position, whether it is real, and its rank and row
// there.
Json place_rows(const Json& request, Reply& reply) {
  const Sharding sharding = sharding_from(request);
  const Layout layout{.format = parse_format(text_at(request, "format")),
                      .lengths = request.at("lengths").get<Shape>(),
                      .padded = request.at("padded").get<Shape>(),
                      .tail = request.at("tail").get<int64_t>()};
  validate(layout, sharding);
  const reference::Placement placement(layout, sharding);
  Tensor table(DType::int64, {layout.rows(), 5});
  int64_t* cell = table.as<int64_t>().data();
  for (const reference::RowOrigin& row : placement.origins()) {
    for (const int64_t value :
         {row.sequence, row.position, int64_t{row.real}, int64_t{row.rank}, row.local_row}) {
      *cell++ = value;
    }
  }
  return reply.lend(table);
}

Json evaluate(const Json& request, Reply& reply) {
  files::CaseFile call = files::read_call(archive_from(request));
  // A call that takes a cache, or its gradient, also gets the new one.
  std::set<std::string>& extras = call.observation.problem.extras;
  const Signature& op = call.observation.problem.signature();
  if ((extras.contains(op.first_state) || extras.contains("d" + op.last_state)) &&
      op.output(op.last_state)->optional) {
    extras.insert(op.last_state);
  }
  return archive_json(files::export_expected(call.observation), reply);
}

Json read_file(const Json& request, Reply& reply) {
  return archive_json(files::read_archive(text_at(request, "path")), reply);
}

Json write_file(const Json& request, Reply& /*reply*/) {
  files::Archive archive = archive_from(request);
  archive.attributes["seamcheck_format"] = files::integer_attribute(files::kFormat);
  write_file_atomically(text_at(request, "path"), files::serialize(archive));
  return {};
}

Json amend_attributes(const Json& request, Reply& /*reply*/) {
  files::amend_attributes(text_at(request, "path"), archive_from(request).attributes);
  return {};
}

Json amend_array(const Json& request, Reply& /*reply*/) {
  files::amend_array(text_at(request, "path"), text_at(request, "name"),
                     request.at("whole").get<Shape>(), request.at("start").get<Shape>(),
                     tensor_from(request.at("part")));
  return {};
}

Json answer(const Json& request, Reply& reply) {
  const std::map<std::string, std::function<Json(const Json&, Reply&)>> commands = {
      {"version", [](const Json&, Reply&) { return version(); }},
      {"dtype",
       [](const Json& json, Reply&) { return to_string(parse_dtype(text_at(json, "text"))); }},
      {"suggest",
       [](const Json& json, Reply&) {
         return suggestion(text_at(json, "word"), json.at("known").get<std::vector<std::string>>());
       }},
      {"seam_lengths", [](const Json&, Reply&) { return seam_lengths(); }},
      {"claim_reports", [](const Json& json, Reply&) { return claim_report_files(json); }},
      {"publish_model", [](const Json& json, Reply&) { return publish_model(json); }},
      {"signatures", list_signatures},
      {"vocabulary", list_vocabulary},
      {"is_causal", is_causal},
      {"pad", pad_lengths},
      {"place", place_rows},
      {"evaluate", evaluate},
      {"read", read_file},
      {"write", write_file},
      {"amend_attributes", amend_attributes},
      {"amend_array", amend_array}};
  return commands.at(text_at(request, "command"))(request, reply);
}

}  // namespace
}  // namespace seamcheck::python

#pragma GCC visibility push(default)
extern "C" {

using seamcheck::python::Reply;

// The reply is {"result": ...}, {"invalid": MESSAGE} or {"error": MESSAGE}; null if memory ran out.
void* seamcheck_call(const char* request) try {
  using seamcheck::python::Json;
  auto reply = std::make_unique<Reply>();
  Json json;
  try {
    json = {{"result", seamcheck::python::answer(Json::parse(request), *reply)}};
  } catch (const seamcheck::InvalidInput& error) {
    json = {{"invalid", error.what()}};
  } catch (const std::exception& error) {
    json = {{"error", error.what()}};
  }
  reply->text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  return reply.release();
} catch (const std::exception&) {
  return nullptr;
}

const char* seamcheck_reply_text(const void* reply) {
  return static_cast<const Reply*>(reply)->text.c_str();
}

void seamcheck_reply_release(void* reply) { delete static_cast<Reply*>(reply); }
}
#pragma GCC visibility pop
