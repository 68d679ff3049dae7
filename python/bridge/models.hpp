// What the model check takes from the judge: its lengths, its known failures and its reports.
#pragma once

#include <nlohmann/json.hpp>

namespace seamcheck::python {

nlohmann::json seam_lengths();

// Before the work: removes earlier reports, and refuses other files and a bad list of failures.
nlohmann::json claim_report_files(const nlohmann::json& request);

// Writes the reports, and returns their text, their JSON and the exit code.
nlohmann::json publish_model(const nlohmann::json& request);

}  // namespace seamcheck::python
