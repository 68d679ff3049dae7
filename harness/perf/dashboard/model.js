// What the history means: which series belong together, and which need attention.
// A series has one entry in each of its columns (runs, median, ...) for each run that had it.
"use strict";

const last = (values) => values[values.length - 1] ?? null;

for (const machine of data.machines) {
  const byWork = groupBy(machine.series, (series) => series.work);
  const byCurve = groupBy(machine.series, (series) => series.curve);
  for (const series of machine.series) {
    const sameWork = byWork.get(series.work);
    series.machine = machine;
    series.label = series.name.replace(/\/(manual_time|real_time)$/, "");
    series.peers = series.peer ? [] : sameWork.filter((other) => other.peer);
    series.relatives = series.length ? byCurve.get(series.curve).filter((s) => s.length) : [];
    // A peer is shown beside the benchmark that it is set against, if there is one.
    series.listed = !series.peer || sameWork.every((other) => other.peer);
  }
}

// The peer's time over ours at each of our points, in the same run: above 1, ours is faster.
function speedOver(series, peer) {
  const times = new Map(peer.runs.map((run, point) => [run, peer.median[point]]));
  return series.runs.map((run, point) =>
    times.get(run) && series.median[point] ? times.get(run) / series.median[point] : null);
}

function latestSpeedOver(series, peer) {
  const time = peer.median[peer.runs.lastIndexOf(last(series.runs))];
  return time && last(series.median) ? time / last(series.median) : null;
}

// The first point of the streak that ends the series and in which `holds(point)`.
function streakStart(series, holds) {
  let point = series.runs.length - 1;
  while (point > 0 && holds(point - 1)) point--;
  return point;
}

// What is wrong with a series at its latest run, as {series, kind, tone, point, before}, or null.
function findingOf(series) {
  if (series.peer) return null;
  const now = last(series.median);
  const finding = (kind, tone, point, before = null) => ({ series, kind, tone, point, before });
  if (series.vanished) return finding("vanished", "warn", series.runs.length - 1, now);
  if (now === null) {
    const point = streakStart(series, (p) => !series.median[p]);
    return point > 0 ? finding("broken", "bad", point, series.median[point - 1]) : null;
  }
  if (last(series.errorRatio) > 1) {
    return finding("over its limit", "bad", streakStart(series, (p) => series.errorRatio[p] > 1));
  }
  // A slowdown stays open until some later run is back within the threshold.
  for (const [from, to] of [...series.steps].reverse()) {
    const limit = series.median[from] * (1 + data.threshold);
    if (series.median.slice(to + 1).every((time) => time === null || time > limit)) {
      return finding("slower", "bad", to, series.median[from]);
    }
  }
  return null;
}

const runOf = (series, point) => series.machine.runs[series.runs[point]];

// Failures before warnings; then the newest; then the largest.
function findingsIn(seriesList) {
  const date = (finding) => runOf(finding.series, finding.point).date;
  const size = (finding) => (finding.before ? last(finding.series.median) / finding.before : 0);
  return seriesList.map(findingOf).filter(Boolean).sort((a, b) =>
    a.tone.localeCompare(b.tone) || date(b).localeCompare(date(a)) || size(b) - size(a));
}

function formatScaled(value, step, units, digits) {
  if (value === null || value === undefined) return "";
  let unit = 0;
  for (; value >= step && unit < units.length - 1; unit++) value /= step;
  return `${formatNumber(value, digits)} ${units[unit]}`;
}

const formatTime = (time) => formatScaled(time, 1000, ["ns", "µs", "ms", "s"], 4);
const formatBytes = (bytes) => formatScaled(bytes, 1024, ["B", "KiB", "MiB", "GiB"], 3);
const formatRate = (rate) => formatScaled(rate, 1000, ["B/s", "kB/s", "MB/s", "GB/s", "TB/s"], 3);
const formatDate = (date) => date.slice(0, 16).replace("T", " ");

function formatChange(before, after) {
  if (!before || !after) return "";
  return `${after >= before ? "+" : ""}${(100 * (after / before - 1)).toFixed(1)}%`;
}

function runLabel(run) {
  if (!run.commit) return formatDate(run.date);
  return /^[0-9a-f]{12,}$/.test(run.commit) ? run.commit.slice(0, 8) : run.commit.slice(0, 20);
}
