// What every page's script starts from. Strings given to these functions become text, never markup.
"use strict";

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}

// `tone` is good, bad, warn or plain.
const badge = (tone, text) => element("span", { className: `badge ${tone}` }, text);

const cssColor = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();

const formatCount = (count) => count.toLocaleString("en-US");

const counted = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;

function formatNumber(value, digits = 3) {
  if (value === null || value === undefined) return "";
  return value < 1e30 ? String(Number(value.toPrecision(digits))) : "∞";
}

// A badge for an error over its limit.
function ratioBadge(ratio) {
  if (ratio === null || ratio === undefined) return null;
  return badge(ratio > 1 ? "bad" : ratio > 0.8 ? "warn" : "good", formatNumber(ratio));
}

// `label`, and a bar that is full at a share of 1.
const meter = (share, label) =>
  [label, element("span", { className: "meter", style: `--share: ${100 * share}%` })];

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (groups.has(key)) groups.get(key).push(item);
    else groups.set(key, [item]);
  }
  return groups;
}

// Offers `values`, after the choice `all` if it is given. Keeps the present choice if it can.
function fillSelect(select, values, all) {
  const chosen = select.value;
  select.replaceChildren(...(all ? [new Option(all, "")] : []));
  for (const value of values) select.append(new Option(value, value));
  if (values.includes(chosen)) select.value = chosen;
}

// A test for text that holds every word typed into `input`.
function searchFor(input) {
  const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
  return (text) => words.every((word) => text.toLowerCase().includes(word));
}

// Appends the nodes of `items` to `parent` a batch at a time, so that a long list costs nothing
// until it is read. Returns the button that asks for more; each batch is larger than the last.
function appendInBatches(parent, items, toNode, batch) {
  let shown = 0;
  const more = element("button", { className: "more" });
  more.onclick = () => {
    parent.append(...items.slice(shown, (shown += batch)).map(toNode));
    batch *= 3;
    more.hidden = shown >= items.length;
    more.textContent = `Show more (${formatCount(items.length - shown)} left)`;
  };
  more.onclick();
  return more;
}

// A column is {title, cell(item), number}. One whose cells are all empty is left out if `optional`.
function table(columns, items, { batch = 250, decorate = () => {} } = {}) {
  const shown = columns.filter((c) => !c.optional || items.some((item) => c.cell(item)));
  const cell = (tag, column, content) =>
    element(tag, { className: column.number ? "number" : "" }, content);
  const body = element("tbody");
  const toRow = (item) => {
    const row = element("tr", {}, shown.map((column) => cell("td", column, column.cell(item))));
    decorate(row, item);
    return row;
  };
  const more = appendInBatches(body, items, toRow, batch);
  const head = element("thead", {}, element("tr", {}, shown.map((c) => cell("th", c, c.title))));
  return element("div", { className: "scroll" }, element("table", {}, head, body), more);
}
