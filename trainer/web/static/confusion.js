// The confusion matrix, and the pairs of classes that are confused most.

const MOST_CONFUSED = 10;

// A scorer's matrix is of all the rows, so it is preferred to that of the figures, which may be of a sample.
function confusionOf({ scores, folds, reports }) {
  const isSquare = (value) => Array.isArray(value) && value.length > 1 && value.every((row) => row?.length === value.length);
  const scored = (folds ?? [scores]).map((each) => Object.values(each).find(isSquare));
  const matrices = scored.every(Boolean) ? scored : present(reports.map((each) => each.confusion && { counts: each.confusion })).map((each) => each.counts);
  return matrices[0]?.map((row, y) => row.map((_, x) => sum(matrices.map((each) => each[y]?.[x] ?? 0))));
}

function confusionCards(set, labels) {
  const counts = confusionOf(set);
  if (!counts) return null;
  const names = counts.map((_, i) => String(labels?.length === counts.length ? labels[i] : i));
  const threshold = !set.folds && set.reports[0]?.threshold;
  const note = sentences(
    "A row is a true class, and a column a predicted one. Mistakes are red.",
    set.folds && "It adds up the folds.",
    isNumber(threshold) && `The threshold is ${shown(threshold, 3)}.`,
  );
  const matrix = card("Confusion matrix", note, scrolling("Confusion matrix", matrixTable(counts, names)));
  return [counts.length > 12 ? wide(matrix) : matrix, counts.length > 4 && confusedCard(counts, names)];
}

function matrixTable(counts, names) {
  const short = shortened(names, 22);
  const totals = counts.map(sum);
  const cell = (y) => (count, x) => {
    const share = count / (totals[y] || 1);
    const made = element("td", { title: `true ${names[y]}, predicted ${names[x]}: ${shown(count)}, or ${shown(100 * share, 3)}% of the row` }, count > 0 && shown(count));
    made.style.setProperty("--share", `${count > 0 ? 22 + 33 * share : 0}%`); // Even one mistake shows.
    if (x !== y) made.style.setProperty("--tone", tone("bad"));
    return made;
  };
  const head = (scope) => (name, i) => element("th", { scope, title: names[i] }, element("span", {}, name));
  const size = clamp(Math.floor(250 / counts.length), 22, 80);
  const isUpright = short.some((each) => LETTER_WIDTH * each.length > size);
  const made = element(isUpright ? "table.matrix.upright" : "table.matrix", {},
    element("thead", {}, element("tr", {}, element("th"), short.map(head("col")))),
    element("tbody", {}, counts.map((row, y) => element("tr", {}, head("row")(short[y], y), row.map(cell(y))))));
  made.style.setProperty("--cell", `${size}px`);
  return made;
}

function confusedCard(counts, names) {
  const pairs = counts.flatMap((row, y) => row.map((count, x) => ({ x, y, count }))).filter(({ x, y, count }) => x !== y && count > 0);
  const columns = [
    { title: "true", cell: ({ y }) => names[y] },
    { title: "predicted", cell: ({ x }) => names[x] },
    { title: "rows", isNumber: true, cell: ({ count }) => shown(count) },
    { title: "of the class", isNumber: true, cell: ({ y, count }) => `${shown((100 * count) / sum(counts[y]), 2)}%` },
  ];
  const worst = pairs.sort((a, b) => b.count - a.count).slice(0, MOST_CONFUSED);
  const note = pairs.length > worst.length ? `The first ${worst.length} of ${pairs.length} pairs.` : "";
  return pairs.length > 0 && card("Most confused", note, table("Most confused", columns, worst, { isLong: true }));
}
