const TONES = {
  wrong: "bad", raises: "warn", undiagnosed: "warn", imprecise: "warn", unfinished: "warn",
  pass: "good", unsupported: "plain", "not run": "plain",
};
const WAY_VERDICTS = { fail: "wrong", error: "raises" };

const verdictBadge = (verdict) => badge(TONES[verdict], verdict);
const paragraph = (text) => (text ? element("p", {}, text) : null);
const command = (text) => (text ? element("pre", {}, text) : null);
const faint = (text) => element("div", { className: "faint" }, text);
const versionsOf = (row) => Object.entries(row.versions).map((pair) => pair.join(" ")).join(", ");
const ratioOf = (text) => (text ? ratioBadge(/inf|nan/.test(text) ? Infinity : Number(text)) : null);
const details = (summary, ...children) =>
  element("details", {}, element("summary", {}, summary), ...children);

function kernelDetails(row) {
  if (!row.counts) return row.reason;
  const failures = row.failures.flatMap((failure) => [
    element("p", {}, verdictBadge(failure.verdict), ` ${counted(failure.count, "case")}. `, failure.cause),
    paragraph(`${failure.is_shrunk ? "Shrunk" : "Not shrunk"}: ${failure.message}`),
    command([...row.switches, failure.command].join(" ")),
  ]);
  return details(
    row.reason.replace(/^(.{120}).+/s, "$1…") || "What was tried",
    failures,
    paragraph(`It calls ${row.kernel}. ${row.note}`),
    command([...row.switches, "seamcheck run --backend", row.name, row.selection].join(" ")),
    paragraph(row.is_whole ? "" : "The run was interrupted, so later cases were not judged."),
    Object.entries(row.declined).map(([reason, count]) => paragraph(`${count} unsupported: ${reason}`)),
    Object.values(row.left_out).map((names) => paragraph(`Never judged: ${names.join(", ")}`)),
  );
}

function nameOf(row) {
  const lines = Object.entries(row.versions).map((pair) => pair.join(" "));
  if (row.selection && row.selection !== "--tier=smoke") lines.push(row.selection);
  return [element("b", {}, row.name), ...lines.map(faint)];
}

const COMMON_COLUMNS = [
  { title: "Name", cell: nameOf },
  { title: "Hardware", cell: (row) => row.hardware ?? "" },
  { title: "Verdict", cell: (row) => verdictBadge(row.verdict) },
];

const KERNEL_COLUMNS = [
  ...COMMON_COLUMNS,
  { title: "Op", cell: (row) => row.op },
  ...["pass", "wrong", "imprecise", "raises", "unsupported"].map((name) => ({
    title: name[0].toUpperCase() + name.slice(1),
    number: true,
    cell: (row) => (row.counts ? formatCount(row.counts[name]) : ""),
  })),
  { title: "Worst error / limit", number: true, cell: (row) => ratioOf(row.worst_ratio) },
  { title: "Details", cell: kernelDetails },
];

function wayVerdict(way) {
  if (way.status === "fail" && way.cause === "precision") return "imprecise";
  return WAY_VERDICTS[way.status] ?? way.status;
}

function modelDetails(row) {
  const ways = Object.entries(row.ways).filter(([, way]) => way.status !== "pass");
  if (!ways.length) return row.not_run || "";
  const modules = ways.filter(([, way]) => way.status === "fail").map(([, way]) => way.module || "the root");
  return details(
    modules.length ? `First wrong module: ${[...new Set(modules)].join(", ")}` : "Why",
    ways.flatMap(([name, way]) => [
      element("p", {}, verdictBadge(wayVerdict(way)), ` ${name}: `, way.reason || way.cause || ""),
      paragraph(way.reason && way.cause ? `Cause: ${way.cause.replaceAll("_", " ")}.` : ""),
      command(way.status === "unsupported" ? "" : way.command ?? row.command),
    ]),
  );
}

function worstRatio(row) {
  const ratios = Object.values(row.ways).map((way) => ratioValue(way.worst_ratio)).filter(Boolean);
  return ratios.length ? ratioBadge(Math.max(...ratios)) : null;
}

const ratioValue = (ratio) => (typeof ratio === "string" ? Infinity : ratio);

const WAYS = [...new Set(data.models.flatMap((row) => Object.keys(row.ways)))];
const MODEL_COLUMNS = [
  ...COMMON_COLUMNS,
  { title: "Type", cell: (row) => row.dtype },
  ...WAYS.map((name) => ({
    title: name,
    cell: (row) => (row.ways[name] ? verdictBadge(wayVerdict(row.ways[name])) : ""),
  })),
  { title: "Worst error / limit", number: true, cell: worstRatio },
  { title: "Details", cell: modelDetails },
];

// With a way chosen, the verdict filter is about that way.
function verdictOn(row, subject) {
  if (!subject || row.op === subject) return row.verdict;
  return row.ways?.[subject] && wayVerdict(row.ways[subject]);
}

const gravity = (row) => Object.keys(TONES).indexOf(row.verdict);

function show() {
  const [verdict, hardware, subject] = ["verdict", "hardware", "subject"].map((id) => byId(id).value);
  const matches = searchFor(byId("search"));
  const isShown = (row) =>
    verdictOn(row, subject) && (!verdict || verdictOn(row, subject) === verdict) &&
    (!hardware || row.hardware === hardware) && matches(`${versionsOf(row)} ${JSON.stringify(row)}`);
  for (const [kind, columns] of [["kernel", KERNEL_COLUMNS], ["model", MODEL_COLUMNS]]) {
    const rows = data[`${kind}s`].filter(isShown).sort((a, b) => gravity(a) - gravity(b));
    byId(`${kind}s`).replaceChildren(rows.length ? table(columns, rows) : paragraph("No row matches."));
    byId(`${kind}-count`).textContent = `${rows.length} of ${data[`${kind}s`].length}`;
  }
}

// A name counts once, however many versions, types and cards it has rows for.
function tally(rows, noun) {
  const count = (test) => distinct(rows.filter(test).map((row) => row.name)).length;
  const [all, judged] = [count(() => true), count((row) => row.verdict !== "not run")];
  const wrong = count((row) => row.verdict === "wrong");
  const rest = all > judged ? `; ${all - judged} more did not run` : "";
  return `Of ${counted(judged, noun)} that ran, ${wrong} gave a wrong result in some row${rest}.`;
}

const everyRow = [...data.kernels, ...data.models];
const distinct = (values) => [...new Set(values)].filter(Boolean).sort();
const onGpu = data.kernels.filter((row) => row.counts && !row.hardware.endsWith("CPU"));
byId("headline").textContent =
  `${tally(data.kernels, "kernel")} A GPU gave ${onGpu.length} of their rows. ${tally(data.models, "architecture")}`;
fillSelect(byId("verdict"), Object.keys(TONES).filter((name) => everyRow.some((row) => row.verdict === name)), "Any");
fillSelect(byId("hardware"), distinct(everyRow.map((row) => row.hardware)), "Any");
fillSelect(byId("subject"), [...distinct(data.kernels.map((row) => row.op)), ...WAYS], "Any");
for (const id of ["verdict", "hardware", "subject", "search"]) byId(id).oninput = show;
show();
