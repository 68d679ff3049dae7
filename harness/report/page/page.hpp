// The frame of a self-contained page, shared by the dashboard and the conformance report.
//
// A page is fixed markup, JSON data and scripts. Users' text travels only in the data, and the
// scripts place it only in text nodes, so it can never become markup.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace seamcheck::page {

using Json = nlohmann::ordered_json;

struct Page {
  std::string_view title;  // markup, like `body`: never users' text
  std::string_view body;
  const Json& data;  // scripts see `data`, with null for NaN and the infinities
  std::vector<std::string_view> scripts;  // run in order, after page.js
};

std::string render(const Page& page);

// As it stands in a page: safe inside a script element.
std::string serialize(const Json& data);

// To `digits` significant digits.
double rounded(double value, int digits);

template <typename Range, typename ToJson>
Json json_array(const Range& items, const ToJson& to_json) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(to_json(item));
  return array;
}

}  // namespace seamcheck::page
