include(Embed)

find_file(SEAMCHECK_CHART_JS NAMES chart.umd.min.js chart.umd.js chart.min.js
          PATH_SUFFIXES share/javascript/chart.js lib/node_modules/chart.js/dist
          DOC "The browser bundle of Chart.js 3 or 4, for the dashboard")
if(NOT SEAMCHECK_CHART_JS)
  message(STATUS "No Chart.js found: `seamcheck perf dashboard` will need --chart-library")
endif()

seamcheck_library(perf PRIVATE seamcheck::core seamcheck::page)
seamcheck_embed(seamcheck_perf dashboard_assets.hpp
  chart_js "${SEAMCHECK_CHART_JS}"
  body_html dashboard/body.html
  model_js dashboard/model.js
  charts_js dashboard/charts.js
  main_js dashboard/main.js)
