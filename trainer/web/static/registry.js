// The Registry view: a search, each tensor's statistics, and a field for each setting of a live run.

// Returns a value as `trainer set` would take it.
function typed(value) {
  if (value === null) return "none";
  if (typeof value !== "string") return JSON.stringify(value);
  const looksLikeMore = /^\s*($|[-+.\d["'{]|(true|false|none|nan|inf)\s*$)/i.test(value) && !/^\d+ [a-z]+$/.test(value);
  return looksLikeMore ? JSON.stringify(value) : value;
}

function settingEntry(run, path, onChange) {
  const input = element("input", { type: "text", "aria-label": path, spellcheck: false, autocomplete: "off", autocapitalize: "off" });
  const refusal = element("p.error", { role: "alert" });
  const submit = element("button", { "aria-label": `Set ${path}` }, "Set");
  const form = element("form", {}, input, submit);
  let known = "";
  const complain = (text) => {
    refusal.textContent = text;
    input.ariaInvalid = text ? "true" : null;
  };
  const settle = () => {
    input.value = known;
    complain("");
    form.classList.remove("changed");
  };
  const wait = (isWaiting) => {
    submit.disabled = input.readOnly = form.classList.toggle("waiting", isWaiting);
    submit.textContent = isWaiting ? "Waiting…" : "Set";
  };
  input.oninput = () => form.classList.add("changed");
  input.addEventListener("keydown", (event) => event.key === "Escape" && settle());
  form.onsubmit = async (event) => {
    event.preventDefault();
    wait(true);
    try {
      const answer = await order("command", { run, command: "set", key: path, text: input.value });
      known = typed(answer[path]);
      settle();
      toast(`${path} of ${run} is ${known} from step ${shown(answer.step)}.`);
      onChange();
    } catch (error) {
      if (form.isConnected) complain(error.message);
      else toast(`${run}: ${error.message}`);
    }
    wait(false);
  };
  const show = (value) => {
    known = typed(value);
    if (!form.classList.contains("changed") && input.value !== known) input.value = known;
  };
  return { node: element(".entry", {}, keyText(path), form, refusal), show };
}

function histogramFigure({ counts, low, high }) {
  const width = (high - low) / counts.length;
  const read = (i) => tipRow(`${shown(low + i * width, 3)} to ${shown(low + (i + 1) * width, 3)}`, shown(counts[i]));
  const bars = { kind: "bars", x: counts.map((_, i) => low + (i + 0.5) * width), y: counts, width, colour: colour(0), read: (i) => [read(i)] };
  return { x: { title: "value", range: [low, high] }, y: { title: "count", fromZero: true, isWhole: true }, layers: [bars] };
}

function tensorEntry(path) {
  const summary = element(".tensor");
  const chart = new Chart(`Histogram of ${path}`, 200);
  const opener = link(path, () => address.choose({ open: toggled(address.all("open"), path) }));
  opener.classList.add("key");
  const show = (value) => {
    const { shape, dtype, histogram, non_finite, step } = value;
    const isOpen = address.all("open").includes(path);
    const numbers = ["mean", "std", "min", "max"].filter((name) => name in value).map((name) => `${name} ${measured(value[name], 3)}`);
    const counts = histogram?.counts ?? [];
    const facts = present([numbers, isNumber(step) && `at step ${shown(step)}`, !histogram && !isOpen && !saved && "open it to measure it"]);
    opener.ariaExpanded = String(isOpen);
    chart.node.hidden = !isOpen || !histogram;
    refill(summary, [value, isOpen], () => {
      if (isOpen && histogram) chart.draw(histogramFigure(histogram));
      return [
        element(".spark", { "aria-hidden": "true" }, counts.map((count) => element("i", { style: { height: `${(100 * count) / Math.max(1, ...counts)}%` } }))),
        element("span", {}, `${shape.join(" × ")} ${dtype} `, quiet(facts.join(" · ")), non_finite > 0 && element("span.error", {}, ` ${shown(non_finite)} not finite`)),
      ];
    });
  };
  return { node: element(".entry", {}, opener, summary, chart.node), show };
}

function valueEntry(path) {
  const text = element("span");
  const show = (value) => setText(text, (value === null ? "none" : shown(value, 6)).slice(0, 300));
  return { node: element(".entry", {}, keyText(path), text), show };
}

class RegistryView {
  entries = new Map();
  seconds = 2;

  constructor(page) {
    this.page = page;
    const search = (pattern, options) => address.choose({ pattern: pattern || null }, options);
    const oninput = () => {
      clearTimeout(this.timer);
      this.timer = setTimeout(() => this.input.isConnected && search(this.input.value, { replaces: true }), 250);
    };
    const placeholder = "Search, such as layers.*.weight or **.{lr,p}";
    this.input = element("input", { type: "search", "aria-label": "Pattern", spellcheck: false, autocapitalize: "off", placeholder, oninput });
    this.note = element("p", { role: "status" });
    this.list = element("");
    const examples = ["optimizer", "**.weight", "hooks", "scores", "run"].map((each) => button(each, () => search(each), { className: "key" }));
    this.nodes = [element(".tools", {}, this.input, element(".together", {}, examples)), card("Registry", "", this.note, this.list)];
  }

  get pattern() {
    return address.get("pattern") ?? "";
  }

  async update() {
    const { pattern } = this;
    const run = this.page.current;
    try {
      const answer = await ask("registry", { run, pattern });
      if (answer.waiting) return answer;
      const seconds = await this.measureOpened(run, answer);
      if (pattern === this.pattern) this.answer = answer;
      this.show();
      return { seconds };
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      if (pattern !== this.pattern) return;
      this.answer = null;
      this.entries.clear();
      fill(this.note, element("span.error", {}, error.message));
      fill(this.list);
    }
  }

  // A live run measures a large tensor only when it is asked for by itself. Returns the seconds that all answers took.
  async measureOpened(run, { values, seconds = 0 }) {
    for (const path of address.all("open").filter((each) => !saved && values[each]?.shape && !values[each].histogram)) {
      let answer = await ask("registry", { run, pattern: path });
      while (answer.waiting && this.list.isConnected) {
        await pause(0.25);
        answer = await ask("registry", { run, pattern: path });
      }
      if (answer.values?.[path]) values[path] = { ...answer.values[path], step: answer.step };
      seconds += answer.seconds ?? 0;
    }
    return seconds;
  }

  show() {
    if (this.shownPattern !== this.pattern) this.input.value = this.shownPattern = this.pattern;
    if (!this.answer) return;
    const { values, count, editable, step } = this.answer;
    const { page, entries: before } = this;
    const order = ["optimizer", "loss", "layers", "scores", "train", "shared", "hooks"];
    const rank = (path) => (!path.startsWith("optimizer.groups.") && order.indexOf(path.split(".")[0]) + 1) || order.length + 1;
    const makers = { setting: (path) => settingEntry(page.current, path, () => page.refresh()), tensor: tensorEntry, value: valueEntry };
    this.entries = new Map();
    for (const [path, value] of Object.entries(values).sort((a, b) => rank(a[0]) - rank(b[0]))) {
      const kind = editable.includes(path) ? "setting" : value?.shape ? "tensor" : "value";
      const entry = before.get(kind + path) ?? makers[kind](path);
      this.entries.set(kind + path, entry);
      entry.show(value);
    }
    fill(this.list, [...this.entries.values()].map((each) => each.node));
    setText(this.note, sentences(
      this.entries.size < count ? `The first ${this.entries.size} of ${counted(count, "key")}; narrow the search to see others.` : `${counted(count, "key")}.`,
      isNumber(step) ? `As of step ${shown(step)}. Type a new value and press Enter to change a setting.` : "These are the last saved values.",
    ));
  }
}
