// Sorts the runs' logged keys into panels, and turns each into the layers and the signs of a chart.

const SIGNS = { edit: "✎", resume: "↻", rollback: "⏮︎", fork: "◆", spike: "▲", best: "★", failure: "✖︎" };
const SIGN_TONES = { edit: "warn", resume: "quiet", rollback: "warn", fork: "accent", spike: "bad", best: "good", failure: "bad" };
const SOUND_STATES = ["finished", "running"];

// The panel that a key belongs in, and its name there. Training and validation values of one thing share a panel.
function placeOf(key) {
  const [top, second, ...rest] = key.split(".");
  if (key === "train.loss") return { panel: "loss", label: "train" };
  if (key === "train.epoch_loss") return { panel: "loss", label: "train, epoch mean" };
  if (key === "train.max_loss") return { panel: "highest loss", label: "train" };
  if (key === "train.max_grad_norm") return { panel: "grad_norm", label: "train, highest" };
  if (top === "train") return { panel: [second, ...rest].join("."), label: "train" };
  if (top === "scores" && rest.length) return { panel: rest.join("."), label: second === "train" ? "train set" : second };
  if (key.endsWith(".current_lr")) return { panel: "learning rate", label: top === "optimizers" ? second : "" };
  if (top === "shared" && rest.length > 1) return { panel: `shared.${second}`, label: rest.join(".") };
  return { panel: key, label: "" };
}

// Returns pairs of a title and its lines.
function panelsOf(runs) {
  const panels = new Map();
  for (const run of runs) {
    const hasSeveralRates = Object.keys(run.series).some((key) => key.startsWith("optimizers."));
    for (const [key, series] of Object.entries(run.series)) {
      if (key === "optimizer.current_lr" && hasSeveralRates) continue;
      const place = placeOf(key);
      panels.set(place.panel, [...(panels.get(place.panel) ?? []), { ...place, ...series, key, run }]);
    }
  }
  const rank = ([title, lines]) => (title === "loss" ? 0 : ["scores.", "train.", ""].findIndex((top) => lines.some((each) => each.key.startsWith(top))) + 1);
  return [...panels].sort((a, b) => rank(a) - rank(b));
}

// One run's lines differ in colour. With several runs, the colour is the run and the dash is the set.
// Of two lines that measure the same thing, the noisier is faint.
function styled(lines, isOverlay) {
  const isTraining = (line) => line.label.split(",")[0] === "train";
  const sets = unique(["validation", ...lines.filter((each) => !isTraining(each)).map((each) => each.label)]);
  const has = (line, key) => lines.some((each) => each.run === line.run && each.key === key && each.steps.length > 4);
  const isOneKind = lines.every(isTraining);
  return lines.map((line) => {
    const place = line.label ? sets.indexOf(line.label) : -1;
    const isFaint = line.key === "train.max_grad_norm" || (line.key === "train.loss" && has(line, "train.epoch_loss"));
    const opacity = isFaint ? (isOverlay ? 0.25 : 0.4) : 1;
    if (!isOverlay) return { ...line, name: line.label, colour: colour(place + 1), dash: "solid", opacity };
    const dash = place === 0 || !line.label || isOneKind || isFaint ? "solid" : place < 0 ? "dotted" : "dashed";
    return { ...line, name: present([line.run.title, line.label]).join(" · "), colour: line.run.colour, dash, opacity };
  });
}

// With several runs, the legend has one line of each with its last value, and then says what the dashes mean.
function legendItems(lines, isOverlay) {
  const item = ({ colour, dash, opacity, last }, name) => ({ colour, dash, opacity, name, value: measured(last) });
  if (!isOverlay) return lines.slice(0, 24).map((line) => item(line, line.name));
  const main = lines.find((each) => each.dash === "solid" && each.opacity === 1) ?? lines[0];
  const runItem = (run) => {
    const line = lines.find((each) => each.run === run && each.label === main.label) ?? lines.find((each) => each.run === run);
    return { ...item(line, line.label === main.label ? run.title : line.name), state: SOUND_STATES.includes(run.state) ? null : run.state };
  };
  const kinds = [main, ...lines].filter((line, i, all) => line.label && all.findIndex((each) => each.label === line.label) === i);
  return [
    ...unique(lines.map((each) => each.run)).map(runItem),
    ...kinds.slice(0, 6).map(({ dash, opacity, label }) => ({ colour: tone("quiet"), dash, opacity, name: label })),
  ];
}

// An exponential average, corrected for its start. It is of the whole run, so no zoom changes it.
function smoothed(line, weight) {
  const { steps, values } = line.means ?? line;
  let total = 0;
  let share = 0;
  const average = (value) => {
    total = weight * total + value;
    share = weight * share + 1;
    return total / share;
  };
  return { steps, values: values.map(average) };
}

// Returns the points with a break at each gap. A fork is left to its parent's curve up to its start.
function withGaps({ steps, values }, { gaps, run }) {
  const points = [...steps.map((step, i) => [step, values[i]]), ...gaps.map((step) => [step, null])].sort((a, b) => a[0] - b[0]);
  const own = points.slice(Math.max(0, points.findLastIndex(([step]) => step <= run.start)));
  return { x: own.map(([step]) => step), y: own.map(([, value]) => value) };
}

// `at(run, step)` gives the `read` and the `pick` of a point.
function layersOf(line, smoothing, at) {
  const isSmoothed = smoothing > 0 && line.panel !== "learning rate";
  const style = { kind: "line", key: line.key, run: line.run.name, colour: line.colour, dash: line.dash };
  const points = withGaps(line, line);
  const logged = {
    ...style,
    ...points,
    width: line.opacity < 1 || line.is_thinned ? 1 : 2,
    opacity: isSmoothed ? 0.2 : line.opacity,
    isPreferred: line.run.isCurrent,
    read: (i) => at(line.run, points.x[i]).read(),
    pick: (i) => at(line.run, points.x[i]).pick(),
  };
  const smooth = () => ({ ...style, ...withGaps(smoothed(line, smoothing), line), opacity: line.opacity, isSmoothed });
  return [logged, isSmoothed && smooth()];
}

const ownMarks = (run) => run.marks.filter((mark) => mark.step > run.start || (mark.step === run.start && mark.kind !== "spike"));

// A spike may lie between two logged steps, so it is a ring at its own step and height.
function spikeLayer(run, ink, at) {
  const spikes = ownMarks(run).filter((mark) => isNumber(mark.value));
  const [x, y] = [spikes.map((each) => each.step), spikes.map((each) => each.value)];
  const point = (i) => at(run, x[i]);
  return { kind: "dots", key: "spikes", run: run.name, x, y, colour: ink, isOpen: true, read: (i) => point(i).read(), pick: (i) => point(i).pick() };
}

// Events stand above the plot. Below it, a cross is a value that is not finite, and a triangle one that a log scale lacks.
function signsOf(lines, isOverlay, isLog, at) {
  const isShown = ({ kind }) => kind !== "spike" || lines[0].panel.endsWith("loss");
  const events = unique(lines.map((each) => each.run)).flatMap((run) => ownMarks(run).filter(isShown).map(({ step, kind }) => ({
    x: step,
    text: SIGNS[kind],
    colour: isOverlay ? run.colour : tone(SIGN_TONES[kind]),
    hasRule: !isOverlay || kind !== "best",
    ...at(run, step),
  })));
  const low = (line, steps, text) =>
    steps.filter((step) => step > line.run.start).map((step) => ({ x: step, text, colour: line.colour, isLow: true, ...at(line.run, step) }));
  const notPositive = (line) => (isLog ? line.steps.filter((_, i) => line.values[i] <= 0) : []);
  return [...events, ...lines.flatMap((line) => [...low(line, line.gaps, "×"), ...low(line, notPositive(line), "▽")])];
}

function panelNote(lines, isLog) {
  return sentences(
    lines.some((line) => line.gaps.length) && "× marks values that are not finite.",
    isLog && lines.some((line) => line.values.some((each) => each <= 0)) && "▽ marks values of zero or less, which a log scale cannot show.",
    lines.some((line) => line.is_thinned) && `Thinned to its highs and lows${saved ? "" : "; zoom in for every point"}.`,
  );
}

// Returns what the lines have for exactly that step, as pairs of a line and its value. The server knows what is thinned out.
async function valuesAt(lines, step) {
  const own = lines.filter((line) => step >= line.run.start);
  const known = (line) => (line.gaps.includes(step) ? null : line.values[line.steps.indexOf(step)]);
  const unsure = saved ? [] : unique(own.filter((line) => line.means && known(line) === undefined).map((line) => line.run.name));
  const rowOf = async (run) => [run, (await ask("row", { run, step }).catch(() => ({ row: {} }))).row];
  const rows = new Map(await Promise.all(unsure.map(rowOf)));
  const pairs = own.map((line) => [line, known(line) === undefined ? rows.get(line.run.name)?.[line.key] : known(line)]);
  return pairs.filter(([, value]) => value !== undefined);
}

async function stepTip(lines, step, isOverlay) {
  const pairs = await valuesAt(lines, step);
  const runs = unique(lines.map((each) => each.run));
  const event = (run) => (mark) => tipRow(`${SIGNS[mark.kind]} ${isOverlay ? `${run.title}: ` : ""}${mark.kind}: ${mark.text}`);
  return [
    tipTitle(`step ${shown(step)}`),
    pairs.map(([line, value]) => tipRow([swatch(line.colour, line.dash), line.name || line.key], measured(value, 5))),
    runs.map((run) => ownMarks(run).filter((mark) => mark.step === step).map(event(run))),
    saved && pairs.length < lines.length && lines.some((each) => each.is_thinned) && tipRow(quiet("A report has only some steps of a long curve.")),
  ];
}
