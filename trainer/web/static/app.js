// The frame of the page: which run and view are open, the run's state, and the polling.
//
// A view has `nodes`, `update()`, which fetches and shows, and `show()`. It is updated whenever the address or a
// version of its runs' files has changed, and every `seconds` while a run is going.

const VIEWS = { curves: CurvesView, model: ModelView, registry: RegistryView, hooks: HooksView, experiment: ExperimentView };
const POLL_SECONDS = 0.5;
const MOST_OVERLAID = 10;
const isGoing = (state) => ["running", "paused", "busy", "starting", "alive"].includes(state);

const REFIT = "This run trains on its validation rows too, so its validation scores flatter it. The folds’ scores are the fair ones.";
const OFFLINE = "The server is not answering, so this is what it last sent. The run is not affected. Start trainer watch again, and open its new address.";
const OLD_TOKEN = "This address has an old token, since trainer watch has been started again. Open the address that it printed last.";

function noticeOf({ state, reason, waited }, { kind, parent }) {
  const thing = { run: "run", sweep: "sweep", folds: "cross-validation" }[kind];
  const goOn = parent ? "Resuming its experiment takes it up again." : "Go on with --resume.";
  return {
    busy: `The run has not answered for ${duration(Math.round(waited))}. It is in a long step or hook, or its process is suspended. Commands wait until it answers.`,
    starting: "The run is starting, or has no control hook. Until it listens, the page shows only its files.",
    alive: `The ${thing} was still going when this report was written.`,
    dead: `The ${thing} is not alive and did not finish: its process was killed, or its machine went down. ${goOn}`,
    interrupted: `The ${thing} was interrupted before its end. ${goOn}`,
    failed: `The ${thing} failed: ${reason}`,
    pruned: `The sweep ended this trial early, as it was behind the others${reason ? ` (${reason.replace("pruned: ", "")})` : ""}.`,
    stopped: `The ${thing} was stopped${reason ? ` by ${reason}` : ""}. ${goOn}`,
    finished: reason && `The run ended early. ${reason}.`,
  }[state];
}

class Page {
  folders = [];
  statuses = {};
  awaited = [];
  usualOverlay = []; // the runs that are ticked until the user chooses
  colours = new Map();
  controls = new Controls(this);
  outage = null; // why the server does not answer

  find = (name) => this.folders.find((each) => each.name === name);
  within = (name) => this.folders.filter((each) => each.parent === name);
  runsOf = (folder) => (folder.kind === "run" ? [folder.name] : this.within(folder.name).filter((each) => !each.is_refit).flatMap(this.runsOf));

  get state() {
    if (this.outage) return "offline";
    return this.find(this.current) ? (this.statuses[this.current]?.state ?? "") : "missing";
  }

  get showsSeveralRuns() {
    return ["curves", "experiment"].includes(this.tab);
  }

  get overlaid() {
    return address.get("runs") === null ? this.usualOverlay : present(address.all("runs")).slice(0, MOST_OVERLAID);
  }

  // Returns the open folder if it is an experiment, or else the one that it is in.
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
    const { colours, overlaid } = this;
    for (const old of colours.keys()) if (!overlaid.includes(old)) colours.delete(old);
    for (const each of overlaid) {
      for (let number = 0; !colours.has(each); number++) if (![...colours.values()].includes(number)) colours.set(each, number);
    }
    return colour(colours.get(name));
  }

  // Returns the runs that get a check box without being asked for.
  offered() {
    const near = this.within(this.experiment()?.name ?? null).filter((each) => each.kind === "run").map((each) => each.name);
    return unique([...(near.length <= 20 ? near : []), ...this.overlaid]);
  }

  async chooseUsualOverlay() {
    const folder = this.find(this.current);
    let chosen = this.runsOf(folder).slice(0, MOST_OVERLAID);
    if (folder.kind === "sweep") {
      const { leaders, trials } = await ask("experiment", { run: folder.name });
      const going = trials.filter((each) => each.state === "running").map((each) => each.run);
      chosen = present(unique([...going, ...leaders]).map(this.find)).flatMap(this.runsOf).slice(0, 5);
    } else if (folder.kind === "run" && !folder.parent) {
      const all = this.within(null).filter((each) => each.kind === "run").map((each) => each.name);
      const newest = all.filter((name) => name !== folder.name).slice(1 - MOST_OVERLAID);
      chosen = all.filter((name) => name === folder.name || newest.includes(name));
    }
    if (folder.name === this.current) this.usualOverlay = chosen;
  }

  toggle(name, box = {}) {
    const runs = toggled(this.overlaid, name);
    if (runs.length <= MOST_OVERLAID) return address.choose({ runs: runs.length ? runs : "" });
    box.checked = false;
    toast(`Up to ${MOST_OVERLAID} runs can be overlaid. Untick one first.`);
  }

  open(run, view = this.tab) {
    const isAmong = run === this.current || this.overlaid.includes(run);
    address.choose({ run, view, ...(!isAmong && { runs: null }) });
  }

  async openFork(run, parent) {
    await this.poll();
    address.choose({ run, view: "curves", runs: [parent, run], to: null });
  }

  tabs() {
    const folder = this.find(this.current);
    return folder ? present(["curves", "model", folder.kind === "run" && ["registry", "hooks"], this.experiment() && "experiment"]) : [];
  }

  // Opens what the address names. A run that has gone stays named, so no command can reach another in its place.
  follow() {
    const run = address.get("run") ?? this.within(null).at(-1)?.name;
    const isOther = run !== this.current;
    this.current = run;
    if (run && address.get("run") === null) return address.choose({ run }, { replaces: true });
    const usual = this.find(run)?.kind === "sweep" ? "experiment" : "curves";
    const tab = [address.get("view"), usual].find((each) => this.tabs().includes(each));
    if (isOther) this.usualOverlay = [];
    if (isOther || tab !== this.tab) {
      closeDialog();
      this.tab = tab;
      this.view = tab && new VIEWS[tab](this);
      this.note = element("p.quiet", { role: "status" }, tab && "Loading…");
      byId("view").setAttribute("aria-labelledby", `tab-${tab}`);
      fill(byId("view"), this.note, this.view?.nodes);
    }
    this.showFrame();
  }

  notice() {
    const folder = this.find(this.current);
    if (this.outage) return this.outage;
    if (!this.current) return `Waiting for a run to begin in ${this.awaited.join(" or ")}.`;
    if (!folder) return `${this.current} is not there. It may have been moved or deleted, and the page opens it if it comes back.`;
    return noticeOf(this.statuses[this.current] ?? {}, folder) || (folder.is_refit && REFIT) || "";
  }

  facts() {
    const status = this.statuses[this.current] ?? {};
    const outOf = (name, total) => isNumber(status[name]) && `${name} ${shown(status[name])}${total ? ` of ${shown(total)}` : ""}`;
    return present([
      outOf("step", status.total_steps),
      status.total_epochs && outOf("epoch", status.total_epochs),
      "loss" in status && `loss ${measured(status.loss)}`,
      status.engine && `${status.engine} engine`,
      !saved && this.experiment()?.name === this.current && this.current && counted(this.within(this.current).length, "run"),
      saved && `as of ${saved.written}`,
    ]).join(" · ");
  }

  showFrame() {
    const { current, folders } = this;
    const state = current || this.outage ? this.state : "waiting";
    const { step, total_steps } = this.statuses[current] ?? {};
    const depth = (each) => (each.parent ? 1 + depth(this.find(each.parent)) : 0);
    const tab = (name) => button(name[0].toUpperCase() + name.slice(1), () => this.open(this.current, name), {
      id: `tab-${name}`,
      role: "tab",
      "aria-selected": name === this.tab,
      "aria-controls": "view",
      tabIndex: name === this.tab ? 0 : -1,
    });
    refill(byId("run"), folders, () => folders.map((each) => new Option("\u2003".repeat(depth(each)) + each.name, each.name)));
    byId("run").value = current;
    byId("run").hidden = !folders.length;
    refill(byId("tabs"), [this.tabs(), this.tab], () => this.tabs().map(tab));
    for (const [id, text] of Object.entries({ state, facts: this.facts(), notice: this.notice() })) setText(byId(id), text);
    byId("state").dataset.state = byId("notice").dataset.state = state;
    byId("notice").hidden = !this.notice();
    byId("progress").firstChild.style.width = isGoing(state) && total_steps ? `${(100 * step) / total_steps}%` : 0;
    this.controls.show();
    document.title = present([current, state, "trainer"]).join(" · ");
  }

  // Returns the folders whose status is needed.
  watched() {
    return unique(present([this.current, this.experiment()?.name, this.tab === "curves" && this.overlaid]));
  }

  // While a run is going, a view that costs it time is asked seldom enough for that to stay under 0.5%.
  async updateView() {
    const { view, note } = this;
    if (!view || view.isUpdating || this.outage) return;
    const statuses = this.watched().map((name) => this.statuses[name]);
    const isChanging = statuses.some((each) => isGoing(each?.state));
    const versions = statuses.map((each) => (view.seconds && isGoing(each?.state) ? "going" : each?.version));
    const mark = JSON.stringify([location.hash, versions, this.showsSeveralRuns && this.folders]);
    if (mark === view.mark && !(performance.now() >= view.dueAt)) return;
    view.isUpdating = true;
    view.mark = mark;
    view.dueAt = Infinity;
    let answer = null;
    try {
      if (this.showsSeveralRuns && address.get("runs") === null) await this.chooseUsualOverlay();
      if (this.watched().some((name) => this.find(name) && !this.statuses[name])) await this.fetchOverview();
      answer = await view.update();
      view.hasShown ||= !answer?.waiting;
      fill(note, !view.hasShown && "Waiting for the run to answer…");
    } catch (error) {
      if (error instanceof Refusal) fill(note, element("span.error", {}, error.message));
      else if (await this.fetchOverview()) console.error(error);
      else view.mark = null;
    }
    view.isUpdating = false;
    if (answer?.waiting) view.dueAt = performance.now() + 100;
    else if (isChanging) view.dueAt = performance.now() + 1000 * Math.max(view.seconds ?? 2, 200 * (answer?.seconds ?? 0));
    this.updateView(); // Something may have changed meanwhile.
  }

  refresh() {
    if (this.view) this.view.mark = null;
    this.updateView();
  }

  // Returns whether the server has answered. Of two answers that cross, the later question's holds.
  async fetchOverview() {
    const askedAt = performance.now();
    try {
      const { folders, statuses, awaited } = await ask("overview", { runs: this.watched() });
      if (!(askedAt < this.askedAt)) Object.assign(this, { folders, statuses, awaited, askedAt, outage: null });
    } catch (error) {
      if (error instanceof Refusal) toast(error.message);
      else this.outage = error instanceof OldToken ? OLD_TOKEN : OFFLINE;
    }
    return !this.outage;
  }

  async poll() {
    await this.fetchOverview();
    this.follow();
    this.updateView();
  }
}

function showTheme() {
  const usual = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  document.documentElement.dataset.theme = address.get("theme") ?? usual;
}

function moveAmongTabs(event) {
  const tabs = [...byId("tabs").children];
  const now = event.target;
  const next = { ArrowRight: now.nextSibling ?? tabs[0], ArrowLeft: now.previousSibling ?? tabs.at(-1), Home: tabs[0], End: tabs.at(-1) }[event.key];
  if (!next) return;
  event.preventDefault();
  next.focus();
  next.click();
}

async function start() {
  const page = new Page();
  showTheme();
  matchMedia("(prefers-color-scheme: dark)").onchange = showTheme;
  byId("theme").onclick = () => address.choose({ theme: document.documentElement.dataset.theme === "dark" ? "light" : "dark" }, { replaces: true });
  byId("run").onchange = (event) => page.open(event.target.value);
  byId("tabs").onkeydown = moveAmongTabs;
  address.onchange = () => {
    closeDialog();
    showTheme();
    page.follow();
    page.view?.show();
    page.poll();
  };
  await page.poll();
  while (!saved) {
    await pause(page.outage ? 2 : POLL_SECONDS);
    if (!document.hidden) await page.poll();
  }
}

start();
