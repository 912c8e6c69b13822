// The frame of the page: which run and view are open, the run's state and its controls, and the polling.

const VIEWS = { curves: CurvesView, model: ModelView, registry: RegistryView, hooks: HooksView, experiment: ExperimentView };
const ALIVE = ["running", "paused", "busy", "starting"];
const POLL_SECONDS = 0.5;
const MOST_OVERLAID = 10;

const REFIT = "This run trains on its validation rows too, so its validation scores flatter it. The folds' scores are the fair ones.";

function noticeOf({ state, reason, waited }, kind) {
  const thing = { run: "run", sweep: "sweep", folds: "cross-validation" }[kind];
  return {
    busy: `The run has not answered for ${duration(Math.round(waited))}. It is in a long step or hook, or its process is suspended. Commands wait until it answers.`,
    starting: "The run is starting, or has no control hook. Until it listens, the page shows only its files.",
    alive: `The ${thing} was still going when this report was written.`,
    dead: `The ${thing} is not alive and did not finish: its process was killed, or its machine went down. Go on with --resume.`,
    failed: `The run failed: ${reason}`,
    stopped: `The ${thing} was stopped${reason ? ` by ${reason}` : ""}. Go on with --resume.`,
    finished: reason && `The run ended early. ${reason}.`,
  }[state];
}

class Page {
  folders = [];
  statuses = {};
  overlaid = [];
  colours = new Map();
  isChosenByHand = false;

  find = (name) => this.folders.find((each) => each.name === name);
  within = (name) => this.folders.filter((each) => each.parent === name);
  runsOf = (folder) => (folder.kind === "run" ? [folder.name] : this.within(folder.name).filter((each) => !each.is_refit).flatMap(this.runsOf));
  isExperimentAlive = () => [...ALIVE, "alive"].includes(this.statuses[this.experiment().name]?.state);

  get isAlive() {
    return ALIVE.includes(this.statuses[this.current]?.state);
  }

  // The open folder if it is an experiment, or else the one that it is in.
  experiment() {
    const folder = this.find(this.current);
    return folder?.kind === "run" ? this.find(folder.parent) : folder;
  }

  titleOf(name) {
    let top = this.find(name);
    while (top?.parent) top = this.find(top.parent);
    return top && top.name !== name && this.within(null).length === 1 ? name.slice(top.name.length + 1) : name;
  }

  // A run keeps its colour for as long as it is shown.
  colourOf(name) {
    for (const old of this.colours.keys()) if (!this.overlaid.includes(old)) this.colours.delete(old);
    for (let number = 0; !this.colours.has(name); number++) {
      if (![...this.colours.values()].includes(number)) this.colours.set(name, number);
    }
    return colour(this.colours.get(name));
  }

  // The runs that get a check box without being asked for.
  offered() {
    const near = this.within(this.experiment()?.name ?? null).filter((each) => each.kind === "run").map((each) => each.name);
    return unique([...(near.length <= 12 ? near : []), ...this.overlaid]);
  }

  async chooseOverlay() {
    const folder = this.find(this.current);
    let chosen = this.runsOf(folder);
    if (folder.kind === "sweep") {
      const { leaders, trials } = await ask("experiment", { run: folder.name });
      const going = trials.filter((each) => each.state === "running").map((each) => each.run);
      chosen = unique([...going, ...leaders]).map(this.find).filter(Boolean).flatMap(this.runsOf).slice(0, 5);
    } else if (folder.kind === "run" && !folder.parent) {
      const others = this.within(null).filter((each) => each.kind === "run").map((each) => each.name);
      chosen = others.length <= MOST_OVERLAID ? others : chosen;
    }
    if (folder.name === this.current && !this.isChosenByHand) this.overlaid = chosen.slice(0, MOST_OVERLAID);
  }

  toggle(name) {
    this.isChosenByHand = true;
    this.overlaid = this.overlaid.includes(name) ? this.overlaid.filter((each) => each !== name) : [...this.overlaid, name];
    this.view.show?.();
    this.refresh();
  }

  open(run, tab = this.tab) {
    location.hash = new URLSearchParams({ run, view: tab });
  }

  tabs() {
    const isRun = this.find(this.current).kind === "run";
    return present(["curves", "model", isRun && ["registry", "hooks"], this.experiment() && "experiment"]);
  }

  // The address says what is open, so that reloading and the back button work.
  follow() {
    const wanted = new URLSearchParams(location.hash.slice(1));
    const run = (this.find(wanted.get("run")) ?? this.find(this.current) ?? this.within(null).at(-1)).name;
    const isOther = run !== this.current;
    this.current = run;
    const usual = this.find(run).kind === "sweep" ? "experiment" : "curves";
    const tab = this.tabs().includes(wanted.get("view")) ? wanted.get("view") : usual;
    if (!isOther && tab === this.tab) return;
    if (isOther && !this.overlaid.includes(run)) [this.isChosenByHand, this.overlaid] = [false, []];
    [this.tab, this.view] = [tab, new VIEWS[tab](this)];
    this.view.dueAt = 0;
    byId("view").setAttribute("aria-labelledby", `tab-${tab}`);
    fill(byId("view"), (this.note = element("p.quiet", { role: "status" }, "Loading…")), this.view.nodes);
    this.showFrame();
  }

  showFrame() {
    const [status, folder, tabs] = [this.statuses[this.current] ?? {}, this.find(this.current), this.tabs()];
    const depth = (each) => (each.parent ? 1 + depth(this.find(each.parent)) : 0);
    const label = (each) => (each.parent ? "\u2003".repeat(depth(each)) : "") + each.name;
    refill(byId("run"), this.folders, () => this.folders.map((each) => new Option(label(each), each.name)));
    byId("run").value = this.current;
    refill(byId("tabs"), [tabs, this.tab], () => tabs.map((tab) => element("button", {
      id: `tab-${tab}`, type: "button", role: "tab", "aria-selected": tab === this.tab, "aria-controls": "view", "data-id": tab,
      tabIndex: tab === this.tab ? 0 : -1, onclick: () => this.open(this.current, tab),
    }, tab[0].toUpperCase() + tab.slice(1))));
    const state = this.isOffline ? "offline" : (status.state ?? "");
    const outOf = (name, total) => isNumber(status[name]) && `${name} ${shown(status[name])}${total ? ` of ${shown(total)}` : ""}`;
    const facts = [
      outOf("step", status.total_steps), status.total_epochs && outOf("epoch", status.total_epochs), status.engine && `${status.engine} engine`,
      folder.kind !== "run" && !saved && counted(this.within(folder.name).length, "run"), saved && `as of ${saved.written}`,
    ];
    const notice = this.isOffline ? "The server is not answering, so this is what it last sent. The run is not affected. Start trainer watch again, and open its new address." : noticeOf(status, folder.kind) || (folder.is_refit && REFIT);
    const canSteer = !this.isOffline && this.isAlive && state !== "starting";
    for (const [id, text] of Object.entries({ state, facts: present(facts).join(" · "), notice: notice || "", pause: status.paused ? "Continue" : "Pause" })) setText(byId(id), text);
    byId("state").dataset.state = byId("notice").dataset.state = state;
    byId("notice").hidden = !notice;
    byId("controls").hidden = !canSteer;
    byId("pause").hidden = byId("save").hidden = folder.kind !== "run";
    byId("progress").firstChild.style.width = this.isAlive && status.total_steps ? `${(100 * status.step) / status.total_steps}%` : 0;
    document.title = `${this.current} · ${state} · trainer`;
  }

  // A view that costs the run time is asked seldom enough for that to stay under 0.5%.
  async updateView() {
    const { view, note } = this;
    if (view.isUpdating || performance.now() < view.dueAt) return;
    [view.isUpdating, view.dueAt] = [true, Infinity];
    let [answer, problem] = [null, null];
    try {
      if (["curves", "experiment"].includes(this.tab) && !this.isChosenByHand) await this.chooseOverlay();
      answer = await view.update();
    } catch (error) {
      if (error instanceof Refusal) problem = element("span.error", {}, error.message);
      else if (!this.isOffline) console.error(error);
    }
    view.hasShown ||= !answer?.waiting;
    fill(note, problem ?? (!view.hasShown && "Waiting for the run to answer…"));
    const isChanging = this.isAlive || !view.seconds || (this.experiment() && this.isExperimentAlive());
    const rest = answer?.waiting ? 0 : isChanging ? Math.max(view.seconds ?? 0, 200 * (answer?.seconds ?? 0)) : Infinity;
    view.isUpdating = false;
    if (view.dueAt) view.dueAt = performance.now() + 1000 * rest;
    else this.updateView(); // it was refreshed meanwhile
  }

  refresh() {
    this.view.dueAt = 0;
    this.updateView();
  }

  async poll() {
    const before = this.statuses[this.current]?.state;
    const runs = unique(present([this.current, this.experiment()?.name, this.tab === "curves" && this.overlaid]));
    try {
      const { folders, statuses } = await ask("overview", { runs });
      [this.statuses, this.isOffline] = [statuses, false];
      if (folders.length) this.folders = folders;
    } catch (error) {
      if (error instanceof Refusal) toast(error.message);
      else this.isOffline = true;
    }
    if (!this.folders.length) return;
    this.follow();
    this.showFrame();
    if (this.statuses[this.current]?.state !== before && ALIVE.includes(before) !== this.isAlive) this.view.dueAt = 0;
    if (!this.isOffline) this.updateView();
    if (!runs.includes(this.current)) await this.poll();
  }

  async command(name, said) {
    try {
      toast(said(await order(this.current, name)));
    } catch (error) {
      toast(error.message);
    }
  }
}

function setUpTheme(page) {
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const use = (isDark) => {
    document.documentElement.dataset.theme = isDark ? "dark" : "light";
    if (page.view) page.view.show?.(), page.refresh();
  };
  dark.onchange = () => use(dark.matches);
  byId("theme").onclick = () => use(document.documentElement.dataset.theme !== "dark");
  use(dark.matches);
}

function setUpControls(page) {
  const at = (words) => (answer) => `${words} step ${shown(answer.step)}.`;
  byId("run").onchange = (event) => page.open(event.target.value);
  const once = (action) => (event) => event.detail > 1 || action(); // a double click is one command
  byId("pause").onclick = once(() =>
    byId("pause").textContent === "Pause" ? page.command("pause", at("Paused at")) : page.command("continue", at("Continuing from")),
  );
  byId("save").onclick = once(() => page.command("save", (answer) => `Saved ${answer.file}.`));
  byId("stop").onclick = () => (setText(byId("question"), `Stop ${page.current}?`), byId("confirm").showModal());
  byId("keep").onclick = () => byId("confirm").close();
  byId("end").onclick = () => (byId("confirm").close(), page.command("stop", at("Stopped at")));
  byId("tabs").onkeydown = (event) => {
    const [tabs, now] = [[...byId("tabs").children], event.target];
    const next = { ArrowRight: now.nextSibling ?? tabs[0], ArrowLeft: now.previousSibling ?? tabs.at(-1), Home: tabs[0], End: tabs.at(-1) }[event.key];
    if (next) event.preventDefault(), next.focus(), next.click();
  };
  onhashchange = () => (page.follow(), page.updateView(), page.poll());
}

async function start() {
  const page = new Page();
  byId("controls").hidden = true;
  setUpTheme(page);
  setUpControls(page);
  await page.poll();
  while (!saved) {
    await pause(page.isOffline ? 2 : POLL_SECONDS);
    if (!document.hidden) await page.poll();
  }
}

start();
