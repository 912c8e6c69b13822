// How good the model is. A member is one run: there are several for folds, which are pooled.

const rangeOfOne = { range: [-0.02, 1.02] };

function scoresCard(members, set, reports) {
  const names = unique(members.flatMap((each) => Object.keys(each.scores))).filter((key) => key.startsWith(`${set}.`));
  const tiles = names.map((key) => {
    const [name, values] = [key.slice(set.length + 1), members.map((each) => each.scores[key]).filter(isNumber)];
    const baselines = reports.map((each) => each.baseline?.[name]).filter(isNumber);
    const spread = values.length > 1 && element("small", {}, ` ± ${shown(deviation(values), 2)}`);
    return values.length > 0 && element(".tile", {}, name, element("b", {}, shown(mean(values)), spread),
      element("span.quiet", {}, baselines.length ? `baseline ${shown(Math.abs(mean(baselines)) < 1e-6 * Math.abs(mean(values)) ? 0 : mean(baselines))}` : "no baseline"));
  });
  const [first] = reports;
  const [rows, total] = ["rows", "total"].map((name) => sum(reports.map((each) => each[name])));
  const notes = [
    members.length > 1 ? `The mean of ${members.length} folds, and its standard deviation.` : members[0].exported && `The model is ${members[0].exported}.`,
    first && members.length === 1 && !members[0].exported && `At step ${shown(first.step)}.`,
    first?.baseline && `The baseline ignores the inputs: it always predicts ${first.residuals ? "the mean" : "each class’s share"} of this set.`,
    first?.baseline && (rows < total ? `It and the figures are of ${shown(rows)} of the ${shown(total)} rows.` : `The set has ${counted(total, "row")}.`),
  ];
  return wide(card(`Scores on ${set}`, present(notes).join(" "), element(".tiles", {}, tiles)));
}

function confusionCard(matrices, labels, threshold) {
  const counts = matrices[0].map((row, y) => row.map((_, x) => sum(matrices.map((each) => each[y][x]))));
  const names = counts.map((_, i) => (labels?.length === counts.length ? labels[i] : i));
  const shares = counts.map((row) => row.map((count) => count / (sum(row) || 1)));
  const cell = (count, x, y) => `true ${plain(names[y])}<br>predicted ${plain(names[x])}<br>${shown(count)} (${shown(100 * shares[y][x], 3)}% of the row)`;
  const numbered = (count, x, y) => ({ x, y, text: shown(count), showarrow: false, font: { color: token(shares[y][x] > 0.7 ? "card" : "text"), size: counts.length > 5 ? 10 : 14 } });
  const heatmap = {
    type: "heatmap", z: shares, zmin: 0, zmax: 1, xgap: counts.length > 30 ? 0 : 2, ygap: counts.length > 30 ? 0 : 2, showscale: false,
    colorscale: [[0, token("sunk")], [1, token("accent")]],
    text: counts.map((row, y) => row.map((count, x) => cell(count, x, y))), hovertemplate: "%{text}<extra></extra>",
  };
  const side = { showgrid: false, ...(counts.length <= 20 && ticks(names, 14)) };
  const annotations = counts.length > 12 ? [] : counts.flatMap((row, y) => row.map((count, x) => numbered(count, x, y))).filter((each) => counts.length < 4 || each.text !== "0");
  const layout = { xaxis: axis("predicted", side), yaxis: axis("true", { ...side, autorange: "reversed" }), annotations };
  const note = `Shaded by the share of each true class.${isNumber(threshold) ? ` The threshold is ${shown(threshold, 3)}.` : ""}`;
  return card("Confusion matrix", note, draw(chart("Confusion matrix", { height: 310 }), [heatmap], layout));
}

function rankingCards(reports) {
  const curves = reports.flatMap((each) => each.curves ?? []);
  const labels = unique(curves.map((each) => each.label));
  const of = (label, name) => mean(curves.filter((each) => each.label === label).map((each) => each[name]));
  const figure = (title, note, score, x, y, chance) => {
    const traces = curves.map((each) => ({
      x: each[x[0]], y: each[y[0]], name: plain(each.label), text: each.thresholds.map((value) => shown(value, 3)), mode: "lines",
      line: { color: colour(labels.indexOf(each.label)), width: reports.length > 1 || labels.length > 1 ? 1.3 : 2 },
      hovertemplate: `${x[1]} %{x:.3f}<br>${y[1]} %{y:.3f}<br>threshold %{text}`,
    }));
    const plot = draw(chart(title), [...present([chance]), ...traces], { xaxis: axis(x[1], rangeOfOne), yaxis: axis(y[1], rangeOfOne) });
    return card(title, note, legend(labels.map((label, i) => [colour(i), "solid", `${label}:`, of(label, score).toFixed(3)])), plot);
  };
  const which = `${labels.length > 1 ? "Each class against the rest." : ""}${reports.length > 1 ? " A line for each fold." : ""}`;
  const share = labels.length === 1 && of(labels[0], "share");
  return curves.length > 0 && [
    figure("ROC", `${which} The number is the area below.`, "auc", ["false_positives", "false positive rate"], ["recall", "true positive rate"], guide([0, 1], [0, 1])),
    figure("Precision and recall", `${which} The number is the average precision.`, "average_precision", ["recall", "recall"], ["precision", "precision"], share && guide([0, 1], [share, share])),
  ];
}

function calibrationCard(reports) {
  const all = reports.map((each) => each.calibration).filter(Boolean);
  if (!all.length) return null;
  const pooled = (name) => all[0].weights.map((_, i) => sum(all.map((each) => each[name][i])));
  const [weights, predicted, observed] = ["weights", "predicted", "observed"].map(pooled);
  const bins = weights.map((_, i) => i).filter((i) => weights[i] > 0);
  const trace = {
    x: bins.map((i) => predicted[i] / weights[i]), y: bins.map((i) => observed[i] / weights[i]), text: bins.map((i) => shown(weights[i])),
    mode: "lines+markers", cliponaxis: false, line: { color: colour(0), width: 1.5 },
    marker: { size: bins.map((i) => 5 + 13 * Math.sqrt(weights[i] / sum(weights))), opacity: 1, line: { width: 0 } },
    hovertemplate: "predicted %{x:.3f}<br>observed %{y:.3f}<br>%{text} rows<extra></extra>",
  };
  const x = all[0].of === "top" ? "probability of the predicted class" : "predicted probability";
  const layout = { xaxis: axis(x, rangeOfOne), yaxis: axis(all[0].of === "top" ? "share that is right" : "share that is positive", rangeOfOne) };
  return card("Calibration", "On the dotted line, probabilities can be taken at face value. Larger dots have more rows.",
    draw(chart("Calibration"), [guide([0, 1], [0, 1]), trace], layout));
}

function residualCards(reports) {
  return (reports[0]?.residuals ?? []).flatMap(({ name }, output) => {
    const joined = (key) => reports.flatMap((each) => each.residuals?.[output]?.[key] ?? []);
    const [actual, predicted, suffix] = [joined("actual"), joined("predicted"), name ? `: ${name}` : ""];
    const dots = (y, what) => ({
      x: predicted, y, mode: "markers", marker: { color: colour(0), size: 4, opacity: 0.45 },
      hovertemplate: `predicted %{x:.5~g}<br>${what} %{y:.5~g}<extra></extra>`,
    });
    const figure = (title, note, traces, y) =>
      card(title + suffix, note, draw(chart(title, { height: 310 }), traces, { xaxis: axis("predicted", plainUpTo(predicted)), yaxis: axis(y, plainUpTo(traces[0].y)) }));
    const both = ends([...actual, ...predicted]);
    const step = reports[0].residuals[output].step;
    const isSample = actual.length < sum(reports.map((each) => each.residuals?.[output]?.count ?? 0));
    const some = step ? ` Each dot stands for all the rows in a square of side ${shown(step, 3)}.` : isSample ? " A sample of the points is drawn, with the worst." : "";
    return [
      figure("Actual and predicted", `A perfect model lies on the dotted line.${some}`, [dots(actual, "actual"), guide(both, both)], "actual"),
      figure("Residuals", "A curve or a funnel shows what the model misses.", [dots(actual.map((each, i) => each - predicted[i]), "residual"), guide(ends(predicted), [0, 0])], "actual − predicted"),
    ];
  });
}

function importanceCard(members, isTable) {
  const all = members.map((each) => each.importance).filter((each) => Object.keys(each).length);
  if (!all.length) {
    return isTable && card("Feature importance", "To measure it when the run ends, add this hook:", element("pre", {}, '[hooks.importance]\ntype = "importance"'));
  }
  const means = Object.keys(all[0]).map((name) => [name, mean(all.map((each) => each[name] ?? 0))]).sort((a, b) => b[1] - a[1]);
  const top = means.slice(0, 15);
  const bars = {
    type: "bar", orientation: "h", x: top.map((each) => each[1]), y: top.map((_, i) => i), marker: { color: colour(0) },
    hovertext: top.map((each) => plain(each[0])), hovertemplate: "%{hovertext}: %{x:.3g}<extra></extra>",
  };
  const layout = { xaxis: axis("rise in the loss"), yaxis: axis("", { ...ticks(top.map((each) => each[0])), autorange: "reversed", showgrid: false }) };
  const note = `How much the loss rises when a column is shuffled.${means.length > top.length ? ` The first ${top.length} of ${means.length}.` : ""}`;
  return card("Feature importance", note, draw(chart("Feature importance", { height: 310 }), [bars], layout));
}

const picture = (src, caption, kind = "") =>
  element("figure", {}, element("img", { src, alt: caption }), element(`figcaption${kind}`, {}, caption));

function maximisedCard({ name, step, titles, pictures, columns, cells, vectors }) {
  const [title, names] = [`Maximised inputs: ${name}`, titles.map((each) => each.replace("\n", ", "))];
  const note = `Inputs that make the model give each target, at step ${shown(step)}.`;
  if (pictures) return wide(card(title, note, element(".gallery", {}, pictures.map((src, i) => picture(src, titles[i])))));
  if (columns) {
    const heads = names.map((head, i) => ({ title: head, isNumber: true, cell: (row) => cells[row][i] }));
    return wide(card(title, note, table(title, [{ title: "column", cell: (row) => columns[row] }, ...heads], columns.map((_, i) => i))));
  }
  const bars = vectors.map((y, i) => ({ type: "bar", y, name: plain(names[i]), marker: { color: colour(i) } }));
  return wide(card(title, note, legend(names.map((each, i) => [colour(i), "solid", each])), draw(chart(title), bars, { xaxis: axis("feature"), yaxis: axis("") })));
}

function samplesCard(samples) {
  const sample = ({ picture: src, actual, predicted }) =>
    actual === predicted ? picture(src, actual ?? "") : picture(src, `${actual}\npredicted ${predicted}`, ".error");
  return samples?.length > 0 && wide(card("Sample pictures", "Some of the set, with any mistakes among them first.", element(".gallery", {}, samples.map(sample))));
}

function setCards(members, set) {
  const reports = members.map((each) => each.diagnostics[set]).filter(Boolean);
  const isSquare = (value) => Array.isArray(value) && value.length > 1 && value.every((row) => row?.length === value.length);
  const scored = (member) => Object.entries(member.scores).find(([key, value]) => key.startsWith(`${set}.`) && isSquare(value))?.[1];
  const matrices = members.map((each) => scored(each) ?? each.diagnostics[set]?.confusion).filter(Boolean);
  return [
    scoresCard(members, set, reports),
    matrices.length > 0 && confusionCard(matrices, reports[0]?.labels ?? members[0].labels, members.length === 1 && reports[0]?.threshold),
    rankingCards(reports), calibrationCard(reports), residualCards(reports),
    importanceCard(members, reports[0]?.is_table), samplesCard(reports[0]?.samples),
    !reports.length && card("No figures", "A run saves its figures when it ends. If this one died or is from an earlier release, resume it."),
  ];
}

class ModelView {
  constructor(page) {
    [this.page, this.nodes, this.seconds] = [page, [element(".stack")], 5];
  }

  async update() {
    const answer = await ask("model", { run: this.page.current });
    if (!answer.waiting) this.answer = answer;
    this.show();
    return answer;
  }

  show() {
    if (this.answer) refill(this.nodes[0], [this.answer.name, this.answer.members, this.set], () => this.content());
  }

  content() {
    const { name, members } = this.answer;
    const sets = unique(members.flatMap((each) => Object.keys(each.scores)).map((key) => key.split(".")[0]));
    const set = sets.includes(this.set) ? this.set : sets.includes("validation") ? "validation" : sets[0];
    const choice = (each) => element("label.chip", {}, element("input", {
      type: "radio", name: "set", checked: each === set, "data-id": each, onchange: () => ((this.set = each), this.show()),
    }), each);
    const files = members[0]?.pictures ?? [];
    return [
      name !== this.page.current && element("p.quiet", {}, "This is the best trial, ", link(name, () => this.page.open(name)), "."),
      sets.length > 1 && element(".chips", { role: "radiogroup", "aria-label": "Set" }, sets.map(choice)),
      element(".grid", {},
        set ? setCards(members.filter((each) => Object.keys(each.scores).length), set)
          : wide(card("No scores yet", "Scores appear after the first validation pass. That needs a set such as [data.validation].")),
        members[0]?.maximised.map(maximisedCard),
        files.length > 0 && wide(card("Saved pictures", "The newest that hooks have put in the run folder.", element(".gallery.large", {}, files.map((each) => picture(each.picture, each.name)))))),
    ];
  }
}
