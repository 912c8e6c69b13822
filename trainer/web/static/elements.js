// Builds the page's elements. Text only ever becomes a text node, so no name or label can become markup.

const byId = (id) => document.getElementById(id);
const present = (children) => children.flat(Infinity).filter((each) => each || each === 0);

function element(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = document.createElement(name || "div");
  made.classList.add(...classes);
  for (const [key, value] of Object.entries(properties)) {
    if (key === "style") Object.assign(made.style, value);
    else if (key.includes("-")) made.setAttribute(key, value);
    else made[key] = value;
  }
  made.append(...present(children));
  return made;
}

function fill(parent, ...children) {
  const wanted = present(children);
  if (wanted.length === parent.childNodes.length && wanted.every((each, i) => each === parent.childNodes[i])) return;
  for (const chart of parent.querySelectorAll(".js-plotly-plot")) {
    if (!wanted.some((each) => each.contains?.(chart))) forget(chart);
  }
  parent.replaceChildren(...wanted);
}

// Draws again only if `content` has changed, and gives the keyboard's focus back to the control that had it.
function refill(parent, content, draw) {
  const mark = JSON.stringify([content, document.documentElement.dataset.theme]);
  if (parent.mark === mark) return;
  const focused = parent.contains(document.activeElement) && document.activeElement.dataset.id;
  const scrolled = [...parent.querySelectorAll(".scroll")].map((each) => [each.scrollLeft, each.scrollTop]);
  parent.mark = mark;
  fill(parent, draw());
  parent.querySelectorAll(".scroll").forEach((each, i) => scrolled[i] && each.scrollTo(...scrolled[i]));
  if (focused) [...parent.querySelectorAll("[data-id]")].find((each) => each.dataset.id === focused)?.focus();
}

function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

const isNumber = (value) => typeof value === "number";
const sum = (values) => values.reduce((total, each) => total + each, 0);
const mean = (values) => sum(values) / values.length;
const ends = (values) => [values.reduce((a, b) => Math.min(a, b), Infinity), values.reduce((a, b) => Math.max(a, b), -Infinity)];
const unique = (values) => [...new Set(values)];
const counted = (count, word) => `${shown(count)} ${word}${count === 1 ? "" : "s"}`;

function deviation(values) {
  const middle = mean(values);
  return Math.sqrt(sum(values.map((each) => (each - middle) ** 2)) / (values.length - 1));
}

function shown(value, digits = 4) {
  if (value === null || value === undefined) return "–";
  if (!isNumber(value)) return typeof value === "string" ? value : JSON.stringify(value);
  const size = Math.abs(value);
  if (size >= 1e12 || (size && size < 1e-3)) return Number(value.toPrecision(digits > 4 ? digits : Math.min(3, digits))).toExponential();
  if (Number.isInteger(value) || size >= 1000) return Math.round(value).toLocaleString("en");
  return String(Number(value.toPrecision(digits)));
}

function duration(seconds) {
  if (!isNumber(seconds)) return "–";
  if (seconds < 1) return `${shown(seconds < 1e-4 ? 0 : 1000 * seconds, 2)} ms`;
  if (seconds < 120) return `${shown(seconds, 3)} s`;
  return seconds < 7200 ? `${shown(seconds / 60, 3)} min` : `${shown(seconds / 3600, 3)} h`;
}

const card = (title, note, ...children) =>
  element("section.card", {}, element("h2", {}, title), note && element("p", {}, note), children);
const badge = (state) => element("span.badge", { "data-state": state }, state);
const keyText = (text) => element("span.key", {}, text);
const link = (text, onclick, id = text) => element("button.link", { type: "button", "data-id": id, onclick }, text);

function wide(made) {
  made.classList.add("wide");
  return made;
}

function swatch(colour, dash = "solid") {
  return element("span.swatch", { style: { color: colour, borderTopStyle: { dot: "dotted", dash: "dashed" }[dash] ?? "solid" } });
}

// A column is { title, cell(row), isNumber, sorted }. With `onSort`, the titles are buttons.
function table(label, columns, rows, { onSort, isBest } = {}) {
  const kind = (column) => (column.isNumber ? ".number" : "");
  const head = (column, i) => {
    const title = onSort && column.value ? link(column.title, () => onSort(column), `column ${i}`) : column.title;
    return element(`th${kind(column)}`, { scope: "col", ...(column.sorted && { "aria-sort": column.sorted }) }, title);
  };
  const line = (row) =>
    element(isBest?.(row) ? "tr.best" : "tr", {}, columns.map((column) => element(`td${kind(column)}`, {}, column.cell(row))));
  const parts = [element("thead", {}, element("tr", {}, columns.map(head))), element("tbody", {}, rows.map(line))];
  return element(rows.length > 20 ? ".scroll.long" : ".scroll", { tabIndex: 0, role: "region", "aria-label": label, "data-id": label }, element("table", {}, parts));
}

function toast(text, stays = false) {
  clearTimeout(toast.timer);
  byId("toast").textContent = text;
  if (!stays) toast.timer = setTimeout(() => (byId("toast").textContent = ""), 5000);
}
