// The four charts of one benchmark.
"use strict";

const PEER_COLORS = ["#d9730d", "#9457d6", "#0f9b8e", "#cc4b8f", "#8a8f1c"];
let liveCharts = [];

Chart.defaults.animation = false;
Chart.defaults.color = cssColor("faint");
Chart.defaults.borderColor = cssColor("line");
Chart.defaults.font.family = "system-ui, sans-serif";

function line(label, values, color, more = {}) {
  return {
    label, data: values, borderColor: color, backgroundColor: color, borderWidth: 1.8,
    pointRadius: values.length > 60 ? 0 : 2.5, ...more,
  };
}

// A dashed level that stays out of the legend and the tooltip. A lone run gets a long dash.
function guide(series, level, color) {
  const radius = series.runs.length === 1 ? 60 : 0;
  return line("", series.runs.map(() => level), color, {
    borderDash: [5, 4], borderWidth: 1,
    pointStyle: "line", pointRadius: radius, pointHoverRadius: radius,
  });
}

function peerColor(peer) {
  const names = [...new Set(peer.machine.series.map((series) => series.peer))].filter(Boolean);
  return PEER_COLORS[names.indexOf(peer.peer) % PEER_COLORS.length];
}

// A chart with one place on its x axis for each run of `series`.
function byCommit(series, datasets, format, y = {}) {
  const title = ([item]) => {
    if (!item) return "";
    const run = runOf(series, item.dataIndex);
    return [run.commit.slice(0, 60), formatDate(run.date), run.driver && `driver ${run.driver}`]
      .filter(Boolean);
  };
  return {
    labels: series.runs.map((_, point) => runLabel(runOf(series, point))),
    datasets, format, title, mode: "index",
    x: { offset: series.runs.length < 8, grid: { display: false },
         ticks: { maxTicksLimit: 6, maxRotation: 0, sampleSize: 6 } },
    y: { grace: "8%", ...y, ticks: { maxTicksLimit: 6, callback: (value) => format(value) } },
  };
}

function timeChart(series) {
  const accent = cssColor("accent");
  const edge = { borderWidth: 0, pointRadius: 0, pointHoverRadius: 0, inLegend: false };
  const datasets = [line("median", series.median, accent, { inLegend: false })];
  // A band needs two points; a lone run shows its quartiles as dashes.
  if (series.runs.length === 1) {
    Object.assign(edge, { pointStyle: "line", pointRadius: 10, borderWidth: 1.5 });
  }
  datasets.push(
    line("upper quartile", series.high, accent,
      { ...edge, fill: "+1", backgroundColor: `${accent}30` }),
    line("lower quartile", series.low, accent, edge));
  return { ...byCommit(series, datasets, formatTime), plugins: [changeMarks(series)] };
}

// Shades the commits in which each change point lies, and names them where there is room.
function changeMarks(series) {
  const changes = changePoints(series);
  const beforeDatasetsDraw = ({ ctx, chartArea, scales }) => {
    ctx.save();
    ctx.font = `11px ${Chart.defaults.font.family}`;
    let taken = 0;
    for (const { point, range, before, after } of changes) {
      const [left, right] = [point - 1, point].map((p) => scales.x.getPixelForValue(p));
      ctx.fillStyle = cssColor(after > before ? "bad" : "good");
      ctx.globalAlpha = 0.15;
      ctx.fillRect(left, chartArea.top, Math.max(right - left, 2), chartArea.height);
      ctx.globalAlpha = 1;
      const label = `${range} ${formatChange(before, after)}`;
      const { width } = ctx.measureText(label);
      const x = Math.min(left, chartArea.right - width);
      if (x < taken) continue;
      ctx.fillText(label, x, chartArea.top - 4);
      taken = x + width + 8;
    }
    ctx.restore();
  };
  return { id: "changes", beforeDatasetsDraw };
}

function errorChart(series) {
  const op = series.runs.map((_, point) => {
    const worst = runOf(series, point).conformance?.worst ?? {};
    return Object.hasOwn(worst, series.op) ? worst[series.op] : null;
  });
  const datasets = [
    line("this benchmark", series.errorRatio, cssColor("accent")),
    line("worst conformance case of this op", op, PEER_COLORS[2],
      { spanGaps: true, pointRadius: 2 }),
  ].filter((dataset) => dataset.data.some((value) => value !== null));
  if (!datasets.length) return "No error_over_limit counter, and no conformance report.";
  datasets.push(guide(series, 1, cssColor("bad")));
  // A gross failure runs off the top, rather than flattening everything else.
  const max = datasets.some((dataset) => dataset.data.some((value) => value > 4)) ? 4 : undefined;
  return byCommit(series, datasets, formatNumber, { min: 0, max, suggestedMax: 1.1, grace: 0 });
}

function peerChart(series) {
  const datasets = [
    ...series.peers.map((peer) => line(peer.peer, speedOver(series, peer), peerColor(peer))),
    line("ceiling", series.ceiling, cssColor("faint")),
  ].filter((dataset) => dataset.data.some((value) => value !== null));
  if (!datasets.length) return "No peer, and no ceiling_share counter.";
  datasets.push(guide(series, 1, cssColor("faint")));
  return byCommit(series, datasets, (value) => `${formatNumber(value)}×`, { min: 0 });
}

function scalingChart(series) {
  const current = series.relatives.filter((other) => !other.vanished && last(other.median));
  const lengths = [...new Set(current.map((other) => other.length))].sort((a, b) => a - b);
  if (lengths.length < 2) return "Measured at one length only.";
  const datasets = [...groupBy(current, (other) => other.peer)].map(([peer, members]) => {
    const points = members.map((other) => ({ x: other.length, y: last(other.median) }));
    return line(peer || "this benchmark", points.sort((a, b) => a.x - b.x),
      peer ? peerColor(members[0]) : cssColor("accent"));
  });
  // Ticks at 1, 2 and 5 of each decade, or at 1 alone when there are many decades.
  const thinTicks = (axis) => {
    const leads = axis.max / axis.min > 300 ? "1" : "125";
    const kept = axis.ticks.filter((tick) => leads.includes(tick.value.toExponential(0)[0]));
    if (kept.length > 1) axis.ticks = kept;
  };
  return {
    datasets, format: formatTime, mode: "nearest",
    title: ([item]) => `length ${formatCount(item.parsed.x)}`,
    x: { type: "logarithmic", min: lengths[0] / 1.1, max: last(lengths) * 1.1,
         afterBuildTicks: (axis) => { axis.ticks = lengths.map((value) => ({ value })); },
         ticks: { maxRotation: 0, callback: (value) => formatCount(value) } },
    y: { type: "logarithmic", afterBuildTicks: thinTicks,
         ticks: { callback: (value) => formatTime(value) } },
  };
}

function draw(canvas, chart) {
  const inLegend = (dataset) => dataset.label !== "" && dataset.inLegend !== false;
  return new Chart(canvas, {
    type: "line",
    plugins: chart.plugins,
    data: { labels: chart.labels, datasets: chart.datasets },
    options: {
      maintainAspectRatio: false,
      layout: { autoPadding: false, padding: { top: chart.plugins ? 14 : 4, right: 6 } },
      interaction: { mode: chart.mode, intersect: false },
      scales: { x: chart.x, y: chart.y },
      plugins: {
        legend: {
          align: "end",
          labels: { boxWidth: 9, boxHeight: 9,
                    filter: (item) => inLegend(chart.datasets[item.datasetIndex]) },
        },
        tooltip: {
          filter: (item) => item.dataset.label !== "" && item.raw !== null,
          callbacks: { title: chart.title,
                       label: (item) => `${item.dataset.label}: ${chart.format(item.parsed.y)}` },
        },
      },
    },
  });
}

function showCharts(parent, series) {
  for (const chart of liveCharts) chart.destroy();
  liveCharts = [];
  parent.replaceChildren();
  for (const [title, hint, chart] of [
    ["Time", "median and quartiles, by commit", timeChart(series)],
    ["Error over limit", "above 1 fails", errorChart(series)],
    ["Speed against peers and the ceiling", "above 1 is faster", peerChart(series)],
    ["Time by length", "latest run", scalingChart(series)],
  ]) {
    const figure = element("figure", {},
      element("h3", {}, `${title} `, element("span", { className: "faint" }, hint)));
    parent.append(figure);
    if (typeof chart === "string") {
      figure.append(element("p", { className: "faint" }, chart));
    } else {
      const canvas = element("canvas", { role: "img", ariaLabel: title });
      figure.append(element("div", { className: "plot" }, canvas));
      liveCharts.push(draw(canvas, chart));
    }
  }
}
