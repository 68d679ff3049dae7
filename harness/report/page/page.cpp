#include "harness/report/page/page.hpp"

#include <fmt/core.h>

#include <charconv>

#include "page_assets.hpp"

namespace seamcheck::page {

std::string serialize(const Json& data) {
  std::string text;
  for (const char c : data.dump(-1, ' ', false, Json::error_handler_t::replace)) {
    if (c == '<') {
      text += "\\u003c";  // It can stand only in a string, where it might close the element.
    } else {
      text += c;
    }
  }
  return text;
}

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
                  page.title, assets::style_css, page.body, serialize(page.data), assets::page_js);
  for (const std::string_view script : page.scripts) {
    html += fmt::format("<script>\n{}\n</script>\n", script);
  }
  return html + "</body>\n</html>\n";
}

double rounded(double value, int digits) {
  const std::string text = fmt::format("{:.{}g}", value, digits);
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value;
}

}  // namespace seamcheck::page
