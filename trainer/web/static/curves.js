// The curves of the chosen runs, their edits and resumes, and how their configs differ.

const SIGNS = { edit: "✎", resume: "↻", best: "★" };
const curveOptions = { smoothing: 0, isLog: false, steps: null };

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

// An exponential average, corrected for its start.
function smoothed(values, weight) {
  let [total, share] = [0, 0];
  return values.map((value) => (total = weight * total + value) / (share = weight * share + 1));
}

function marksOf({ edits, resumes, best }) {
  const changes = (values) => Object.entries(values).map(([key, value]) => `${key} = ${shown(value)}`).join(", ");
  return [
    ...edits.map((each) => ({ step: each.step, kind: "edit", text: changes(each.values) })),
    ...resumes.map((step) => ({ step, kind: "resume", text: "went on from a checkpoint" })),
    ...(best ? [{ step: best.step, kind: "best", text: best.of }] : []),
  ].sort((a, b) => a.step - b.step);
}

function panelsOf(runs) {
  const panels = new Map();
  for (const run of runs) {
    const hasSeveralRates = Object.keys(run.series).some((key) => key.startsWith("optimizers."));
    for (let [key, series] of Object.entries(run.series)) {
      if (key === "optimizer.current_lr" && hasSeveralRates) continue;
      const { step, loss } = run.status ?? {};
      if (key === "train.loss" && isNumber(loss) && step > series.steps.at(-1) && !curveOptions.steps) {
        series = { ...series, steps: [...series.steps, step], values: [...series.values, loss], last: loss };
      }
      const place = placeOf(key);
      panels.set(place.panel, [...(panels.get(place.panel) ?? []), { ...place, ...series, key, run }]);
    }
  }
  const rank = ([title, lines]) => (title === "loss" ? 0 : lines.some((each) => /^(scores|train)\./.test(each.key)) ? 1 : 2);
  return [...panels].sort((a, b) => rank(a) - rank(b));
}

// One run's lines differ in colour. With several runs, colour is the run and the dash is the set.
function styled(lines, isOverlay) {
  const sets = unique(["validation", ...lines.map((each) => each.label).filter((each) => !/^train(, epoch mean| set)?$/.test(each))]);
  const hasMean = (line) => lines.some((each) => each.run === line.run && each.key === "train.epoch_loss" && each.steps.length > 4);
  const visible = lines.filter((line) => !isOverlay || line.key !== (hasMean(line) ? "train.loss" : "train.epoch_loss"));
  const isOneKind = unique(visible.map((line) => line.label.split(",")[0])).length === 1;
  return visible.map((line) => {
    const place = line.label ? sets.indexOf(line.label) : -1;
    const isFaint = !isOverlay && line.key === (hasMean(line) ? "train.loss" : "train.epoch_loss") && lines.some((each) => each.key === "train.loss") && !curveOptions.smoothing;
    if (!isOverlay) return { ...line, name: line.label, colour: colour(place + 1), dash: "solid", isFaint };
    const dash = place === 0 || !line.label || isOneKind ? "solid" : place < 0 ? "dot" : "dash";
    return { ...line, name: [line.run.title, line.label].filter(Boolean).join(" · "), colour: line.run.colour, dash, isFaint };
  });
}

// With several runs, it has one line of each with its last value, and then what the dashes mean.
function legendItems(lines, isOverlay) {
  const item = (line, name) => [line.colour + (line.isFaint ? "66" : ""), line.dash, name, shown(line.last)];
  if (!isOverlay) return lines.slice(0, 24).map((line) => item(line, line.name));
  const main = (run) => lines.find((each) => each.run === run && each.dash === "solid") ?? lines.find((each) => each.run === run);
  const dashes = unique(lines.map((each) => each.dash));
  const meaning = (dash) => unique(lines.filter((each) => each.dash === dash).map((each) => each.label.split(",")[0])).slice(0, 3).join(", ");
  return [
    ...unique(lines.map((each) => each.run)).map((run) => item(main(run), run.title)),
    ...dashes.filter(meaning).map((dash) => [token("quiet"), dash, meaning(dash)]),
  ];
}

function tracesOf(line) {
  const trace = (points, more) => ({
    x: points.steps,
    y: points.values,
    name: plain(line.name || line.key),
    mode: points.steps.length < 3 ? "lines+markers" : "lines",
    line: { color: line.colour, width: line.isFaint || points.means ? 1 : 2, dash: line.dash },
    hovertemplate: "%{y:.5~g}",
    ...more,
  });
  if (!curveOptions.smoothing || line.panel === "learning rate") return [trace(line, { opacity: line.isFaint ? 0.35 : 1 })];
  const { steps, values } = line.means ?? line;
  const smooth = { steps, values: smoothed(values, curveOptions.smoothing) };
  return [trace(line, { opacity: 0.2 }), trace(smooth, { hovertemplate: "%{y:.5~g} smoothed" })];
}

function markings(runs, [first, last], isOverlay) {
  const marks = runs.flatMap((run) => marksOf(run).map((mark) => ({ ...mark, run })));
  const seen = marks.filter((mark) => mark.step >= first && mark.step <= last).slice(-100);
  const tone = (mark) => (isOverlay ? mark.run.colour : token({ edit: "warn", resume: "quiet", best: "good" }[mark.kind]));
  const place = (mark) => ({ type: "line", x0: mark.step, x1: mark.step, yref: "paper", y0: 0, y1: 1 });
  return {
    shapes: seen.map((mark) => ({ ...place(mark), line: { color: tone(mark), width: 1, dash: "dot" }, opacity: 0.8 })),
    annotations: seen.map((mark) => ({
      x: mark.step,
      y: 1,
      yref: "paper",
      yanchor: "bottom",
      yshift: mark.kind === "resume" ? -14 : 0,
      showarrow: false,
      text: SIGNS[mark.kind],
      font: { color: tone(mark), size: 12 },
      hovertext: plain(`${mark.kind} at step ${shown(mark.step)}: ${mark.text}`),
    })),
  };
}

// Plotly would fit the height to all the points, and not to those in the zoomed range.
function heightOf(lines, [first, last], isLog) {
  const inside = lines.flatMap((line) => line.values.filter((value, i) => line.steps[i] >= first && line.steps[i] <= last));
  const values = isLog ? inside.filter((each) => each > 0).map(Math.log10) : inside;
  const [low, high] = ends(values);
  return low < high ? { range: [low - 0.05 * (high - low), high + 0.05 * (high - low)] } : { autorange: true };
}

class CurvesView {
  constructor(page) {
    [this.page, this.answers, this.panels, this.end] = [page, new Map(), new Map(), 1];
    const changed = (name, read) => (event) => ((curveOptions[name] = read(event.target)), this.show());
    const { smoothing, isLog } = curveOptions;
    const slider = { type: "range", min: 0, max: 0.99, step: 0.01, value: smoothing, oninput: changed("smoothing", (each) => +each.value) };
    const box = { type: "checkbox", checked: isLog, onchange: changed("isLog", (each) => each.checked) };
    const typed = () => this.zoom([+this.ends[0].value, +this.ends[1].value || this.end]);
    this.ends = ["First step", "Last step"].map((name) => element("input", { type: "number", min: 0, "aria-label": name, onchange: typed }));
    this.reset = element("button", { type: "button", onclick: () => this.zoom(null) }, "Reset zoom");
    [this.chips, this.grid, this.rest] = [element(".chips"), element(".grid.large"), element(".grid.large")];
    const tools = element(".tools", {},
      element("label", {}, "Smoothing", element("input", slider)),
      element("label", {}, element("input", box), "Log scale"),
      element(".together", {}, "Steps", this.ends[0], "to", this.ends[1], this.reset));
    this.nodes = [this.chips, tools, this.grid, this.rest];
  }

  zoom(steps) {
    const [first, last] = (steps ?? []).map(Math.round);
    curveOptions.steps = last > first && (first > 0 || last < this.end) ? [Math.max(0, first), last] : null;
    this.show();
    this.page.refresh();
  }

  pressed(event) {
    const [first, last] = curveOptions.steps ?? [0, this.end];
    const moves = { "+": [0.25, -0.25], "=": [0.25, -0.25], "-": [-0.5, 0.5], ArrowLeft: [-0.2, -0.2], ArrowRight: [0.2, 0.2], 0: [-1e9, 1e9] };
    if (!moves[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    this.zoom([first, last].map((end, i) => Math.min(this.end, end + moves[event.key][i] * (last - first))));
  }

  async update() {
    const steps = curveOptions.steps;
    await Promise.all(this.page.overlaid.map(async (run) => {
      const old = this.answers.get(run);
      const answer = await ask("curves", { run, steps, known: old?.steps === steps ? old.version : null });
      if (answer.series) this.answers.set(run, { ...answer, steps });
    }));
    this.show();
  }

  show() {
    const { page } = this;
    const runs = page.overlaid.filter((name) => this.answers.has(name)).map((name) => (
      { ...this.answers.get(name), name, title: page.titleOf(name), colour: page.colourOf(name), status: page.statuses[name] }
    ));
    const panels = panelsOf(runs);
    const isConstant = ([title, lines]) => !/^(scores|train)\./.test(lines[0].key) && lines.every((each) => each.constant);
    if (saved || !curveOptions.steps || this.end === 1) {
      this.end = panels.reduce((end, [, lines]) => Math.max(end, ...lines.map((each) => each.steps.at(-1))), 1);
    }
    this.end = Math.max(this.end, ...runs.map((run) => run.status?.step ?? 0));
    this.reset.disabled = !curveOptions.steps;
    this.ends.forEach((input, i) => {
      input.placeholder = [0, this.end][i];
      if (document.activeElement !== input) input.value = curveOptions.steps?.[i] ?? "";
    });
    refill(this.chips, [page.overlaid, page.offered(), page.folders.length], () => this.runChips());
    const cards = panels.filter((each) => !isConstant(each)).map(([title, lines]) => this.panel(title, lines, runs));
    this.empty ??= card("No curves yet", "They appear when a run has logged its first steps.");
    fill(this.grid, cards.length ? cards : this.empty);
    for (const [title, made] of this.panels) if (!made.node.isConnected) this.panels.delete(title);
    const constants = panels.filter(isConstant).flatMap(([, lines]) => lines).map((each) => [each.run.title, each.key, each.last]);
    const marks = runs.flatMap((run) => marksOf(run).map((mark) => ({ ...mark, run: run.title })));
    const cut = runs.find((run) => run.is_cut);
    refill(this.rest, [constants, marks, runs.map((run) => [run.name, run.config]), !cut], () => [
      differences(runs), events(marks, runs.length > 1), constantsCard(constants, runs.length > 1),
      cut && card("Some keys are left out", "The page follows only the first 500 keys of a run."),
    ]);
  }

  runChips() {
    const { page } = this;
    const [offered, all] = [page.offered(), page.folders.filter((each) => each.kind === "run").map((each) => each.name)];
    const chip = (name) => {
      const box = { type: "checkbox", checked: page.overlaid.includes(name), "data-id": name, onchange: () => page.toggle(name) };
      return element("label.chip", {}, element("input", box), box.checked && swatch(page.colourOf(name)), page.titleOf(name));
    };
    const others = all.filter((name) => !offered.includes(name)).map((name) => new Option(name, name));
    const adding = { "aria-label": "Add a run", "data-id": "add", style: { width: "130px" }, onchange: (event) => page.toggle(event.target.value) };
    return all.length > 1 && [offered.map(chip), others.length > 0 && element("select", adding, new Option("Add a run…", ""), others)];
  }

  panel(title, given, runs) {
    if (!this.panels.has(title)) {
      const moved = (change) => {
        if ("xaxis.range[0]" in change) this.zoom([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
        else if (change["xaxis.autorange"]) this.zoom(null);
      };
      const plot = chart(`${title} by step. Plus and minus zoom, arrows move, and 0 resets.`, { events: { plotly_relayout: moved } });
      Object.assign(plot, { tabIndex: 0, onkeydown: (event) => this.pressed(event) });
      const names = element("");
      this.panels.set(title, { node: card(title, "", names, plot), plot, names });
    }
    const { node, plot, names } = this.panels.get(title);
    const lines = styled(given, runs.length > 1);
    const range = curveOptions.steps ?? [0, this.end];
    const items = legendItems(lines, runs.length > 1);
    refill(names, items, () => legend(items));
    const marks = markings(unique(lines.map((each) => each.run)), range, runs.length > 1);
    const mark = JSON.stringify([range, curveOptions, items, marks, lines.map((each) => [each.run.version, each.steps.length, each.steps[0]])]);
    if (plot.mark !== mark) {
      const isLog = curveOptions.isLog && lines.some((line) => line.values.some((each) => each > 0));
      const margin = curveOptions.steps ? 0 : 0.01 * this.end;
      const spike = { spikecolor: token("quiet"), spikethickness: 1, spikedash: "solid", hoverformat: ",d" };
      plot.mark = mark;
      draw(plot, lines.flatMap(tracesOf), {
        xaxis: axis("step", { range: [range[0], range[1] + margin], tickformat: ",~f", showgrid: false, showline: true, nticks: 7, ...spike }),
        yaxis: axis("", { ...(isLog ? LOG : { type: "linear", ...plainUpTo(lines.flatMap((line) => line.values)) }), fixedrange: true, ...heightOf(lines, range, isLog) }),
        hovermode: "x unified",
        ...marks,
      });
    }
    return node;
  }
}

function differences(runs) {
  if (runs.length < 2) return null;
  const differs = (key) => unique(runs.map((run) => JSON.stringify(run.config[key]))).length > 1;
  const keys = unique(runs.flatMap((run) => Object.keys(run.config))).filter(differs);
  const columns = runs.map((run) => ({ title: [swatch(run.colour), run.title], cell: (key) => shown(run.config[key], 6) }));
  if (!keys.length) return card("Config differences", "These runs have the same settings.");
  return wide(card("Config differences", "", table("Config differences", [{ title: "key", cell: keyText }, ...columns], keys)));
}

function events(marks, namesRuns) {
  const columns = [
    namesRuns && { title: "run", cell: (mark) => mark.run },
    { title: "step", cell: (mark) => shown(mark.step) },
    { title: "event", cell: (mark) => `${SIGNS[mark.kind]} ${mark.kind}` },
    { title: "what", cell: (mark) => mark.text },
  ];
  return marks.length > 0 && card("Events", "", table("Events", present(columns), marks.slice(-500)));
}

function constantsCard(rows, namesRuns) {
  const columns = [
    namesRuns && { title: "run", cell: (row) => row[0] },
    { title: "key", cell: (row) => keyText(row[1]) },
    { title: "value", isNumber: true, cell: (row) => shown(row[2]) },
  ];
  return rows.length > 0 && card("Constant values", "", table("Constant values", present(columns), rows));
}
