// The filters and the tables.
"use strict";

let chosen = null;
const rowOf = new Map();

function choose(series) {
  rowOf.get(chosen)?.classList.remove("chosen");
  rowOf.get(series)?.classList.add("chosen");
  const changed = series !== chosen;
  chosen = series;
  byId("detail").hidden = !series;
  if (!series || !changed) return;
  byId("detail-name").textContent = series.label;
  byId("detail-note").textContent =
    [counted(series.runs.length, "run"), series.machine.hardware, series.error]
      .filter(Boolean).join(" · ");
  showCharts(byId("charts"), series);
  const changes = changePoints(series).reverse();
  byId("changes").replaceChildren(changes.length ? table([
    { title: "Change point, in the commits", cell: (change) => change.range },
    { title: "Before", number: true, cell: (change) => formatTime(change.before) },
    { title: "After", number: true, cell: (change) => formatTime(change.after) },
    { title: "Change", number: true, cell: (change) => formatChange(change.before, change.after) },
  ], changes, { batch: 5 }) : "");
}

function nameButton(series) {
  const onclick = () => {
    choose(series);
    byId("detail").scrollIntoView({ block: "nearest" });
  };
  const parts = series.label.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")]);
  return element("button", { className: "name", onclick }, parts);
}

// The hardware is named only where a table mixes several.
function cardColumn(machines, machineOf) {
  const cell = (item) => {
    const { hardware } = machineOf(item);
    return element("span", { className: "card", title: hardware }, hardware.split(",")[0]);
  };
  return machines.length > 1 ? [{ title: "Card", cell }] : [];
}

const TONES = {
  "wrong": "bad", "broken": "bad", "vanished": "bad", "slower": "bad", "maybe slower": "warn",
  "accepted": "good", "faster": "good", "within threshold": "good",
};
const outcomeBadge = ({ outcome }) => badge(TONES[outcome] ?? "plain", outcome);

function regressionTable(findings, machines) {
  const now = ({ series }) => (series.vanished ? null : last(series.median));
  const since = ({ series, point }) =>
    (series.vanished ? `after ${runLabel(runOf(series, point))}` : commitRange(series, point));
  const accuracy = ({ series, point }) => {
    const [before, after] = [series.errorRatio[point - 1], last(series.errorRatio)];
    if (after === null || series.vanished) return null;
    return [before > 0 ? `${formatNumber(before)} → ` : "", ratioBadge(after)];
  };
  return table([
    { title: "", cell: (finding) => outcomeBadge(finding.series) },
    { title: "Benchmark", cell: (finding) => nameButton(finding.series) },
    ...cardColumn(machines, (finding) => finding.series.machine),
    { title: "Since", cell: since },
    { title: "Before", number: true, cell: (finding) => formatTime(finding.series.level) },
    { title: "Now", number: true, cell: (finding) => formatTime(now(finding)) },
    { title: "Change", number: true, cell: (f) => formatChange(f.series.level, now(f)) },
    { title: "Error / limit", number: true, optional: true, cell: accuracy },
    { title: "Message", optional: true, cell: (finding) => finding.series.error },
  ], findings, { batch: 10 });
}

function peerBadges(series) {
  if (!series.peers.length) return null;
  return series.peers.flatMap((peer) => {
    const speed = latestSpeedOver(series, peer);
    const node = speed === null
      ? badge("plain", `${peer.peer}: no time`)
      : badge(speed >= 1 ? "good" : "warn", `${formatNumber(speed)}× ${peer.peer}`);
    node.title = peer.error;
    return [node, " "];
  });
}

function ceilingMeter(series) {
  const share = last(series.ceiling);
  return share === null ? null : meter(share, `${formatNumber(100 * share)}%`);
}

function benchmarkTable(seriesList, machines) {
  const time = (series) => {
    if (series.vanished) return badge("warn", "vanished");
    return formatTime(last(series.median)) ||
      Object.assign(badge("bad", "error"), { title: series.error });
  };
  const change = ({ median, vanished }) =>
    vanished ? "" : formatChange(median[median.length - 2], last(median));
  const figure = (title, cell) => ({ title, cell, number: true, optional: true });
  const decorate = (row, series) => {
    rowOf.set(series, row);
    row.classList.toggle("chosen", series === chosen);
  };
  rowOf.clear();
  return table([
    { title: "Benchmark", cell: nameButton },
    ...cardColumn(machines, (series) => series.machine),
    figure("Time", time),
    figure("Last change", change),
    { title: "Gate", cell: outcomeBadge },
    figure("Error / limit", (series) => ratioBadge(last(series.errorRatio))),
    figure("TFLOP/s", (series) => formatNumber(series.counters.tflops)),
    figure("Bandwidth", (series) => formatRate(series.counters.bytes_per_second)),
    figure("Of the ceiling", ceilingMeter),
    { title: "Speed against peers", optional: true, cell: peerBadges },
    figure("Workspace", (series) => formatBytes(series.counters.workspace_bytes)),
  ], seriesList, { decorate });
}

function showConformance(machines) {
  const reports = machines
    .flatMap((machine) => machine.runs.filter((run) => run.conformance)
      .map((run) => ({ machine, run, ...run.conformance })).reverse())
    .sort((a, b) => b.run.date.localeCompare(a.run.date));
  const tally = (status) => ({
    title: status[0].toUpperCase() + status.slice(1), number: true,
    cell: ({ counts }) => (counts[status] && (status === "fail" || status === "error")
      ? badge("bad", formatCount(counts[status])) : formatCount(counts[status])),
  });
  const worst = (report) => {
    const ratios = Object.values(report.worst);
    return ratios.length ? ratioBadge(ratios.reduce((a, b) => Math.max(a, b))) : null;
  };
  byId("conformance-section").hidden = !reports.length;
  byId("conformance").replaceChildren(table([
    { title: "Run", cell: (report) => runLabel(report.run) },
    { title: "Date (UTC)", cell: (report) => formatDate(report.run.date) },
    ...cardColumn(machines, (report) => report.machine),
    { title: "Backend", cell: (report) => report.backend },
    ...["pass", "fail", "error", "unsupported"].map(tally),
    { title: "Worst error / limit", number: true, cell: worst },
  ], reports, { batch: 5 }));
}

function refresh() {
  const card = byId("card").value;
  const machines = data.machines.filter((machine) => !card || machine.hardware === card);
  const listed = machines.flatMap((machine) => machine.series.filter((series) => series.listed));
  fillSelect(byId("op"), [...new Set(listed.map((series) => series.op))].sort(), "All ops");

  const op = byId("op").value;
  const matches = searchFor(byId("search"));
  const natural = new Intl.Collator("en", { numeric: true });
  const shown = listed.filter((series) => (!op || series.op === op) && matches(series.name))
    .sort((a, b) => natural.compare(a.name, b.name));
  const findings = findingsIn(shown);
  const threshold = `${formatNumber(100 * data.threshold)}%`;
  const count = (holds) => shown.filter((series) => !series.peer && holds(series.outcome)).length;
  const settled = count((outcome) => TONES[outcome] === "good");
  const open = count((outcome) => ["unsettled", "maybe slower"].includes(outcome));
  const isClear = settled > open && !count((outcome) => outcome === "maybe slower");
  const rest = [
    settled ? ` ${counted(settled, "benchmark")} clearly lost less than ${threshold}.` : "",
    open ? ` For ${counted(open, "benchmark")}, the runs are too few or too noisy to tell.` : "",
  ];
  const calm = isClear ? badge("good", "none") : badge("plain", "unknown");
  byId("regressions").replaceChildren(findings.length ? regressionTable(findings, machines) : "",
    element("p", { className: "faint" }, findings.length ? null : calm, rest));
  byId("benchmarks").replaceChildren(
    shown.length ? benchmarkTable(shown, machines) : element("p", {}, "No benchmark matches."));
  showConformance(machines);
  choose(shown.includes(chosen) ? chosen : findings[0]?.series ?? shown[0] ?? null);
}

{
  const runs = data.machines.flatMap((machine) => machine.runs);
  const latest = runs.reduce((a, b) => (b.date >= a.date ? b : a));
  byId("overview").textContent =
    `${counted(runs.length, "run")} on ${counted(data.machines.length, "machine")}. ` +
    `Latest: ${latest.commit && `${runLabel(latest)}, `}${formatDate(latest.date)} UTC.`;
  byId("unreadable").hidden = !data.unreadable.length;
  byId("unreadable").textContent = `Left out as unreadable: ${data.unreadable.join(", ")}`;
  fillSelect(byId("card"), data.machines.map((machine) => machine.hardware),
    data.machines.length > 1 && "All cards");
  for (const id of ["card", "op", "search"]) byId(id).addEventListener("input", refresh);
  refresh();
}
