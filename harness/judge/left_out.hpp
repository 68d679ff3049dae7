#pragma once

#include <map>
#include <string>
#include <vector>

#include "cases/case.hpp"
#include "harness/judge/verdict.hpp"

namespace seamcheck {

// For each op among `cases`: the features, cp sizes and outputs of its standard matrix on which no
// verdict has evidence. The verdicts are those of the first cases.
std::map<std::string, std::vector<std::string>> left_out_of(const std::vector<Case>& cases,
                                                            const std::vector<Verdict>& verdicts);

}  // namespace seamcheck
