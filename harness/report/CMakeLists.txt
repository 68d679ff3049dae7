seamcheck_library(report
  PUBLIC seamcheck::judge
  PRIVATE nlohmann_json::nlohmann_json)
