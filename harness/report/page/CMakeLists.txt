include(Embed)

seamcheck_library(page PUBLIC "$<BUILD_INTERFACE:nlohmann_json::nlohmann_json>")
seamcheck_embed(seamcheck_page page_assets.hpp style_css style.css page_js page.js)
