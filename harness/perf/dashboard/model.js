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
    // The point at which each new level starts.
    series.steps = series.steps.map((run) => series.runs.indexOf(run));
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

// The point since which a series has failed the gate, or null if it does not fail.
function failingSince(series) {
  const limit = series.level * (1 + data.threshold);
  switch (series.peer ? "" : series.outcome) {
    case "wrong": return streakStart(series, (p) => series.errorRatio[p] > 1 || !series.median[p]);
    case "broken": return streakStart(series, (p) => !series.median[p]);
    case "vanished": return series.runs.length - 1;
    case "slower": {
      const step = changePoints(series).findLast(({ before }) => before <= limit);
      return step?.after > limit
        ? step.point : streakStart(series, (p) => !series.median[p] || series.median[p] > limit);
    }
    default: return null;
  }
}

// Each new level, with the commits that may have caused it, and the median times on both sides.
function changePoints(series) {
  const edges = [0, ...series.steps, series.runs.length];
  const level = (i) => {
    const times = series.median.slice(edges[i], edges[i + 1]).filter(Boolean).sort((a, b) => a - b);
    return (times[(times.length - 1) >> 1] + times[times.length >> 1]) / 2;
  };
  return series.steps.map((point, i) =>
    ({ point, range: commitRange(series, point), before: level(i), after: level(i + 1) }));
}

// As git writes it: the commits after the last timed run, up to this point's.
function commitRange(series, point) {
  const before = series.median.findLastIndex((time, p) => p < point && time);
  const labels = [before, point].filter((p) => p >= 0).map((p) => runLabel(runOf(series, p)));
  return [...new Set(labels)].join("..");
}

const runOf = (series, point) => series.machine.runs[series.runs[point]];

// The failures as {series, point}: the newest first, and then the largest.
function findingsIn(seriesList) {
  const date = (finding) => runOf(finding.series, finding.point).date;
  const size = (finding) => last(finding.series.median) / finding.series.level || 0;
  return seriesList.map((series) => ({ series, point: failingSince(series) }))
    .filter(({ point }) => point !== null)
    .sort((a, b) => date(b).localeCompare(date(a)) || size(b) - size(a));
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
