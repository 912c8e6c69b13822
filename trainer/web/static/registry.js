// The registry: a search, each tensor's statistics, and a field for each setting of a live run.

let registryPattern = "";

// As `trainer set` would take it.
function typed(value) {
  if (value === null) return "none";
  const looksLikeMore = typeof value === "string" && /^\s*($|[-+.\d["'{]|(true|false|none|nan|inf)\s*$)/i.test(value) && !/^\d+ [a-z]+$/.test(value);
  return typeof value === "string" && !looksLikeMore ? value : JSON.stringify(value);
}

function settingEntry(run, path, onChange) {
  const input = element("input", { type: "text", "aria-label": path, spellcheck: false, autocomplete: "off", autocapitalize: "off" });
  const [refusal, button] = [element("p.error", { role: "alert" }), element("button", { "aria-label": `Set ${path}` }, "Set")];
  const form = element("form", {}, input, button);
  let known = "";
  const settle = () => {
    [input.value, refusal.textContent, input.ariaInvalid] = [known, "", null];
    form.classList.remove("changed");
  };
  input.oninput = () => form.classList.add("changed");
  input.addEventListener("keydown", (event) => event.key === "Escape" && settle());
  form.onsubmit = async (event) => {
    event.preventDefault();
    try {
      const answer = await order(run, "set", { key: path, text: input.value });
      known = typed(answer[path]);
      settle();
      toast(`${path} is ${known} from step ${shown(answer.step)}.`);
      onChange();
    } catch (error) {
      [refusal.textContent, input.ariaInvalid] = [error.message, "true"];
    }
  };
  const show = (value) => {
    known = typed(value);
    if (!form.classList.contains("changed") && input.value !== known) input.value = known;
  };
  return { node: element(".entry", {}, keyText(path), form, refusal), show };
}

function tensorEntry(run, path) {
  const [summary, plot] = [element(".tensor"), chart(`Histogram of ${path}`)];
  let latest = {};
  const show = (value) => {
    latest = value.histogram || !latest.histogram ? value : latest; // a large one is measured only when it is opened
    const numbers = ["mean", "std", "min", "max"].filter((name) => name in latest).map((name) => `${name} ${shown(latest[name], 3)}`);
    const counts = latest.histogram?.counts ?? [];
    refill(summary, latest, () => [
      element(".spark", { "aria-hidden": "true" }, counts.map((count) => element("i", { style: { height: `${(100 * count) / Math.max(1, ...counts)}%` } }))),
      element("span", {}, `${latest.shape.join(" × ")} ${latest.dtype} `, element("span.quiet", {}, numbers.join(" · ")),
        latest.non_finite > 0 && element("span.error", {}, ` ${shown(latest.non_finite)} not finite`)),
    ]);
    if (!plot.hidden && latest.histogram) draw(plot, [histogram(latest.histogram)], { xaxis: axis("value"), yaxis: axis("count") });
  };
  const opener = link(path, async () => {
    plot.hidden = !plot.hidden;
    opener.ariaExpanded = String(!plot.hidden);
    show(latest);
    for (let answer = { waiting: true }; answer.waiting && !plot.hidden && !saved; await pause(0.25)) {
      answer = await ask("registry", { run, pattern: path }).catch((error) => (toast(error.message), {}));
      if (answer.values?.[path]) show(answer.values[path]);
    }
  });
  opener.classList.add("key");
  [opener.ariaExpanded, plot.hidden] = ["false", true];
  return { node: element(".entry", {}, opener, summary, plot), show };
}

function valueEntry(path) {
  const text = element("span");
  const show = (value) => setText(text, (value === null ? "none" : shown(value, 6)).slice(0, 300));
  return { node: element(".entry", {}, keyText(path), text), show };
}

class RegistryView {
  constructor(page) {
    [this.page, this.entries, this.seconds] = [page, new Map(), 2];
    const search = (pattern) => ((registryPattern = this.input.value = pattern), page.refresh());
    const typing = () => (clearTimeout(this.timer), (this.timer = setTimeout(() => search(this.input.value), 250)));
    this.input = element("input", {
      type: "search", value: registryPattern, "aria-label": "Pattern", spellcheck: false, autocapitalize: "off", oninput: typing,
      placeholder: "Search, such as layers.*.weight or **.{lr,p}",
    });
    const examples = ["optimizer", "layers.**.weight", "hooks", "scores", "run"];
    [this.note, this.list] = [element("p", { role: "status" }), element("")];
    this.nodes = [
      element(".tools", {}, this.input, element(".together", {}, examples.map((each) => element("button.key", { type: "button", onclick: () => search(each) }, each)))),
      element("section.card", {}, element("h2", {}, "Registry"), this.note, this.list),
    ];
  }

  async update() {
    const [run, pattern] = [this.page.current, registryPattern];
    try {
      const answer = await ask("registry", { run, pattern });
      if (pattern === registryPattern && !answer.waiting) this.showValues(run, answer);
      return answer;
    } catch (error) {
      if (!(error instanceof Refusal)) throw error;
      if (pattern === registryPattern) fill(this.note, element("span.error", {}, error.message)), fill(this.list), this.entries.clear();
    }
  }

  showValues(run, { values, count, editable }) {
    const [before, settings, size] = [this.entries, new Set(editable), Object.keys(values).length];
    const order = ["optimizer", "loss", "layers", "scores", "train", "shared", "hooks"];
    const rank = (path) => (!path.startsWith("optimizer.groups.") && order.indexOf(path.split(".")[0]) + 1) || order.length + 1;
    this.entries = new Map();
    for (const [path, value] of Object.entries(values).sort((a, b) => rank(a[0]) - rank(b[0]))) {
      const kind = settings.has(path) ? "setting" : value?.shape ? "tensor" : "value";
      const make = { setting: () => settingEntry(run, path, () => this.page.refresh()), tensor: () => tensorEntry(run, path), value: () => valueEntry(path) };
      const entry = before.get(kind + path) ?? make[kind]();
      this.entries.set(kind + path, entry);
      entry.show(value);
    }
    fill(this.list, [...this.entries.values()].map((each) => each.node));
    const amount = size < count ? `The first ${size} of ${counted(count, "key")}; narrow the search to see others.` : `${counted(count, "key")}.`;
    setText(this.note, `${amount} ${this.page.isAlive ? "Type a new value and press Enter to change a setting." : "These are the last saved values."}`);
  }
}
