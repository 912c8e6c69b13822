// Plotly in the page's own style. A chart is drawn only while it is in sight.

const token = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const isTouched = matchMedia("(pointer: coarse)").matches;

function colour(number) {
  const colours = token("series").split(" ");
  return colours[number % colours.length];
}

// Plotly reads some HTML in its texts, so all of a user's go through this.
function plain(text, most = 200) {
  const short = String(text).length > most ? `${String(text).slice(0, most - 1)}…` : String(text);
  return short.replace(/[&<>%$]/g, (character) => `&#${character.charCodeAt(0)};`);
}

// Plotly would write 200,000 as 2e+5.
const plainUpTo = (values) => (ends(values.map(Math.abs))[1] < 1e9 && ends(values.map(Math.abs))[1] >= 1 ? { exponentformat: "none" } : {});

function axis(title, more = {}) {
  const lines = { gridcolor: token("grid"), linecolor: token("line"), zeroline: false };
  const numbers = { automargin: true, exponentformat: "e", minexponent: 4, separatethousands: true, ticklabelstandoff: 4 };
  return { title: { text: plain(title, 60), standoff: 8, font: { size: 12 } }, ...lines, ...numbers, ...more };
}

const LOG = { type: "log", minorloglabels: "complete", nticks: 5 };
const ticks = (names, most = 22) => ({ tickvals: names.map((_, i) => i), ticktext: names.map((each) => plain(each, most)) });

const sight = new IntersectionObserver(
  (entries) => entries.forEach((entry) => ((entry.target.isSeen = entry.isIntersecting), paint(entry.target))),
  { rootMargin: "200px" },
);
const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (target.drawnWidth && target.clientWidth && target.drawnWidth !== target.clientWidth) {
      target.drawnWidth = target.clientWidth;
      Plotly.relayout(target, { width: target.clientWidth });
    }
  }
});

function paint(node) {
  if (!(node.isSeen && node.figure && node.isConnected)) return;
  const [traces, layout] = node.figure;
  const base = {
    width: node.clientWidth,
    height: node.clientHeight,
    margin: { l: 8, r: 12, t: 16, b: 8 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: token("quiet") },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    hoverlabel: { bgcolor: token("card"), bordercolor: token("line"), font: { color: token("text"), size: 12 }, namelength: -1 },
    hovermode: "closest",
    showlegend: false,
    dragmode: isTouched ? false : "zoom", // a finger scrolls the page
  };
  const isNew = !node.drawnWidth;
  [node.figure, node.drawnWidth] = [null, node.clientWidth];
  const options = { displayModeBar: false, showTips: false, doubleClick: "autosize", showAxisRangeEntryBoxes: false };
  Plotly.react(node, traces, { ...base, ...layout }, options);
  if (isNew) Object.entries(node.events).forEach(([name, listener]) => node.on(name, listener));
}

function draw(node, traces, layout) {
  node.figure = [traces, layout];
  paint(node);
  return node;
}

function chart(label, { height, events = {} } = {}) {
  const node = element(".chart", { role: "img", "aria-label": label, events, style: height ? { height: `${height}px` } : {} });
  sight.observe(node);
  sizes.observe(node);
  return node;
}

function forget(node) {
  sight.unobserve(node);
  sizes.unobserve(node);
  Plotly.purge(node);
}

const legend = (items) =>
  element(".legend", {}, items.map(([ink, dash, name, value]) => element("span", {}, swatch(ink, dash), name, value && element("b", {}, value))));

const guide = (x, y) => ({ x, y, mode: "lines", line: { color: token("quiet"), width: 1, dash: "dot" }, hoverinfo: "skip" });

function histogram({ counts, low, high }) {
  const width = (high - low) / counts.length;
  return {
    type: "bar",
    x: counts.map((_, i) => low + (i + 0.5) * width),
    y: counts,
    width: 0.92 * width,
    marker: { color: colour(0) },
    hovertemplate: "%{y:,} near %{x:.3g}<extra></extra>",
  };
}
