// The Curves view: the ticked runs' panels, the zoom, and the tables below them.

const zoomedSteps = () => [address.number("from"), address.number("to")]; // An end that is null follows the run.

class CurvesView {
  answers = new Map(); // by run
  problems = new Map();
  panels = new Map();
  end = 1; // the last step of any run

  constructor(page) {
    this.page = page;
    const smooth = () => address.choose({ smooth: +this.smoothing.value || null }, { replaces: true });
    this.smoothing = element("input", { type: "range", min: 0, max: 0.99, step: 0.01, onchange: smooth, oninput: () => this.showPanels() });
    this.log = element("input", { type: "checkbox", onchange: () => address.choose({ log: this.log.checked ? 1 : null }) });
    this.ends = ["First step", "Last step"].map((name, i) => element("input", { type: "number", min: 0, "aria-label": name, onchange: () => this.typed(i) }));
    this.reset = button("Reset zoom", () => address.choose({ from: null, to: null }));
    this.chips = element(".chips");
    this.notes = element(".stack");
    this.grid = element(".grid.large");
    this.tables = element(".grid.large");
    const tools = element(".tools", {},
      element("label", {}, "Smoothing", this.smoothing),
      element("label", {}, this.log, "Log scale"),
      element(".together", {}, "Steps", this.ends[0], "to", this.ends[1], this.reset),
      quiet(saved ? "Drag to zoom." : "Drag to zoom. Click a point to explain it or to fork from it."));
    this.nodes = [this.chips, tools, this.notes, this.grid, this.tables];
  }

  // An end that the other one has passed is dropped, since the user is about to type it anew.
  typed(changed) {
    const steps = this.ends.map((input) => (input.value === "" ? null : Math.max(0, Math.round(input.value))));
    if (!steps.includes(null) && steps[0] >= steps[1]) steps[1 - changed] = null;
    this.ends.forEach((input, i) => (input.value = steps[i] ?? ""));
    address.choose({ from: steps[0], to: steps[1] });
  }

  zoom([first, last]) {
    const from = clamp(Math.round(first), 0, this.end - 1);
    const to = Math.max(from + 1, Math.round(last));
    address.choose({ from: from || null, to: to < this.end ? to : null });
  }

  range() {
    const [from, to] = zoomedSteps();
    return [from ?? 0, Math.max((from ?? 0) + 1, to ?? this.end)];
  }

  // Returns whether the key zooms or moves the curves.
  pressed(event) {
    const [first, last] = this.range();
    const zooms = { "+": [0.25, -0.25], "=": [0.25, -0.25], "-": [-0.5, 0.5], 0: [-1e12, 1e12] };
    const move = zooms[event.key] ?? (event.shiftKey && { ArrowLeft: [-0.2, -0.2], ArrowRight: [0.2, 0.2] }[event.key]);
    if (move) this.zoom([first + move[0] * (last - first), last + move[1] * (last - first)]);
    return Boolean(move);
  }

  // Each run is fetched by itself, so one that cannot be read does not hold up the others.
  async update() {
    const { page } = this;
    const [first, last] = zoomedSteps();
    const names = page.overlaid;
    await Promise.all(names.map(async (run) => {
      const version = JSON.stringify([page.statuses[run]?.version, first, last]);
      if (this.answers.get(run)?.version === version) return;
      try {
        this.answers.set(run, { ...(await ask("curves", { run, first, last })), version });
        this.problems.delete(run);
      } catch (error) {
        if (!(error instanceof Refusal)) throw error;
        this.answers.delete(run);
        this.problems.set(run, error.message);
      }
    }));
    this.show();
    const pair = names.length === 2 && names.every((each) => this.answers.has(each));
    this.firstDifference = pair && { names, ...(await ask("difference", { one: names[0], other: names[1] })) };
    this.showTables();
  }

  runs() {
    const { page } = this;
    const names = page.overlaid.filter((name) => this.answers.has(name));
    return names.map((name) => {
      const answer = this.answers.get(name);
      const start = names.includes(answer.fork?.of) ? answer.fork.step : -1;
      return { ...answer, name, start, isCurrent: name === page.current, title: page.titleOf(name), colour: page.colourOf(name), state: page.statuses[name]?.state };
    });
  }

  show() {
    const { page } = this;
    const steps = zoomedSteps();
    this.end = Math.max(1, ...this.runs().flatMap((run) => [run.last_step, ...run.marks.map((mark) => mark.step)]));
    this.reset.disabled = steps.every((each) => each === null);
    this.log.checked = address.get("log") !== null;
    if (!this.smoothing.matches(":active")) this.smoothing.value = address.number("smooth") ?? 0;
    if (this.shownSteps !== String(steps)) this.ends.forEach((input, i) => (input.value = steps[i] ?? ""));
    this.shownSteps = String(steps);
    this.ends.forEach((input, i) => (input.placeholder = [0, this.end][i]));
    const states = page.overlaid.map((name) => page.statuses[name]?.state);
    refill(this.chips, [page.overlaid, page.offered(), page.folders, states], () => this.runChips());
    const problems = page.overlaid.filter((name) => this.problems.has(name)).map((name) => this.problems.get(name));
    const notes = present([problems, this.runs().some((run) => run.is_cut) && "Some keys are left out: the page follows only the first 500 of a run."]);
    refill(this.notes, notes, () => notes.map((each) => element("p.error", {}, each)));
    this.showPanels();
    this.showTables();
  }

  showPanels() {
    const runs = this.runs();
    const cards = panelsOf(runs).filter((each) => !isConstant(each)).map(([title, lines]) => this.panel(title, lines, runs.length > 1));
    const why = this.page.overlaid.length ? "They appear when a run has logged its first steps." : "Tick a run to see its curves.";
    if (cards.length) fill(this.grid, cards);
    else fill(this.grid, card("No curves yet", why));
    for (const [title, made] of this.panels) if (!made.node.isConnected) this.panels.delete(title);
  }

  showTables() {
    const runs = this.runs();
    const constants = panelsOf(runs).filter(isConstant).flatMap(([, lines]) => lines);
    const first = String(this.firstDifference?.names) === String(this.page.overlaid) ? this.firstDifference : null;
    const content = [constants.map((each) => [each.key, each.last]), runs.map((run) => [run.name, run.colour, run.facts, run.marks]), first];
    const pick = (run, step) => stepDialog(this.page, run, step);
    refill(this.tables, content, () => [differencesCard(runs, first), eventsCard(runs, pick), constantsCard(constants, runs.length > 1)]);
  }

  runChips() {
    const { page } = this;
    const offered = page.offered();
    const all = page.folders.filter((each) => each.kind === "run").map((each) => each.name);
    const chip = (name) => {
      const checked = page.overlaid.includes(name);
      const state = page.find(name) ? page.statuses[name]?.state : "missing";
      return element("label.chip", {},
        element("input", { type: "checkbox", checked, "data-id": name, onchange: (event) => page.toggle(name, event.target) }),
        checked && swatch(page.colourOf(name)),
        page.titleOf(name),
        checked && state && !SOUND_STATES.includes(state) && badge(state));
    };
    const others = all.filter((name) => !offered.includes(name)).map((name) => new Option(page.titleOf(name), name));
    const adding = { "aria-label": "Add a run", "data-id": "add", style: { width: "130px" }, onchange: (event) => page.toggle(event.target.value) };
    const isNeeded = all.length > 1 || page.overlaid.length !== 1;
    return isNeeded && [offered.map(chip), others.length > 0 && element("select", adding, new Option("Add a run…", ""), others)];
  }

  panel(title, given, isOverlay) {
    if (!this.panels.has(title)) {
      const chart = new Chart(`${title} by step. Plus and minus zoom, 0 resets, and Enter opens a step`);
      const [names, note] = [element(""), element("p")];
      this.panels.set(title, { node: card(title, "", names, note, chart.node), chart, names, note });
    }
    const panel = this.panels.get(title);
    const lines = styled(given, isOverlay);
    const smoothing = +this.smoothing.value;
    const isLog = this.log.checked;
    const items = legendItems(lines, isOverlay);
    const mark = JSON.stringify([this.range(), smoothing, isLog, items, lines.map((each) => [each.run.version, each.run.start, each.run.isCurrent])]);
    if (panel.mark === mark) return panel.node;
    panel.mark = mark;
    refill(panel.names, items, () => legend(items));
    setText(panel.note, panelNote(lines, isLog));
    const at = (run, step) => ({ read: () => stepTip(lines, step, isOverlay), pick: () => stepDialog(this.page, run, step) });
    const spikes = lines.filter((line) => line.key === "train.loss").map((line) => spikeLayer(line.run, isOverlay ? line.colour : tone("bad"), at));
    panel.chart.draw({
      x: { title: "step", range: this.range(), isWhole: true },
      y: { isLog },
      layers: [lines.map((line) => layersOf(line, smoothing, at)), spikes],
      signs: signsOf(lines, isOverlay, isLog, at),
      onZoom: (steps) => this.zoom(steps),
      onKey: (event) => this.pressed(event),
    });
    return panel.node;
  }
}

const isConstant = ([, lines]) => !/^(scores|train)\./.test(lines[0].key) && lines.every((each) => each.constant);
