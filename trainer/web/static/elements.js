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

function drawing(tag, attributes = {}, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...present(children));
  return made;
}

function fill(parent, ...children) {
  const wanted = present(children);
  if (wanted.length === parent.childNodes.length && wanted.every((each, i) => each === parent.childNodes[i])) return;
  for (const node of parent.querySelectorAll(".chart")) {
    if (!wanted.some((each) => each.contains?.(node))) node.chart.forget();
  }
  parent.replaceChildren(...wanted);
}

// Draws again only if `content` has changed, and gives the keyboard's focus back to the control that had it.
function refill(parent, content, draw) {
  const mark = JSON.stringify(content);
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
const ends = (values) => values.reduce(([low, high], each) => [Math.min(low, each), Math.max(high, each)], [Infinity, -Infinity]);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const sentences = (...texts) => present(texts).join(" ");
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

// JSON has null for a number that is not finite.
const measured = (value, digits) => (value === null ? "not finite" : shown(value, digits));

// Shortens the names by cutting out their middles or, if that would make some alike, what they all begin and end with.
function shortened(names, most) {
  const cut = (text) => (text.length > most ? `${text.slice(0, Math.ceil(most / 2) - 1)}…${text.slice(-Math.floor(most / 2))}` : text);
  const texts = names.map(String);
  if (unique(texts.map(cut)).length === unique(texts).length) return texts.map(cut);
  const sharedLength = (at) => [...texts[0]].findIndex((_, i) => texts.some((each) => each.at(at(i)) !== texts[0].at(at(i))));
  const start = Math.max(0, sharedLength((i) => i) - 4);
  const end = Math.max(0, sharedLength((i) => -1 - i) - 4);
  const cores = texts.map((each) => cut(`${start ? "…" : ""}${each.slice(start, each.length - end)}${end ? "…" : ""}`));
  return cores.map((each, i) => (cores.filter((other) => other === each).length > 1 ? `${each} (${i + 1})` : each));
}

function duration(seconds) {
  if (!isNumber(seconds)) return "–";
  if (seconds < 1e-3) return `${shown(seconds < 1e-7 ? 0 : 1e6 * seconds, 2)} µs`;
  if (seconds < 1) return `${shown(1000 * seconds, 2)} ms`;
  if (seconds < 120) return `${shown(seconds, 3)} s`;
  return seconds < 7200 ? `${shown(seconds / 60, 3)} min` : `${shown(seconds / 3600, 3)} h`;
}

const card = (title, note, ...children) =>
  element("section.card", {}, element("h2", {}, title), note && element("p", {}, note), children);
const badge = (state) => element("span.badge", { "data-state": state }, state);
const breakable = (text) => String(text).split(/(?<=[._/])/).map((part, i) => [i > 0 && element("wbr"), part]);
const keyText = (text) => element("span.key", {}, breakable(text));
const quiet = (...children) => element("span.quiet", {}, children);
const meter = (share) => element("span.meter", {}, element("span", { style: { width: `${100 * clamp(share, 0, 1)}%` } }));
const button = (text, onclick, more = {}) => element("button", { type: "button", "data-id": text, onclick, ...more }, text);
const link = (text, onclick, id = text) => element("button.link", { type: "button", "data-id": id, onclick }, text);

function wide(made) {
  made.classList.add("wide");
  return made;
}

const swatch = (colour, dash = "solid") => element("span.swatch", { style: { color: colour, borderTopStyle: dash } });

// A column is { title, cell(row), isNumber, sorted }. With `onSort`, the titles are buttons.
function table(label, columns, rows, { onSort, isBest, isLong = rows.length > 20 } = {}) {
  const kind = (column) => (column.isNumber ? ".number" : "");
  const head = (column, i) => {
    const title = onSort && column.value ? link(column.title, () => onSort(column), `column ${i}`) : column.title;
    return element(`th${kind(column)}`, { scope: "col", ...(column.sorted && { "aria-sort": column.sorted }) }, title);
  };
  const line = (row) =>
    element(isBest?.(row) ? "tr.best" : "tr", {}, columns.map((column) => element(`td${kind(column)}`, {}, column.cell(row))));
  const parts = [element("thead", {}, element("tr", {}, columns.map(head))), element("tbody", {}, rows.map(line))];
  return scrolling(label, element("table", {}, parts), isLong);
}

const scrolling = (label, content, isLong) =>
  element(isLong ? ".scroll.long" : ".scroll", { tabIndex: 0, role: "region", "aria-label": label, "data-id": label }, content);

// A row is [name, value, spread, note]. The names wrap, so none is cut.
function barList(rows) {
  const [low, high] = ends([0, ...rows.flatMap(([, value, spread]) => [value - (spread ?? 0), value + (spread ?? 0)])]);
  const span = (kind, from, to) => element(`i.${kind}`, { style: {
    left: `${(100 * (Math.min(from, to) - low)) / (high - low || 1)}%`,
    width: `${(100 * Math.abs(to - from)) / (high - low || 1)}%`,
  } });
  return element(".bars", {}, rows.map(([name, value, spread, note]) => element("", {},
    element("span", {}, typeof name === "string" ? breakable(name) : name),
    element("span.track", { "aria-hidden": "true" }, span("fill", 0, value), spread > 0 && span("spread", value - spread, value + spread)),
    element("span.number", {}, note))));
}

function toast(text) {
  clearTimeout(toast.timer);
  byId("toast").textContent = text;
  toast.timer = setTimeout(() => (byId("toast").textContent = ""), 6000);
}
