add_subdirectory(page)

seamcheck_library(report PUBLIC seamcheck::judge PRIVATE seamcheck::page)

include(Embed)
seamcheck_embed(seamcheck_report report_assets.hpp
  body_html html/body.html
  heat_map_js html/heat_map.js
  main_js html/main.js)
