#pragma once

#include <string>

#include "harness/judge/verdict.hpp"

namespace seamcheck {

// One failure, with its diagnosis and the command that repeats it.
std::string render_failure(const Verdict& verdict);

// The failures by kind, the reasons for unsupported cases, and a closing table by op.
std::string render_text(const Report& report);

// What a reader must know beside the counts: what was left out, and why a pass is no success.
std::string render_caveats(const Report& report);

std::string render_json(const Report& report);
std::string render_junit(const Report& report);
// One self-contained page.
std::string render_html(const Report& report);

}  // namespace seamcheck
