// Draws charts as SVG, and lets the pointer and the keyboard read their points. A chart is drawn only while in sight.
//
// A figure is { x, y, layers, signs, onZoom, onKey }, where x and y are axes as scales.js describes them.
// A layer is { kind, x, y, colour, … }, of the kind "line", "dots" or "bars". A null in y breaks a line.
// Its `read(i)` gives the rows of a point's tip, or a promise of them, and its `pick(i)` is called on a click.
// Of the points at one step, the keyboard goes to that of a layer that `isPreferred`.
// A sign is { x, text, colour, hasRule, isLow, read, pick }, and stands above or below the plot.

const colour = (number) => `var(--series-${number % 10})`;
const tone = (name) => `var(--${name})`;
const LETTER_WIDTH = 6.3;
const SIGN_HEIGHT = 14;
const DASHES = { solid: "none", dashed: "6 4", dotted: "2 3" };

const sight = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) target.chart.notice(isIntersecting);
}, { rootMargin: "200px" });
const sizes = new ResizeObserver((entries) => entries.forEach(({ target }) => target.chart.paint()));

const tip = {
  owner: null,

  show(owner, rows, [left, top]) {
    const node = byId("tip");
    this.owner = owner;
    fill(node, present(rows));
    node.hidden = false;
    const { width, height } = node.getBoundingClientRect();
    const { clientWidth, clientHeight } = document.documentElement;
    const side = left + 14 + width < clientWidth ? left + 14 : left - 14 - width;
    node.style.left = `${clamp(side, 8, clientWidth - width - 8)}px`;
    node.style.top = `${clamp(side < 8 ? top - height - 14 : top - height / 2, 8, clientHeight - height - 8)}px`;
  },

  hide(owner) {
    if (this.owner === owner) byId("tip").hidden = true;
  },
};
const tipTitle = (text) => element("b", {}, text);
const tipRow = (name, value) => element("", {}, element("span", {}, name), value && element("b", {}, value));

const SYMBOLS = {
  dot: (r) => `m${-r},0a${r},${r} 0 1 0 ${2 * r},0a${r},${r} 0 1 0 ${-2 * r},0`,
  cross: (r) => `m${-r},${-r}l${2 * r},${2 * r}m0,${-2 * r}l${-2 * r},${2 * r}`,
  bar: (r) => `m0,${-r}v${2 * r}`,
  star: (r) => `m0,${-r}l${0.588 * r},${1.809 * r}l${-1.539 * r},${-1.118 * r}h${1.902 * r}l${-1.539 * r},${1.118 * r}z`,
};

const PAINTERS = {
  line({ colour, width = 2, dash = "solid", opacity = 1 }, places) {
    const spot = (place) => place.map((each) => each.toFixed(1));
    const moves = places.map((place, i) => place && `${places[i - 1] ? "L" : "M"}${spot(place)}`);
    const alone = places.filter((place, i) => place && !places[i - 1] && !places[i + 1]);
    return drawing("g", { opacity },
      drawing("path", { d: present(moves).join(""), fill: "none", stroke: colour, "stroke-width": width, "stroke-dasharray": DASHES[dash], "stroke-linejoin": "round" }),
      alone.map(([cx, cy]) => drawing("circle", { cx, cy, r: 2.5, fill: colour })));
  },

  dots({ colour, symbol = "dot", size = 4, isOpen = false, opacity = 1 }, places) {
    const isStroked = isOpen || ["cross", "bar"].includes(symbol);
    const at = (value, i) => (Array.isArray(value) ? value[i] : value);
    return drawing("g", { "stroke-width": 1.8 }, places.map((place, i) => place && drawing("path", {
      d: `M${place}${SYMBOLS[symbol](at(size, i))}`,
      fill: isStroked ? "none" : at(colour, i),
      stroke: isStroked ? at(colour, i) : "none",
      opacity,
    })));
  },

  bars({ colour, width }, places, { x, y }) {
    const size = Math.max(1, 0.92 * Math.abs(x.place(width) - x.place(0)));
    const bar = ([middle, top]) => ({ x: middle - size / 2, y: Math.min(top, y.place(0)), width: size, height: Math.abs(y.place(0) - top) });
    return drawing("g", { fill: colour }, places.map((place) => place && drawing("rect", bar(place))));
  },
};

class Chart {
  points = []; // those that can be read, from left to right
  current = null;

  constructor(label, height = 270) {
    const help = "The arrow keys read its points.";
    this.node = element(".chart", { chart: this, tabIndex: 0, role: "group", "aria-label": `${label}. ${help}`, "data-id": label });
    this.node.style.height = `${height}px`;
    this.node.onpointerdown = (event) => this.pressed(event);
    this.node.onpointermove = (event) => this.moved(event);
    this.node.onpointerup = (event) => this.released(event);
    this.node.onpointerleave = (event) => event.pointerType === "touch" || this.point(null);
    this.node.onpointercancel = this.node.onblur = () => this.point(null);
    this.node.onkeydown = (event) => this.typed(event);
    sight.observe(this.node);
    sizes.observe(this.node);
  }

  forget() {
    sight.unobserve(this.node);
    sizes.unobserve(this.node);
    this.point(null);
  }

  notice(isSeen) {
    this.isSeen = isSeen;
    this.paint();
  }

  draw(figure) {
    this.figure = { signs: [], ...figure, layers: present(figure.layers) };
    this.paintedWidth = null;
    this.paint();
    return this.node;
  }

  paint() {
    const { clientWidth: width, clientHeight: height } = this.node;
    if (!this.isSeen || !this.figure || !width || width === this.paintedWidth) return;
    this.paintedWidth = width;
    this.points = [];
    const frame = this.frame(width, height);
    const { left, right, top, bottom } = this.box;
    const inside = { x: left - 4, y: top - 6, width: right - left + 10, height: bottom - top + 12 };
    const clipped = drawing("svg", { ...inside, viewBox: Object.values(inside).join(" ") }, this.figure.layers.map((each) => this.layer(each)));
    this.cursor = drawing("path", { class: "cursor" });
    this.node.replaceChildren(drawing("svg", { width, height, "aria-hidden": "true" }, frame, clipped, this.signs(), this.cursor));
    this.points.sort((a, b) => a.place[0] - b.place[0]);
    const { current } = this;
    if (current) this.point(this.points.find((each) => each.x === current.x && each.y === current.y) ?? null);
  }

  // Sets up the scales, and returns the grid and the axes' texts.
  frame(width, height) {
    const { layers, signs } = this.figure;
    const x = (this.x = new Scale(this.figure.x, layers.flatMap((each) => each.x)));
    const isInView = (value) => !this.figure.x.range || (value >= x.range[0] && value <= x.range[1]);
    const y = (this.y = new Scale(this.figure.y, layers.flatMap((each) => each.y.filter((_, i) => isInView(each.x[i])))));
    const rows = y.ticks(Math.max(4, height / 55), Math.floor((0.4 * width) / LETTER_WIDTH));
    const left = 16 + LETTER_WIDTH * Math.max(1, ...rows.map(([, text]) => text.length)) + (y.axis.title ? 18 : 0);
    const top = signs.some((each) => !each.isLow) ? 12 + SIGN_HEIGHT : 12;
    const bottom = height - (x.axis.title ? 38 : 22);
    const right = width - 14;
    this.box = { left, right, top, bottom };
    x.spread(left, right);
    y.spread(bottom, top);
    const text = (words, across, down, more = {}) => drawing("text", { x: across, y: down, "text-anchor": "middle", ...more }, words);
    const column = ([value, words]) => text(words, Math.min(x.place(value), width - (LETTER_WIDTH * words.length) / 2), bottom + 16);
    const row = ([value, words]) => [
      drawing("path", { class: "rule", d: `M${left},${y.place(value)}H${right}` }),
      text(words, left - 8, y.place(value) + 4, { "text-anchor": "end" }),
    ];
    const title = (axis, room) => shortened([axis.title], Math.floor(room / LETTER_WIDTH))[0];
    return [
      rows.map(row),
      x.ticks(Math.max(2, (right - left) / 80), 12).map(column),
      drawing("path", { d: `M${left},${bottom}H${right}`, stroke: tone("line") }),
      x.axis.title && text(title(x.axis, right - left), (left + right) / 2, height - 4),
      y.axis.title && text(title(y.axis, height - 20), -(top + bottom) / 2, 11, { transform: "rotate(-90)" }),
    ];
  }

  layer(layer) {
    const { x, y, box } = this;
    const places = layer.x.map((value, i) => (x.holds(value) && y.holds(layer.y[i]) ? [x.place(value), y.place(layer.y[i])] : null));
    places.forEach((place, i) => {
      if (!layer.read || !place || place[0] < box.left - 0.5 || place[0] > box.right + 0.5) return;
      this.points.push({ x: layer.x[i], y: layer.y[i], place, isPreferred: layer.isPreferred, read: () => layer.read(i), pick: layer.pick && (() => layer.pick(i)) });
    });
    return PAINTERS[layer.kind](layer, places, this);
  }

  // Signs that would cover each other are stacked.
  signs() {
    const { left, right, top, bottom } = this.box;
    const taken = [];
    const visible = this.figure.signs.filter((sign) => this.x.place(sign.x) >= left - 0.5 && this.x.place(sign.x) <= right + 0.5);
    return visible.map((sign) => {
      const across = this.x.place(sign.x);
      let down = sign.isLow ? bottom - 6 : top - 10;
      const isCovered = () => taken.some((other) => other[1] === down && Math.abs(other[0] - across) < 9);
      while (!sign.isLow && down < top + 3 * SIGN_HEIGHT && isCovered()) down += SIGN_HEIGHT;
      const isDrawn = !isCovered();
      if (isDrawn) taken.push([across, down]);
      if (sign.read) this.points.push({ x: sign.x, y: sign.text, place: [across, down], read: sign.read, pick: sign.pick });
      const rule = { d: `M${across},${top}V${bottom}`, stroke: sign.colour, "stroke-dasharray": DASHES.dotted, opacity: 0.6 };
      const glyph = { class: "sign", x: across, y: down + 4, "text-anchor": "middle", style: `fill: ${sign.colour}; font-size: 13px` };
      return isDrawn && [sign.hasRule && drawing("path", rule), drawing("text", glyph, sign.text)];
    });
  }

  async point(point) {
    this.current = point;
    this.node.classList.toggle("pickable", Boolean(point?.pick));
    const rule = point && this.figure.onZoom ? `M${point.place[0]},${this.box.top}V${this.box.bottom}` : "";
    this.cursor?.setAttribute("d", point ? `${rule}M${point.place}${SYMBOLS.dot(5)}` : "");
    if (!point) return tip.hide(this);
    const rows = await point.read();
    const { left, top } = this.node.getBoundingClientRect();
    if (this.current === point) tip.show(this, rows, [left + point.place[0], top + point.place[1]]);
  }

  placeOf(event) {
    const { left, top } = this.node.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  // Along a curve, the distance across counts most.
  nearest([across, down]) {
    const weight = this.figure?.onZoom ? 0.2 : 1;
    const distance = ({ place }) => Math.hypot(place[0] - across, weight * (place[1] - down));
    const point = this.points.reduce((best, each) => (best && distance(best) <= distance(each) ? best : each), null);
    return point && (this.figure.onZoom || distance(point) < 40) ? point : null;
  }

  pressed(event) {
    if (event.button) return;
    this.press = { across: this.placeOf(event)[0], before: event.pointerType === "touch" ? this.current : undefined };
    this.node.setPointerCapture(event.pointerId);
    this.point(this.nearest(this.placeOf(event)));
  }

  dragged(event) {
    if (!this.press || !this.figure?.onZoom || event.pointerType === "touch") return null;
    const span = ends([this.press.across, this.placeOf(event)[0]].map((each) => clamp(each, this.box.left, this.box.right)));
    return span[1] - span[0] > 6 ? span : null;
  }

  moved(event) {
    const span = this.dragged(event);
    this.node.querySelector(".selection")?.remove();
    const point = span ? null : this.nearest(this.placeOf(event));
    if (point !== this.current) this.point(point);
    if (span) this.cursor.after(drawing("path", { class: "selection", d: `M${span[0]},${this.box.top}H${span[1]}V${this.box.bottom}H${span[0]}z` }));
  }

  // A finger has no hover, so its first tap reads a point, and a second one near it picks it.
  released(event) {
    const span = this.dragged(event);
    const { press, current } = this;
    this.press = null;
    this.node.querySelector(".selection")?.remove();
    if (span) return this.figure.onZoom(span.map((each) => this.x.valueAt(each)));
    if (!press || !current) return;
    if (press.before === undefined) current.pick?.();
    else if (press.before && Math.abs(press.before.place[0] - current.place[0]) < 12) press.before.pick?.();
  }

  typed(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (this.figure?.onKey?.(event)) {
      this.point(null);
      return event.preventDefault();
    }
    // The tip of a curve's point has all the values of its step, so one point stands for the step.
    const preferred = new Map(this.points.toReversed().filter((each) => each.isPreferred).map((each) => [each.x, each]));
    const firsts = this.points.filter((each, i) => each.x !== this.points[i - 1]?.x);
    const stops = this.figure.onZoom ? firsts.map((each) => preferred.get(each.x) ?? each) : this.points;
    const column = this.points.filter((each) => each.x === this.current?.x).sort((a, b) => a.place[1] - b.place[1]);
    const vertical = { ArrowUp: -1, ArrowDown: 1 }[event.key];
    const now = stops.findIndex((each) => (this.figure.onZoom ? each.x === this.current?.x : each === this.current));
    const last = stops.length - 1;
    const far = Math.ceil(stops.length / 10);
    const next = { ArrowRight: now + 1, ArrowLeft: now < 0 ? last : now - 1, PageDown: now + far, PageUp: now - far, Home: 0, End: last }[event.key];
    if (next !== undefined) this.point(stops[clamp(next, 0, last)] ?? null);
    else if (vertical && column.length) this.point(column[clamp(column.indexOf(this.current) + vertical, 0, column.length - 1)]);
    else if (event.key === "Enter") this.current?.pick?.();
    else if (event.key === "Escape") this.point(null);
    else return;
    event.preventDefault();
  }
}

const plotted = (label, figure, height) => new Chart(label, height).draw(figure);
const guide = (x, y) => ({ kind: "line", x, y, colour: tone("quiet"), width: 1, dash: "dotted" });

// An item is { colour, dash, name, value, state, opacity }.
const legend = (items) =>
  element(".legend", {}, items.map(({ colour, dash, name, value, state, opacity = 1 }) => {
    const line = swatch(colour, dash);
    line.style.opacity = opacity;
    return element("span", {}, line, name, value && element("b", {}, value), state && badge(state));
  }));
