// The Model view. A set has `scores`, and `reports` with the figures: one report, or one for each fold.

const shareAxis = (title) => ({ title, range: [-0.02, 1.02] });
const MOST_COLUMNS = 15;

function scoresCard(name, set) {
  const { scores, stds = {}, steps = {}, reports } = set;
  const tile = ([key, value]) => {
    const baselines = reports.map((each) => each.baseline?.[key]).filter(isNumber);
    const baseline = Math.abs(mean(baselines)) < 1e-6 * Math.abs(value) ? 0 : mean(baselines);
    return element(".tile", {},
      key,
      element(value === null ? "b.error" : "b", {}, measured(value), isNumber(stds[key]) && element("small", {}, ` ± ${shown(stds[key], 2)}`)),
      quiet(present([baselines.length ? `baseline ${shown(baseline)}` : "no baseline", key in steps && `at step ${shown(steps[key])}`]).join(" · ")));
  };
  const tiles = Object.entries(scores).filter(([, value]) => isNumber(value) || value === null).map(tile);
  return wide(card(`Scores on ${name}`, sentences(whoseScores(set), whoseFigures(name, set)), element(".tiles", {}, tiles)));
}

function whoseScores({ folds, is_ensemble, is_cross_fitted, exported, has_failed }) {
  if (is_ensemble) return "These are of the saved model, which averages the folds’ predictions.";
  if (folds) return folds.length > 1 ? `The mean of ${folds.length} folds, and its standard deviation.` : "Only one fold has ended.";
  if (has_failed) return "The run failed, and these are the last scores that it had.";
  const fair = is_cross_fitted && "Each half of the rows is scored with the epoch and threshold that were best on the other half, so a fork or a curve may show a better score.";
  return sentences(exported && `The model is ${exported}.`, fair);
}

function whoseFigures(name, { reports, folds, steps = {} }) {
  const [first] = reports;
  if (!first?.baseline) return null;
  const isShared = folds && name !== "validation" && reports.every((each) => each.total === first.total); // Each fold scores the same rows.
  const [rows, total] = ["rows", "total"].map((key) => (isShared ? first[key] : sum(reports.map((each) => each[key] ?? 0))));
  return [
    `The baseline ignores the inputs: it always predicts ${first.residuals ? "the mean" : "each class’s share"} of this set.`,
    rows < total ? `It and the figures are of ${shown(rows)} of the ${shown(total)} rows.` : `The set has ${counted(total, "row")}.`,
    Object.keys(steps).length > 0 && `The figures are of step ${shown(first.step)}.`,
  ];
}

function rankingCards(reports) {
  const curves = reports.flatMap((each) => each.curves ?? []);
  const labels = unique(curves.map((each) => each.label));
  const meanOf = (label, name) => mean(curves.filter((each) => each.label === label).map((each) => each[name]));
  const which = sentences(labels.length > 1 && "Each class against the rest.", reports.length > 1 && "A line for each fold.");
  const figure = (title, note, score, [x, xTitle], [y, yTitle], chance) => {
    const layer = (curve) => ({
      kind: "line",
      x: curve[x],
      y: curve[y],
      colour: colour(labels.indexOf(curve.label)),
      width: curves.length > 1 ? 1.3 : 2,
      read: (i) => [tipTitle(curve.label), tipRow(xTitle, shown(curve[x][i], 3)), tipRow(yTitle, shown(curve[y][i], 3)), tipRow("threshold", shown(curve.thresholds[i], 3))],
    });
    const items = labels.map((label, i) => ({ colour: colour(i), name: `${label}:`, value: meanOf(label, score).toFixed(3) }));
    return card(title, sentences(which, note), legend(items), plotted(title, { x: shareAxis(xTitle), y: shareAxis(yTitle), layers: [chance, curves.map(layer)] }));
  };
  const share = labels.length === 1 && meanOf(labels[0], "share");
  return curves.length > 0 && [
    figure("ROC", "The number is the area below.", "auc", ["false_positives", "false positive rate"], ["recall", "true positive rate"], guide([0, 1], [0, 1])),
    figure("Precision and recall", "The number is the average precision.", "average_precision", ["recall", "recall"], ["precision", "precision"], share && guide([0, 1], [share, share])),
  ];
}

function calibrationCard(reports) {
  const all = present(reports.map((each) => each.calibration));
  if (!all.length) return null;
  const pooled = (name) => all[0].weights.map((_, i) => sum(all.map((each) => each[name][i])));
  const weights = pooled("weights");
  const means = (name) => pooled(name).map((total, i) => total / weights[i]).filter((_, i) => weights[i] > 0);
  const points = { x: means("predicted"), y: means("observed"), colour: colour(0) };
  const rows = weights.filter((each) => each > 0);
  const read = (i) => [tipRow("predicted", shown(points.x[i], 3)), tipRow("observed", shown(points.y[i], 3)), tipRow("rows", shown(rows[i]))];
  const isTop = all[0].of === "top";
  return card("Calibration", "On the dotted line, probabilities can be taken at face value. Larger dots have more rows.", plotted("Calibration", {
    x: shareAxis(isTop ? "probability of the predicted class" : "predicted probability"),
    y: shareAxis(isTop ? "share that is right" : "share that is positive"),
    layers: [
      guide([0, 1], [0, 1]),
      { kind: "line", ...points, width: 1.5 },
      { kind: "dots", ...points, size: rows.map((each) => 2.5 + 6 * Math.sqrt(each / sum(rows))), read },
    ],
  }));
}

function residualCards(reports) {
  return (reports[0]?.residuals ?? []).flatMap(({ name, step }, output) => {
    const joined = (key) => reports.flatMap((each) => each.residuals?.[output]?.[key] ?? []);
    const actual = joined("actual");
    const predicted = joined("predicted");
    const figure = (title, note, y, yTitle, line) => {
      const read = (i) => [tipRow("predicted", shown(predicted[i], 5)), tipRow(yTitle, shown(y[i], 5))];
      const dots = { kind: "dots", x: predicted, y, colour: colour(0), size: 2, opacity: 0.45, read };
      return card(name ? `${title}: ${name}` : title, note, plotted(title, { x: { title: "predicted" }, y: { title: yTitle }, layers: [dots, line] }, 310));
    };
    const both = ends([...actual, ...predicted]);
    const isSample = actual.length < sum(joined("count"));
    const some = step ? `Each dot stands for all the rows in a square of side ${shown(step, 3)}.` : isSample && "A sample of the points is drawn, with the worst.";
    const residuals = actual.map((each, i) => each - predicted[i]);
    return [
      figure("Actual and predicted", sentences("A perfect model lies on the dotted line.", some), actual, "actual", guide(both, both)),
      figure("Residuals", "A curve or a funnel shows what the model misses.", residuals, "actual − predicted", guide(ends(predicted), [0, 0])),
    ];
  });
}

// A row of `importance` is a column's name, its mean and its standard deviation.
function importanceCard(importance, isTable) {
  if (!importance.length) {
    return isTable && card("Feature importance", "To measure it when the run ends, add this hook:", element("pre", {}, '[hooks.importance]\ntype = "importance"'));
  }
  const [first, second] = importance;
  const note = sentences(
    "How much the loss rises when a column is shuffled, with the standard deviation over the shuffles.",
    second && first[1] - second[1] < first[2] + second[2] && "The first two are too close to say which matters more.",
    importance.length > MOST_COLUMNS && `The first ${MOST_COLUMNS} of ${importance.length}.`,
  );
  const row = ([name, value, spread]) => [name, value, spread, [shown(value, 3), isNumber(spread) && quiet(` ± ${shown(spread, 2)}`)]];
  return card("Feature importance", note, barList(importance.slice(0, MOST_COLUMNS).map(row)));
}

const picture = (src, caption, kind = "") =>
  element("figure", {}, element("img", { src, alt: caption }), element(`figcaption${kind}`, {}, caption));

function maximisedCard({ name, step, titles, pictures, columns, cells, vectors }) {
  const title = `Maximised inputs: ${name}`;
  const names = titles.map((each) => each.replace("\n", ", "));
  const note = `Inputs that make the model give each target, at step ${shown(step)}.`;
  if (pictures) return wide(card(title, note, element(".gallery", {}, pictures.map((src, i) => picture(src, titles[i])))));
  if (columns) {
    const heads = names.map((head, i) => ({ title: head, isNumber: true, cell: (row) => cells[row][i] }));
    return wide(card(title, note, table(title, [{ title: "column", cell: (row) => columns[row] }, ...heads], columns.map((_, i) => i))));
  }
  const width = 0.8 / vectors.length;
  const layers = vectors.map((y, target) => ({
    kind: "bars",
    x: y.map((_, i) => i - 0.4 + (target + 0.5) * width),
    y,
    width,
    colour: colour(target),
    read: (i) => [tipTitle(names[target]), tipRow(`feature ${i}`, shown(y[i]))],
  }));
  const axes = { x: { title: "feature", isWhole: true, range: [-0.5, vectors[0].length - 0.5] }, y: {} };
  const chart = plotted(title, { ...axes, layers: [guide(axes.x.range, [0, 0]), layers] });
  return wide(card(title, note, legend(names.map((each, i) => ({ colour: colour(i), name: each }))), chart));
}

function samplesCard(samples) {
  const sample = ({ picture: src, actual, predicted }) =>
    actual === predicted ? picture(src, actual ?? "") : picture(src, `${actual}\npredicted ${predicted}`, ".error");
  return samples?.length > 0 && wide(card("Sample pictures", "Some of the set, with any mistakes among them first.", element(".gallery", {}, samples.map(sample))));
}

function picturesCard(files = []) {
  const gallery = element(".gallery.large", {}, files.map((each) => picture(each.picture, each.name)));
  return files.length > 0 && wide(card("Saved pictures", "The newest that hooks have put in the run folder.", gallery));
}

function whyNoScores(kind, isGoing) {
  if (kind === "sweep") return isGoing ? "They appear when the first trial has ended." : "No trial has come to its end.";
  if (kind === "folds") return isGoing ? "They appear when the first fold has ended." : "No fold has come to its end.";
  return isGoing ? "They appear after the first validation pass." : "The run made no validation pass. For one, it needs a set such as [data.validation].";
}

function whyNoFigures(state) {
  if (isGoing(state)) return "They appear after the run’s next validation pass.";
  if (state === "finished") return "The run saved none for this set.";
  return "A run saves its figures when it ends well.";
}

class ModelView {
  nodes = [element(".stack")];
  seconds = 5;

  constructor(page) {
    this.page = page;
  }

  async update() {
    const answer = await ask("model", { run: this.page.current });
    if (!answer.waiting) this.answer = answer;
    this.show();
    return answer;
  }

  show() {
    const content = [{ ...this.answer, seconds: null }, address.get("set"), this.page.state];
    if (this.answer) refill(this.nodes[0], content, () => this.content());
  }

  content() {
    const { page } = this;
    const { name, kind, sets, maximised = [], pictures } = this.answer;
    const names = Object.keys(sets);
    const chosen = [address.get("set"), "validation", names[0]].find((each) => names.includes(each));
    const choice = (each) => element("label.chip", {},
      element("input", { type: "radio", name: "set", checked: each === chosen, "data-id": each, onchange: () => address.choose({ set: each }) }),
      each);
    const empty = () => wide(card("No scores yet", whyNoScores(kind, isGoing(page.state))));
    return [
      name !== page.current && element("p.quiet", {}, `This is the best trial${isGoing(page.state) ? " so far" : ""}, `, link(page.titleOf(name), () => page.open(name)), "."),
      names.length > 1 && element(".chips", { role: "radiogroup", "aria-label": "Set" }, names.map(choice)),
      element(".grid", {}, chosen ? this.setCards(chosen, sets[chosen]) : empty(), maximised.map(maximisedCard), picturesCard(pictures)),
    ];
  }

  setCards(name, set) {
    const { reports } = set;
    return [
      scoresCard(name, set),
      confusionCards(set, reports[0]?.labels ?? this.answer.labels),
      rankingCards(reports),
      calibrationCard(reports),
      residualCards(reports),
      importanceCard(this.answer.importance, reports[0]?.is_table),
      samplesCard(reports[0]?.samples),
      !reports.length && card("No figures", whyNoFigures(this.page.state)),
    ];
  }
}
