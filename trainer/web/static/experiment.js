// A sweep's trials and a population's family tree, or the scores of folds.

const MOST_TRIAL_ROWS = 500;

function compare(a, b) {
  return isNumber(a) && isNumber(b) ? a - b : shown(a).localeCompare(shown(b), "en", { numeric: true });
}

function settingCard(key, { goal, trials, best, is_log }) {
  const scored = trials.filter((each) => isNumber(each.score));
  const isRange = scored.every((each) => isNumber(each.settings[key]));
  const choices = unique(scored.map((each) => each.settings[key]).sort(compare).map((each) => shown(each)));
  const place = (trial) => (isRange ? trial.settings[key] : choices.indexOf(shown(trial.settings[key])));
  const dots = (chosen, marker) => ({
    x: chosen.map(place), y: chosen.map((each) => each.score), mode: "markers", marker,
    text: chosen.map((each) => plain(`${each.name}: ${shown(each.settings[key])}`)), hovertemplate: "%{text}<br>score %{y:.5~g}<extra></extra>",
  });
  const traces = [
    dots(scored.filter((each) => each.state === "pruned"), { color: token("quiet"), size: 7, symbol: "circle-open" }),
    dots(scored.filter((each) => each.state !== "pruned" && each.name !== best), { color: colour(0), size: 8, opacity: 0.7 }),
    dots(scored.filter((each) => each.name === best), { color: colour(1), size: 14, symbol: "star" }),
  ];
  const note = `The star is the best trial${traces[0].x.length ? ", and rings were pruned" : ""}.`;
  const few = isRange && choices.length < 7 && choices.length < scored.length && { tickvals: unique(scored.map(place)) };
  const scale = isRange ? { nticks: 6, ...(is_log[key] && LOG), ...few } : ticks(choices);
  const [low, high] = ends(scored.map((each) => each.score));
  const height = low > 0 && high > 30 * low ? LOG : plainUpTo([low, high]);
  return card(key, note, draw(chart(`${goal} against ${key}`, { height: 230 }), traces, { xaxis: axis("", scale), yaxis: axis(goal.split(".").at(-1), height) }));
}

// A row of dots for each group, with a bar at its mean.
function spreadChart(label, groups, title) {
  const points = groups.flatMap(([name, values], y) => values.map((x, i) => ({ x, y, text: plain(`${name} fold ${i + 1}`) })));
  const traces = [
    { x: groups.map(([, values]) => mean(values)), y: groups.map((_, y) => y), mode: "markers", hovertemplate: "mean %{x:.5~g}<extra></extra>",
      marker: { symbol: "line-ns", size: 16, line: { color: token("text"), width: 2 } } },
    { x: points.map((each) => each.x), y: points.map((each) => each.y), text: points.map((each) => each.text), mode: "markers",
      marker: { color: colour(0), size: 9, opacity: 0.65 }, hovertemplate: "%{text}: %{x:.5~g}<extra></extra>" },
  ];
  const layout = { xaxis: axis(title, { nticks: 6, ...plainUpTo(traces[1].x) }), yaxis: axis("", { ...ticks(groups.map((each) => each[0])), range: [groups.length - 0.5, -0.5] }) };
  return draw(chart(label, { height: 70 + 26 * groups.length }), traces, layout);
}

function familyCard({ goal, mode, trials, best }) {
  const byName = new Map(trials.map((each) => [each.name, each]));
  const line = new Set([best]);
  for (const name of line) byName.get(name)?.lineage.parents.forEach((parent) => line.add(parent));
  const edges = (chosen, style) => {
    const pairs = chosen.flatMap((child) => child.lineage.parents.map((parent) => [byName.get(parent).lineage, child.lineage]));
    const along = (name) => pairs.flatMap(([parent, child]) => [parent[name], child[name], null]);
    return { x: along("round"), y: along("member"), mode: "lines", line: style, hoverinfo: "skip" };
  };
  const words = (trial) => [trial.name, `score ${shown(trial.score)}`, ...Object.entries(trial.settings).map(([key, value]) => `${key} ${shown(value)}`)];
  const dots = (chosen, marker) => ({
    x: chosen.map((each) => each.lineage.round), y: chosen.map((each) => each.lineage.member), mode: "markers",
    marker: { size: 15, line: { color: token("quiet"), width: 1 }, ...marker },
    text: chosen.map((each) => words(each).map((text) => plain(text)).join("<br>")), hovertemplate: "%{text}<extra></extra>",
  });
  const scored = trials.filter((each) => isNumber(each.score));
  const order = scored.map((each) => each.score).sort((a, b) => (mode === "min" ? a - b : b - a));
  const shades = {
    [mode === "min" ? "cmax" : "cmin"]: order.at(Math.floor(0.8 * order.length)), [mode === "min" ? "cmin" : "cmax"]: order[0], // a few bad ones would hide all differences
    color: scored.map((each) => each.score), colorscale: [[0, token("sunk")], [1, token("accent")]], reversescale: mode === "min",
    colorbar: { thickness: 10, outlinewidth: 0, title: { text: plain(goal.split(".").at(-1)), side: "right" } },
  };
  const traces = [
    edges(trials.filter((each) => !line.has(each.name)), { color: token("quiet"), width: 1 }),
    edges(trials.filter((each) => line.has(each.name)), { color: colour(1), width: 3 }),
    dots(trials.filter((each) => !isNumber(each.score)), { color: token("card"), size: 9 }), dots(scored, shades),
  ];
  const size = unique(trials.map((each) => each.lineage.member)).length;
  const whole = (count) => ({ showgrid: false, tickformat: "d", ...(count < 25 && { dtick: 1 }) });
  const layout = { xaxis: axis("round", whole(trials.length / size)), yaxis: axis("member", { ...whole(size), autorange: "reversed" }) };
  return wide(card("Family tree", "Each member starts a round from the one that it is joined to on its left. The winner’s ancestry is orange.",
    draw(chart("Family tree", { height: Math.min(700, 110 + 32 * size) }), traces, layout)));
}

class ExperimentView {
  constructor(page) {
    [this.page, this.nodes, this.seconds, this.order] = [page, [element(".stack"), element(".grid")], 2, null];
  }

  async update() {
    this.answer = await ask("experiment", { run: this.page.experiment().name });
    this.show();
  }

  show() {
    if (!this.answer) return;
    const { answer, page, nodes } = this;
    refill(nodes[0], [answer, this.order, page.overlaid, page.folders.length], () => (answer.kind === "sweep" ? this.trials() : this.folds()));
    refill(nodes[1], answer, () => (answer.kind === "sweep" ? this.sweepCharts() : this.foldCharts()));
  }

  // The first two columns of both tables: whether the run is among the curves, and a way to open it.
  runColumns(title) {
    const { page } = this;
    const box = ({ run, name }) => page.find(run)?.kind === "run" && element("input", {
      type: "checkbox", checked: page.overlaid.includes(run), "aria-label": `Show the curves of ${name}`, "data-id": `box ${name}`, onchange: () => page.toggle(run),
    });
    const opener = ({ run, name }) => (page.find(run) ? link(name, () => page.open(run, "model")) : name);
    const hasCurves = page.within(page.experiment().name).some((each) => each.kind === "run");
    return present([hasCurves && { title: "curves", cell: box }, { title, value: (row) => row.name, cell: opener }]);
  }

  sorted(label, columns, rows, usual, isBest) {
    const { title, direction } = this.order ?? usual;
    const column = columns.find((each) => each.title === title) ?? columns.find((each) => each.value);
    const isMissing = (row) => column.value(row) === null || column.value(row) === undefined;
    const ordered = [...rows].sort((a, b) => isMissing(a) - isMissing(b) || direction * compare(column.value(a), column.value(b)));
    column.sorted = direction > 0 ? "ascending" : "descending";
    const onSort = (chosen) => ((this.order = { title: chosen.title, direction: chosen === column ? -direction : 1 }), this.show());
    return table(label, columns, ordered.slice(0, MOST_TRIAL_ROWS), { onSort, isBest });
  }

  trials() {
    const { goal, mode, trials, best } = this.answer;
    if (!trials.length) return card("No trials yet", "They appear as they start.");
    const column = (title, value) => ({ title, value, isNumber: trials.some((each) => isNumber(value(each))), cell: (each) => shown(value(each)) });
    const [isPopulation, direction] = [trials[0].lineage.round, mode === "min" ? 1 : -1];
    const state = (trial) => (trial.state === "running" && !this.page.isExperimentAlive() ? "interrupted" : trial.state);
    const columns = present([
      ...this.runColumns("trial"),
      isPopulation && column("round", (each) => each.lineage.round),
      column("score", (each) => each.score),
      trials.some((each) => each.folds.length > 1) && column("± over folds", (each) => (each.folds.length > 1 ? deviation(each.folds) : null)),
      ...Object.keys(trials[0].settings).map((key) => column(key, (each) => each.settings[key])),
      { title: "state", value: state, cell: (each) => [badge(state(each)), each.state === "failed" && element("span.quiet", {}, ` ${each.reason}`)] },
    ]);
    const states = unique(trials.map(state)).map((name) => `${shown(trials.filter((each) => state(each) === name).length)} ${name}`);
    const winner = trials.find((each) => each.name === best);
    const note = [
      `The score is ${goal}; ${mode === "min" ? "lower" : "higher"} is better. ${states.join(", ")}.`,
      winner && `The best${isPopulation ? " of the last round" : ""} is ${best}, with ${shown(winner.score)}.`,
      trials.length > MOST_TRIAL_ROWS && `The first ${MOST_TRIAL_ROWS} in this order are listed.`,
    ];
    const usual = isPopulation ? { title: "round", direction: -1 } : { title: "score", direction };
    const byScore = [...trials].sort((a, b) => direction * (a.score - b.score));
    return card("Trials", present(note).join(" "), this.sorted("Trials", columns, byScore, usual, (each) => each.name === best));
  }

  sweepCharts() {
    const { goal, mode, trials } = this.answer;
    const folded = trials.filter((each) => each.state === "complete" && each.folds.length > 1);
    const leaders = folded.sort((a, b) => (mode === "min" ? a.score - b.score : b.score - a.score)).slice(0, 20);
    return [
      trials[0]?.lineage.round && familyCard(this.answer),
      trials.some((each) => isNumber(each.score)) && Object.keys(trials[0].settings).map((key) => settingCard(key, this.answer)),
      leaders.length > 0 && card("Spread over folds", "The best trials, with a dot for each fold and a bar at the mean.",
        spreadChart("Spread over folds", leaders.map((each) => [each.name, each.folds]), goal)),
    ];
  }

  folds() {
    const { folds } = this.answer;
    const column = (key) => ({ title: key.slice("scores.".length), isNumber: true, value: (each) => each.scores[key], cell: (each) => shown(each.scores[key]) });
    const columns = [...this.runColumns("fold"), ...unique(folds.flatMap((each) => Object.keys(each.scores))).map(column)];
    return card("Folds", "Each fold is scored on rows that it did not train on.", this.sorted("Folds", columns, folds, { title: "fold", direction: 1 }));
  }

  foldCharts() {
    const { folds } = this.answer;
    return unique(folds.flatMap((each) => Object.keys(each.scores))).map((key) => {
      const values = folds.map((each) => each.scores[key]).filter(isNumber);
      const note = values.length > 1 && `${shown(mean(values))} ± ${shown(deviation(values), 2)} over ${values.length} folds`;
      return card(key.slice("scores.".length), note, spreadChart(`${key} of each fold`, [["", values]], ""));
    });
  }
}
