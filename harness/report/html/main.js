// The grid, the failures and the tables. A failure is drawn only when it is opened.
"use strict";

const TONES = {
  pass: "good", fail: "bad", error: "bad", unsupported: "plain", refused: "warn", known: "warn",
};
const OPEN_GROUPS = 8;
let picked = null; // the cell of the grid whose failures alone are shown

const inCell = (item, cell) =>
  item.op === cell.op && item.format === cell.format && item.cp === cell.cp;
const tallies = (counts) => Object.entries(counts).filter(([, count]) => count > 0)
  .map(([status, count]) => [status, `${formatCount(count)} ${status}`]);
const code = (text) => element("code", {}, text);

function lazyDetails(properties, summary, content) {
  const details = element("details", properties, element("summary", {}, summary));
  const fill = () => details.open && details.children.length === 1 && details.append(...content());
  details.ontoggle = fill;
  fill();
  return details;
}

// `failure` is a case or its shrunk form. Past the page's budget, it has only a name and a reason.
function account(failure, { named }) {
  const lines = (texts = []) => texts.map((text) => element("div", {}, text));
  const entries = [
    ["Case", named ? [code(failure.name)] : []],
    ["Module", "module" in failure ? [code(failure.module || "(the root)")] : []],
    ["Found", lines(failure.findings?.length ? failure.findings : [failure.reason ?? ""])],
    ["Cause", failure.cause ? [element("strong", {}, failure.cause)] : []],
    ["Where", lines(failure.where)],
    ["Moved", lines(failure.moved)],
    ["Repeat", failure.command ? [element("pre", {}, failure.command)] : []],
  ];
  return element("dl", {}, entries.filter(([, nodes]) => nodes.length)
    .flatMap(([term, nodes]) => [element("dt", {}, term), element("dd", {}, nodes)]));
}

function failureNodes(failure, named) {
  const nodes = [account(failure, { named })];
  if (failure.heatMap?.cells) nodes.push(heatMapFigure(failure.heatMap));
  if (failure.shrunk && failure.shrunk.name !== failure.name) {
    const open = !failure.cause && Boolean(failure.shrunk.cause);
    nodes.push(lazyDetails({ className: "shrunk", open },
      ["Smallest case: ", code(failure.shrunk.name)],
      () => [account(failure.shrunk, { named: false })]));
  }
  return nodes;
}

function groupNode({ group, cases }, open) {
  const [first, ...others] = cases;
  const title = [first.op === "model" ? first.format : first.op, group.check.replaceAll("_", " "),
    group.tensor].filter(Boolean);
  const summary = [
    badge("bad", group.status), " ", element("strong", {}, title.join(" · ")), " ",
    // Files are judged one by one, so there the name says more than the count.
    data.backend
      ? element("span", { className: "faint" }, counted(group.count, "case")) : code(first.name),
  ];
  return lazyDetails({ className: "group", open }, summary, () => {
    const list = element("div");
    if (others.length) list.append(element("h3", {}, "Others of this kind"));
    const otherNode = (other) => lazyDetails({},
      [code(other.name), other.cause ? ` · ${other.cause}` : ""], () => failureNodes(other, false));
    const more = appendInBatches(list, others, otherNode, 5);
    const unlisted = group.count - group.cases.length;
    const note = `${counted(unlisted, "more case")} of this kind: see the JSON report.`;
    return [...failureNodes(first, Boolean(data.backend)), list, more,
      unlisted ? element("p", { className: "faint" }, note) : ""];
  });
}

function showFailures() {
  const matches = searchFor(byId("search"));
  const wanted = (failure) => (!picked || inCell(failure, picked)) && matches(failure.name);
  const shown = data.groups.map((group) => ({ group, cases: group.cases.filter(wanted) }))
    .filter(({ cases }) => cases.length);
  const opened = new Set(shown.slice(0, OPEN_GROUPS));
  const list = element("div");
  const more = appendInBatches(list, shown, (entry) => groupNode(entry, opened.has(entry)), 100);
  byId("failures").replaceChildren(
    shown.length ? list : element("p", {}, "No failure on this page matches."), more);
  byId("scope").textContent = picked
    ? `of ${picked.op}, ${picked.format}, cp ${picked.cp}. Choose the cell again to see all.`
    : data.backend && `of ${counted(data.groups.length, "kind")}`;
}

function gridCell(cell) {
  if (!cell) return element("td");
  const { pass, fail, error, unsupported, refused, known } = cell.counts;
  const total = pass + fail + error + unsupported + refused + known;
  const node = element("td", { title: tallies(cell.counts).map(([, text]) => text).join(", ") });
  if (pass) node.title += `; worst passing error over limit ${cell.worst}`;
  if (fail + error) {
    const onclick = () => {
      picked = picked === cell ? null : cell;
      byId("grid").querySelector(".picked")?.classList.remove("picked");
      node.classList.toggle("picked", picked === cell);
      showFailures();
    };
    node.className = "bad";
    node.append(element("button", { onclick }, `✗ ${fail + error}/${total}`));
  } else {
    node.className = refused + known ? "warn" : pass ? "good" : "plain";
    node.append(pass === total ? `✓ ${pass}` : `${pass ? "✓" : "–"} ${pass}/${total}`);
  }
  return node;
}

function showGrid() {
  const formats = [...groupBy(data.grid, (cell) => cell.format)].sort().map(([format, cells]) =>
    ({ format, cps: [...new Set(cells.map((cell) => cell.cp))].sort((a, b) => a - b) }));
  const columns = formats.flatMap(({ format, cps }) => cps.map((cp) => ({ format, cp })));
  const headRow = (cells) => element("tr", {}, element("td"), cells);
  const rows = [...groupBy(data.grid, (cell) => cell.op)].map(([op, cells]) =>
    element("tr", {}, element("th", { scope: "row" }, op),
      columns.map((column) => gridCell(cells.find((cell) => inCell(cell, { op, ...column }))))));
  byId("grid").append(element("table", {},
    element("thead", {},
      headRow(formats.map(({ format, cps }) => element("th", { colSpan: cps.length }, format))),
      headRow(columns.map(({ cp }) => element("th", {}, `cp ${cp}`)))),
    element("tbody", {}, rows)));
}

function showRemarks() {
  const titles = {
    refused: "Refused", unsupported: "Unsupported", known: "Known failures", warning: "Warnings",
  };
  for (const { kind, remarks, unlisted } of data.remarks) {
    byId("remarks").append(element("section", {}, element("h2", {}, titles[kind]),
      table([
        { title: "Cases", number: true, cell: (remark) => formatCount(remark.cases) },
        { title: "Reason", cell: (remark) => remark.text },
        { title: "First case", cell: (remark) => code(remark.example) },
      ], remarks, { batch: 10 }),
      unlisted ? `${counted(unlisted, "more reason")}: see the JSON report.` : null));
  }
}

function showHeadroom() {
  const worst = (row) => Math.max(...Object.values(row.outputs));
  const outputs = (row) => Object.entries(row.outputs)
    .flatMap(([name, ratio]) => [code(`${name}\u00a0`), ratioBadge(ratio), " \u2002"]);
  byId("headroom").append(table([
    { title: "Op", cell: (row) => row.op },
    { title: "Dtype", cell: (row) => row.dtype },
    { title: "Cases", number: true, cell: (row) => formatCount(row.cases) },
    { title: "Worst", number: true, cell: (row) => meter(worst(row), formatNumber(worst(row))) },
    { title: "By output", cell: outputs },
  ], data.headroom));
  byId("closest").append(table([
    { title: "Error / limit", number: true, cell: (row) => ratioBadge(row.ratio) },
    { title: "Case", cell: (row) => code(row.name) },
    { title: "Absent outputs", optional: true, cell: (row) => row.absent.join(", ") },
    { title: "Rows sampled", optional: true, number: true,
      cell: (row) => (row.sampledRows ? formatCount(row.sampledRows) : "") },
  ], data.closest, { batch: 10 }));
}

{
  const unjudged = data.counts.pass ? "not all judged" : "nothing judged";
  const [tone, verdict] = [["good", "passed"], ["bad", "failed"], ["warn", unjudged]][data.exitCode];
  const subject = data.grid[0]?.op === "model" ? "Model" : "Backend";
  byId("verdict").append(badge(tone, verdict));
  byId("overview").textContent = [
    data.backend ? `${subject} ${data.backend}` : "Case files", data.device, `${data.seconds} s`,
  ].filter(Boolean).join(" · ");
  byId("counts").append(
    ...tallies(data.counts).flatMap(([status, text]) => [badge(TONES[status], text), " "]));
  byId("caveats").textContent = data.caveats;
  byId("grid-section").hidden = !data.grid.length;
  byId("failures-section").hidden = !data.groups.length;
  byId("headroom-section").hidden = !data.headroom.length;
  byId("search").addEventListener("input", showFailures);
  showGrid();
  showFailures();
  showRemarks();
  showHeadroom();
}
