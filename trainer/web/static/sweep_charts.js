// The charts of a sweep and of folds. `open(trial)` goes to a trial's run.

const isScored = (trial) => isNumber(trial.score);
const better = (mode) => `${mode === "min" ? "lower" : "higher"} is better`;

function compare(a, b) {
  return isNumber(a) && isNumber(b) ? a - b : shown(a).localeCompare(shown(b), "en", { numeric: true });
}

function trialTip(trial) {
  return [
    tipTitle(trial.name),
    tipRow(trial.state, isScored(trial) && shown(trial.score, 5)),
    Object.entries(trial.settings).map(([key, value]) => tipRow(`${key} = ${shown(value)}`)),
    trial.state === "failed" && tipRow(trial.reason.slice(0, 300)),
  ];
}

const trialDots = (trials, x, y, style, open) => (
  { kind: "dots", x: trials.map(x), y: trials.map(y), read: (i) => trialTip(trials[i]), pick: (i) => open(trials[i]), ...style }
);

function mattersCard({ importance, trials }) {
  if (!importance) {
    return trials.length > 0 && !trials[0].lineage.round && card("What mattered", "Ten trials must have ended, with different scores, before this can be estimated.");
  }
  const isClear = ({ share, error }) => share > 2 * error && share > 0.03;
  const clear = importance.filter(isClear);
  const note = sentences(
    clear.length ? `${clear[0].key} mattered most.` : "No setting stands out from chance.",
    "A bar is the share of the differences in the trials’ ranks that only that setting explains, with its standard error. Failed trials rank last.",
  );
  const row = (each) => [keyText(each.key), each.share, each.error, [`${Math.round(100 * each.share)}%`, !isClear(each) && quiet(" unclear")]];
  return card("What mattered", note, barList(importance.map(row)));
}

// The score against one setting. Failed trials have no score, so they stand in a row beyond the worst one.
function settingCard(key, { goal, mode, trials, best, is_log }, open) {
  const scored = trials.filter(isScored);
  const failed = trials.filter((each) => each.state === "failed");
  const values = [...scored, ...failed].map((each) => each.settings[key]).sort(compare);
  const choices = unique(values.map((each) => shown(each)));
  const isRange = values.every(isNumber);
  const [low, high] = ends(scored.map((each) => each.score));
  const isLog = low > 0 && high > 30 * low;
  const beyond = isLog ? (high / low) ** 0.15 : 0.15 * (high - low || Math.abs(high) || 1);
  const worst = mode === "min" ? (isLog ? high * beyond : high + beyond) : isLog ? low / beyond : low - beyond;
  const setting = (trial) => (isRange ? trial.settings[key] : choices.indexOf(shown(trial.settings[key])));
  const score = (trial) => trial.score ?? (scored.length ? worst : 0);
  const dots = (chosen, style) => (isRange ? trialDots(chosen, setting, score, style, open) : trialDots(chosen, score, setting, style, open));
  const pruned = scored.filter((each) => each.state === "pruned");
  const layers = [
    dots(failed, { colour: tone("bad"), symbol: "cross" }),
    dots(pruned, { colour: tone("quiet"), isOpen: true, size: 3.5 }),
    dots(scored.filter((each) => each.state !== "pruned" && each.name !== best), { colour: colour(0), opacity: 0.7 }),
    dots(scored.filter((each) => each.name === best), { colour: colour(1), symbol: "star", size: 9 }),
  ];
  const scoreAxis = { title: `${goal.split(".").at(-1)}, ${better(mode)}`, isLog, ticks: scored.length ? null : [] };
  const settingAxis = { isLog: is_log[key], ticks: choices.length < 6 && choices.length < values.length ? unique(values) : null };
  const axes = isRange ? { x: settingAxis, y: scoreAxis } : { x: scoreAxis, y: { names: choices, isReversed: true } };
  const note = sentences(best && "The star is the best trial.", pruned.length > 0 && "Rings were pruned.", failed.length > 0 && "Crosses failed, and have no score.");
  return card(key, note, plotted(`${goal} against ${key}`, { ...axes, layers }, isRange ? 230 : Math.max(230, 60 + 22 * choices.length)));
}

// A group is [name, a value for each fold, their mean]. It gets a row of dots, with a bar at the mean.
function spreadChart(label, groups, title) {
  const points = groups.flatMap(([name, values], y) => values.map((x, i) => ({ x, y, name: sentences(name, `fold ${i + 1}`) })));
  const means = groups.map((each) => each[2]);
  const layers = [
    { kind: "dots", symbol: "bar", size: 9, colour: tone("text"), x: means, y: groups.map((_, y) => y), read: (i) => [tipRow("mean", shown(means[i], 5))] },
    {
      kind: "dots",
      x: points.map((each) => each.x),
      y: points.map((each) => each.y),
      colour: colour(0),
      opacity: 0.65,
      read: (i) => [tipRow(points[i].name, shown(points[i].x, 5))],
    },
  ];
  return plotted(label, { x: { title }, y: { names: groups.map(([name]) => name), isReversed: true }, layers }, 60 + 26 * groups.length);
}

function familyCard({ goal, mode, trials, best }, open) {
  const byName = new Map(trials.map((each) => [each.name, each]));
  const ancestry = new Set([best]);
  for (const name of ancestry) byName.get(name)?.lineage.parents.forEach((parent) => ancestry.add(parent));
  const edges = (children, style) => {
    const pairs = children.flatMap((child) => child.lineage.parents.map((parent) => [byName.get(parent).lineage, child.lineage]));
    const along = (name) => pairs.flatMap(([parent, child]) => [parent[name], child[name], null]);
    return { kind: "line", x: along("round"), y: along("member"), ...style };
  };
  const dots = (chosen, style) => trialDots(chosen, (each) => each.lineage.round, (each) => each.lineage.member, style, open);
  const scored = trials.filter(isScored);
  const beats = (trial) => scored.filter((other) => (mode === "min" ? other.score > trial.score : other.score < trial.score)).length;
  const shade = (trial) => `color-mix(in srgb, ${tone("accent")} ${15 + (85 * beats(trial)) / scored.length}%, ${tone("sunk")})`;
  const layers = [
    edges(trials.filter((each) => !ancestry.has(each.name)), { colour: tone("quiet"), width: 1 }),
    edges(trials.filter((each) => ancestry.has(each.name)), { colour: colour(1), width: 3 }),
    dots(trials.filter((each) => each.state === "failed"), { colour: tone("bad"), symbol: "cross" }),
    dots(trials.filter((each) => !isScored(each) && each.state !== "failed"), { colour: tone("quiet"), isOpen: true }),
    dots(scored, { colour: scored.map(shade), size: 7 }),
  ];
  const axis = (name) => ({ title: name, isWhole: true, range: ends(trials.map((each) => each.lineage[name])).map((end, i) => end + (i ? 0.4 : -0.4)) });
  const members = unique(trials.map((each) => each.lineage.member)).length;
  const note = sentences(
    "Each member starts a round from the one that it is joined to on its left. The winner’s ancestry is orange.",
    `A stronger blue is a better ${goal.split(".").at(-1)}. Click a member to open it.`,
  );
  const figure = { x: axis("round"), y: { ...axis("member"), isReversed: true }, layers };
  return wide(card("Family tree", note, plotted("Family tree", figure, Math.min(700, 110 + 32 * members))));
}
