// The Experiment view: a sweep's trials, or the scores of folds.

const MOST_TRIAL_ROWS = 500;

class ExperimentView {
  nodes = [element(".stack"), element(".grid")];
  seconds = 2;

  constructor(page) {
    this.page = page;
  }

  async update() {
    this.answer = await ask("experiment", { run: this.page.experiment().name });
    this.show();
  }

  show() {
    if (!this.answer) return;
    const { answer, page, nodes } = this;
    const isSweep = answer.kind === "sweep";
    const choices = [address.get("sort"), address.get("descending"), page.overlaid];
    refill(nodes[0], [answer, choices, page.folders], () => (isSweep ? this.trials() : this.folds()));
    refill(nodes[1], answer, () => (isSweep ? this.sweepCharts() : this.foldCharts()));
  }

  open = ({ run }) => this.page.find(run) && this.page.open(run, "model");
  opener = (row) => (this.page.find(row.run) ? link(row.name, () => this.open(row)) : row.name);

  // The first two columns of both tables: whether the run is among the curves, and a way to open it.
  runColumns(title) {
    const { page } = this;
    const box = ({ run, name }) => page.find(run)?.kind === "run" && element("input", {
      type: "checkbox",
      checked: page.overlaid.includes(run),
      "aria-label": `Show the curves of ${name}`,
      "data-id": `box ${name}`,
      onchange: (event) => page.toggle(run, event.target),
    });
    const hasCurves = page.within(page.experiment().name).some((each) => each.kind === "run");
    return present([hasCurves && { title: "curves", cell: box }, { title, value: (row) => row.name, cell: this.opener }]);
  }

  // `usual` is the order until the user chooses one, as { title, isDescending }.
  sorted(label, columns, rows, usual, isBest) {
    const chosen = columns.find((each) => each.value && each.title === address.get("sort"));
    const column = chosen ?? columns.find((each) => each.title === usual.title);
    const isDescending = chosen ? address.get("descending") !== null : usual.isDescending;
    const isMissing = (row) => column.value(row) === null || column.value(row) === undefined;
    const ordered = [...rows].sort((a, b) => isMissing(a) - isMissing(b) || (isDescending ? -1 : 1) * compare(column.value(a), column.value(b)));
    column.sorted = isDescending ? "descending" : "ascending";
    const onSort = (next) => address.choose({ sort: next.title, descending: next === column && !isDescending ? 1 : null });
    return table(label, columns, ordered.slice(0, MOST_TRIAL_ROWS), { onSort, isBest });
  }

  trials() {
    const { goal, mode, trials, best, fair_score } = this.answer;
    if (!trials.length) return card("No trials yet", "They appear as they start.");
    const column = (title, value) => ({ title, value, isNumber: trials.some((each) => isNumber(value(each))), cell: (each) => shown(value(each)) });
    const isPopulation = trials[0].lineage.round;
    const remark = ({ state, reason, folds }) => (state === "failed" ? reason : state === "pruned" && folds.length > 0 && `after ${counted(folds.length, "fold")}`);
    const columns = present([
      ...this.runColumns("trial"),
      isPopulation && column("round", (each) => each.lineage.round),
      column("score", (each) => each.score),
      trials.some((each) => each.folds.length > 1) && column("± over folds", (each) => (each.folds.length > 1 && isScored(each) ? deviation(each.folds) : null)),
      ...Object.keys(trials[0].settings).map((key) => column(key, (each) => each.settings[key])),
      { title: "state", value: (each) => each.state, cell: (each) => [badge(each.state), " ", quiet(remark(each))] },
    ]);
    const states = unique(trials.map((each) => each.state)).map((name) => `${shown(trials.filter((each) => each.state === name).length)} ${name}`);
    const winner = trials.find((each) => each.name === best);
    const note = [
      `The score is ${goal}; ${better(mode)}. ${states.join(", ")}.`,
      winner && [` The best${isPopulation ? " of the last round" : ""} is `, this.opener(winner), `, with ${shown(winner.score)}.`],
      isNumber(fair_score) && ` The best of many scores is partly luck: on rows that did not choose it, expect ${shown(fair_score)}.`,
      trials.length > MOST_TRIAL_ROWS && ` The first ${MOST_TRIAL_ROWS} in this order are listed.`,
    ];
    const usual = isPopulation ? { title: "round", isDescending: true } : { title: "score", isDescending: mode === "max" };
    return card("Trials", note, this.sorted("Trials", columns, this.byScore(trials), usual, (each) => each.name === best));
  }

  byScore(trials) {
    return [...trials].sort((a, b) => isScored(b) - isScored(a) || (this.answer.mode === "min" ? a.score - b.score : b.score - a.score));
  }

  sweepCharts() {
    const { goal, mode, trials, importance } = this.answer;
    const leaders = this.byScore(trials.filter((each) => each.state === "complete" && each.folds.length > 1)).slice(0, 20);
    const keys = importance?.map((each) => each.key) ?? Object.keys(trials[0]?.settings ?? {});
    const spread = () => spreadChart("Spread over folds", leaders.map((each) => [each.name, each.folds, each.score]), `${goal}, ${better(mode)}`);
    return [
      trials[0]?.lineage.round && familyCard(this.answer, this.open),
      mattersCard(this.answer),
      trials.some((each) => isScored(each) || each.state === "failed") && keys.map((key) => settingCard(key, this.answer, this.open)),
      leaders.length > 0 && card("Spread over folds", "The best trials, with a dot for each fold and a bar at the mean.", spread()),
    ];
  }

  scoreKeys() {
    return unique(this.answer.folds.flatMap((each) => Object.keys(each.scores)));
  }

  folds() {
    const column = (key) => ({ title: key.slice("scores.".length), isNumber: true, value: (each) => each.scores[key], cell: (each) => measured(each.scores[key]) });
    const state = { title: "state", cell: (each) => badge(each.state === "alive" ? "running" : each.state) };
    const columns = [...this.runColumns("fold"), ...this.scoreKeys().map(column), state];
    return card("Folds", "Each fold is scored on rows that it did not train on.", this.sorted("Folds", columns, this.answer.folds, { title: "fold" }));
  }

  foldCharts() {
    const { folds, means } = this.answer;
    return this.scoreKeys().filter((key) => isNumber(means[key])).map((key) => {
      const values = folds.map((each) => each.scores[key]).filter(isNumber);
      const note = values.length > 1 && `${shown(means[key])} ± ${shown(means[`folds.std.${key}`], 2)} over ${values.length} folds`;
      return card(key.slice("scores.".length), note, spreadChart(`${key} of each fold`, [["", values, means[key]]], ""));
    });
  }
}
