#include "harness/report/page/page.hpp"

#include <fmt/core.h>

#include <cmath>

#include "page_assets.hpp"

namespace seamcheck::page {

std::string render(const Page& page) {
  // The policy forbids every fetch, so the page is the same offline.
  std::string html =
      fmt::format(R"(<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>{}</title>
<style>
{}</style>
</head>
<body>
<noscript>This page needs JavaScript.</noscript>
{}<script type="application/json" id="data">{}</script>
<script>
{}</script>
)",
                  page.title, assets::style_css, page.body, page.data, assets::page_js);
  for (const std::string_view script : page.scripts) {
    html += fmt::format("<script>\n{}\n</script>\n", script);
  }
  return html + "</body>\n</html>\n";
}

std::string json_string(std::string_view text) {
  std::string quoted = "\"";
  for (const char c : text) {
    if (c == '"' || c == '\\') {
      quoted += {'\\', c};
    } else if (static_cast<unsigned char>(c) < ' ' || c == '<' || c == '>' || c == '&') {
      quoted += fmt::format("\\u{:04x}", static_cast<int>(c));
    } else {
      quoted += c;
    }
  }
  return quoted + '"';
}

std::string json_number(double value, int digits) {
  if (std::isnan(value)) return "null";
  if (std::isinf(value)) return value > 0 ? "1e999" : "-1e999";
  std::string text = fmt::format("{:.{}g}", value, digits);
  if (const std::size_t exponent = text.find("e+0"); exponent != std::string::npos) {
    text.erase(exponent + 1, 2);
  }
  return text;
}

std::string json_object(const JsonMembers& members) {
  std::string text = "{";
  for (const auto& [key, value] : members) {
    if (text.size() > 1) text += ',';
    text += json_string(key) + ':';
    text += value;
  }
  text += '}';
  return text;
}

}  // namespace seamcheck::page
