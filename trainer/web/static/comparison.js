// The tables below the curves: how the runs differ, what has happened to them, and the values that never changed.

const FACT_GROUPS = { settings: "setting", parts: "setting", shapes: "network", code: "code", data: "data", versions: "version" };

// Returns the rows of `trainer diff`, for any number of runs. What a run has not recorded is no difference.
function differingFacts(runs) {
  return Object.entries(FACT_GROUPS).filter(([group]) => runs.every((run) => run.facts[group])).flatMap(([group, title]) => {
    const keys = unique(runs.flatMap((run) => Object.keys(run.facts[group])));
    const rows = keys.map((key) => ({ title, key, values: runs.map((run) => run.facts[group][key] ?? null) }));
    const differs = ({ values }) => unique(values.map((each) => JSON.stringify(each))).length > 1;
    return rows.filter(differs).filter(({ values }) => group !== "versions" || !values.includes(null));
  });
}

function differingChanges(runs) {
  const changes = runs.map((run) => run.marks.filter((mark) => mark.is_change));
  const textAt = (step) => (marks) => marks.filter((mark) => mark.step === step).map((mark) => `${mark.kind}: ${mark.text}`).join("; ") || "–";
  const steps = unique(changes.flat().map((mark) => mark.step)).sort((a, b) => a - b);
  const rows = steps.map((step) => ({ title: "change", key: `after step ${shown(step)}`, values: changes.map(textAt(step)) }));
  return rows.filter(({ values }) => unique(values).length > 1);
}

// `first` is the server's answer to where two runs part.
function differencesCard(runs, first) {
  if (runs.length < 2) return null;
  const rows = [...differingChanges(runs), ...differingFacts(runs)];
  const note = sentences(
    !rows.length && "Their settings, edits, code, data and versions are the same, as far as they are on record.",
    first?.step && `Step ${shown(first.step)} is the first whose loss or gradient differs.`,
    first?.compared > 0 && !first.step && `No loss differs in the ${counted(first.compared, "step")} that both have made.`,
  );
  const cell = (value) => (value === null ? quiet("not set") : shown(value, 6));
  const columns = [
    { title: "what", cell: (row) => [keyText(row.key), quiet(row.title)] },
    ...runs.map((run, i) => ({ title: [swatch(run.colour), run.title], cell: (row) => cell(row.values[i]) })),
  ];
  return wide(card("Differences", note, rows.length > 0 && table("Differences", columns, rows)));
}

function eventsCard(runs, pick) {
  const marks = runs.flatMap((run) => ownMarks(run).map((mark) => ({ ...mark, run })));
  const columns = [
    runs.length > 1 && { title: "run", cell: (mark) => mark.run.title },
    { title: "step", isNumber: true, cell: (mark) => link(shown(mark.step), () => pick(mark.run, mark.step), `${mark.run.name} ${mark.step}`) },
    { title: "event", cell: (mark) => `${SIGNS[mark.kind]}\u00a0${mark.kind}` },
    { title: "what", cell: (mark) => mark.text },
  ];
  return marks.length > 0 && card("Events", "", table("Events", present(columns), marks));
}

function constantsCard(lines, isOverlay) {
  const columns = [
    isOverlay && { title: "run", cell: (line) => line.run.title },
    { title: "key", cell: (line) => keyText(line.key) },
    { title: "value", isNumber: true, cell: (line) => shown(line.last) },
  ];
  return lines.length > 0 && card("Constant values", "", table("Constant values", present(columns), lines));
}
