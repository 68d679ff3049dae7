// Error over limit by token and head, or by token and module, with sequences named above it and
// ranks below.
"use strict";

// Blue passes and red fails, which readers who confuse red with green can tell apart.
const HEAT_SCALE = [
  [0, "#eef3fa", "0"], [0.25, "#cfdff3", "≤ ¼"], [1, "#96b9e4", "≤ 1"],
  [4, "#f7a55c", "≤ 4"], [64, "#e2502f", "≤ 64"], [Infinity, "#9c1127", "more"],
];
const RANK_COLORS = ["#4c78a8", "#2f8a7c", "#8c63b8", "#8a7a24", "#b0568a", "#5f6b7c"];
const PLOT = { width: 1200, right: 1196, top: 20, strip: 17 };

// The inverse of encode_cell in html.cpp: an upper bound on the ratio, or null if not judged.
function cellRatio(map, line, column) {
  const code = map.cells.charCodeAt(line * map.columns + column) - 63;
  if (code === 0) return null;
  if (code === 1) return 0;
  return code === 63 ? Infinity : 2 ** ((code - 18) / 2);
}

const hasModules = (map) => map.lineNames.length > 0;
const plotHeight = (map) =>
  Math.max(44, hasModules(map) ? 13 * map.lines : Math.min(16 * map.lines, 160));
const plotLeft = (map) => (hasModules(map) ? 290 : 62);
const lineName = (map, line) => map.lineNames[line] ?? `head ${line * map.headsPerLine}`;
const rowToX = (map, row) =>
  plotLeft(map) + ((PLOT.right - plotLeft(map)) * Math.min(row, map.rows)) / map.rows;

function drawCells(pen, map) {
  const lineY = (line) => PLOT.top + Math.round((plotHeight(map) * line) / map.lines);
  // Failing cells are drawn last and never thinner than 2 pixels, so that none is hidden.
  for (const failing of [false, true]) {
    for (let line = 0; line < map.lines; line++) {
      for (let column = 0; column < map.columns; column++) {
        const ratio = cellRatio(map, line, column);
        if (ratio === null || (ratio > 1) !== failing) continue;
        const [from, to] =
          [column, column + 1].map((edge) => Math.round(rowToX(map, edge * map.rowsPerColumn)));
        const width = Math.max(to - from, 2);
        pen.fillStyle = HEAT_SCALE.find(([bound]) => ratio <= bound)[1];
        pen.fillRect(to - width, lineY(line), width, lineY(line + 1) - lineY(line));
      }
    }
  }
}

function stroke(pen, fromX, fromY, toX, toY) {
  pen.beginPath();
  pen.moveTo(fromX, fromY);
  pen.lineTo(toX, toY);
  pen.stroke();
}

function drawPadding(pen, map) {
  const height = plotHeight(map);
  pen.save();
  pen.beginPath();
  for (const [begin, end] of map.padding) {
    pen.rect(rowToX(map, begin), PLOT.top, rowToX(map, end) - rowToX(map, begin), height);
  }
  pen.clip();
  pen.strokeStyle = "#7b8696";
  for (let x = plotLeft(map) - height; x < PLOT.right; x += 6) {
    stroke(pen, x, PLOT.top + height, x + height, PLOT.top);
  }
  pen.restore();
}

// Writes the first of `labels` that fits between `from` and `to`.
function drawLabel(pen, labels, from, to, y) {
  const label = labels.find((text) => pen.measureText(text).width + 3 < to - from);
  if (label !== undefined) pen.fillText(label, (from + to) / 2, y);
}

// Lines closer than 4 pixels would hide the cells, so they stay in the margins.
function drawEdges(pen, map) {
  const bottom = PLOT.top + plotHeight(map);
  pen.textAlign = "center";
  for (const [begin, end, rank] of map.ranks) {
    const [from, to] = [rowToX(map, begin), rowToX(map, end)];
    pen.fillStyle = RANK_COLORS[rank % RANK_COLORS.length];
    pen.fillRect(from, bottom + 3, to - from, PLOT.strip);
    pen.fillStyle = "#fff";
    drawLabel(pen, [`rank ${rank}`, `${rank}`], from, to, bottom + 4 + PLOT.strip / 2);
    if (to - from <= 4) continue;
    for (const [color, dashes] of [["#fff", []], ["#1c2330", [3, 3]]]) { // shows on any cell
      pen.strokeStyle = color;
      pen.setLineDash(dashes);
      stroke(pen, from, PLOT.top, from, bottom + 3);
    }
  }
  pen.setLineDash([]);
  pen.fillStyle = pen.strokeStyle = cssColor("text");
  for (const [begin, end, sequence] of map.sequences) {
    const [from, to] = [rowToX(map, begin), rowToX(map, end)];
    pen.lineWidth = to - from > 12 ? 1.5 : 0.75;
    stroke(pen, from, 3, from, to - from > 4 ? bottom : PLOT.top);
    drawLabel(pen, [`sequence ${sequence}`, `${sequence}`], from, to, PLOT.top / 2);
  }
  pen.lineWidth = 1;
  pen.strokeRect(plotLeft(map), PLOT.top, PLOT.right - plotLeft(map), plotHeight(map));
}

function drawAxes(pen, map, rowsY) {
  const lineHeight = plotHeight(map) / map.lines;
  pen.fillStyle = cssColor("faint");
  pen.textAlign = "right";
  const named = hasModules(map) || map.heads > 1;
  for (let line = 0; named && line < map.lines; line += Math.ceil(13 / lineHeight)) {
    pen.fillText(lineName(map, line), plotLeft(map) - 5, PLOT.top + (line + 0.5) * lineHeight,
      plotLeft(map) - 6);
  }
  pen.fillText("token", plotLeft(map) - 12, rowsY);
  pen.textAlign = "center";
  const step = 2 ** Math.max(0, Math.ceil(Math.log2(map.rows / 20)));
  for (let row = 0; rowToX(map, row + 0.5) < PLOT.right - 14; row += step) {
    pen.fillText(formatCount(row), rowToX(map, row + 0.5), rowsY);
  }
}

// What lies under the point (x, y) of the plot, in words.
function describePoint(map, x, y) {
  const row = Math.floor(((x - plotLeft(map)) / (PLOT.right - plotLeft(map))) * map.rows);
  const line = Math.floor(((y - PLOT.top) / plotHeight(map)) * map.lines);
  if (row < 0 || row >= map.rows || line < 0 || line >= map.lines) return "";
  const spanOf = (spans) => spans.find(([begin, end]) => begin <= row && row < end);
  const [sequence, rank] = [spanOf(map.sequences), spanOf(map.ranks)];
  const ratio = cellRatio(map, line, Math.floor(row / map.rowsPerColumn));
  const size = ratio === Infinity ? "off the scale" : `at most ${formatNumber(ratio, 2)}`;
  return [
    `token ${row}`,
    sequence && `position ${row - sequence[0]} of sequence ${sequence[2]}`,
    spanOf(map.padding) && "padding",
    rank && `rank ${rank[2]}`,
    (hasModules(map) || map.heads > 1) && lineName(map, line),
    ratio === null ? "not judged" : `error over limit ${size}`,
  ].filter(Boolean).join(" · ");
}

function heatLegend(map) {
  const key = (background, label) =>
    [element("span", { className: "key", style: `background: ${background}` }), label];
  const pooled = [
    map.rowsPerColumn > 1 && counted(map.rowsPerColumn, "token"),
    map.headsPerLine > 1 && counted(map.headsPerLine, "head"),
  ].filter(Boolean).join(" and ");
  return element("p", { className: "faint" },
    "Error over limit in ", element("code", {}, map.tensor), ":",
    HEAT_SCALE.flatMap(([, color, label]) => key(color, label)),
    key("repeating-linear-gradient(135deg, #7b8696 0 1px, transparent 1px 4px)", "padding"),
    key("none", "not judged"), pooled && `. A cell is the worst of ${pooled}.`);
}

function heatMapFigure(map) {
  const rowsY = PLOT.top + plotHeight(map) + (map.ranks.length ? PLOT.strip + 3 : 0) + 11;
  const canvas = element("canvas", {
    width: 2 * PLOT.width, height: 2 * (rowsY + 8), role: "img",
    ariaLabel: `Error over limit in ${map.tensor}, by token and ${hasModules(map) ? "module" : "head"}`,
  });
  const pen = canvas.getContext("2d");
  pen.scale(2, 2);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  drawCells(pen, map);
  drawPadding(pen, map);
  drawEdges(pen, map);
  drawAxes(pen, map, rowsY);

  const readout = element("p", { className: "readout" });
  canvas.onmousemove = (event) => {
    const box = canvas.getBoundingClientRect();
    const scale = PLOT.width / box.width;
    readout.textContent =
      describePoint(map, (event.clientX - box.left) * scale, (event.clientY - box.top) * scale);
  };
  return element("figure", { className: "heat" },
    element("div", { className: "scroll" }, canvas), heatLegend(map), readout);
}
