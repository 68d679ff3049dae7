// The frame of a self-contained page, shared by the dashboard and the conformance report.
//
// A page is fixed markup, JSON data and scripts. Users' text travels only in the data, and the
// scripts place it only in text nodes, so it can never become markup.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace seamcheck::page {

struct Page {
  std::string_view title;  // markup, like `body`: never users' text
  std::string_view body;
  std::string_view data;                  // JSON from the functions below; scripts see `data`
  std::vector<std::string_view> scripts;  // run in order, after page.js
};

std::string render(const Page& page);

// Safe inside a script element.
std::string json_string(std::string_view text);

// Rounds to `digits` significant digits. NaN is null; an infinity stays one in JavaScript.
std::string json_number(double value, int digits = 12);

// Keys, each with a value that is JSON already.
using JsonMembers = std::vector<std::pair<std::string_view, std::string>>;
std::string json_object(const JsonMembers& members);

template <typename Range, typename ToJson>
std::string json_array(const Range& items, const ToJson& to_json) {
  std::string text = "[";
  for (const auto& item : items) {
    if (text.size() > 1) text += ',';
    text += to_json(item);
  }
  text += ']';
  return text;
}

}  // namespace seamcheck::page
