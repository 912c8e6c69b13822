// The Hooks view: the hooks in the order in which they run, and where the time of a step goes.

const profiles = new Map(); // by run: { isWaiting }, { error } or { profile }
const MOST_PROFILE_ROWS = 12;

const percent = (share) => `${(100 * share).toFixed(1)}%`;

function hooksCard({ hooks, train_seconds }) {
  if (!hooks.length) return card("Hooks", "The run has saved nothing about its hooks yet.");
  const spent = sum(hooks.map((each) => each.seconds ?? 0));
  const share = (seconds) => seconds / (spent + train_seconds || 1);
  const columns = [
    { title: "#", isNumber: true, cell: (hook) => quiet(hooks.indexOf(hook) + 1) },
    { title: "hook", cell: (hook) => [keyText(hook.name), " ", quiet(hook.type)] },
    hooks.some((hook) => hook.next) && { title: "next", cell: (hook) => hook.next },
    { title: "time", isNumber: true, cell: (hook) => duration(hook.seconds) },
    { title: "share of the run", isNumber: true, cell: ({ seconds }) => isNumber(seconds) && [percent(share(seconds)), meter(share(seconds))] },
    { title: "schedule", cell: (hook) => hook.schedule },
  ];
  const note = sentences(
    "In the order in which they run.",
    isNumber(train_seconds) && `They have taken ${duration(spent)}, and the training steps ${duration(train_seconds)}.`,
  );
  return card("Hooks", note, table("Hooks", present(columns), hooks));
}

function profileCards(profile) {
  const part = (title, pairs) => {
    const rest = pairs.slice(MOST_PROFILE_ROWS);
    const listed = [...pairs.slice(0, MOST_PROFILE_ROWS), ...(rest.length ? [[`${rest.length} more`, sum(rest.map(([, seconds]) => seconds))]] : [])];
    return card(title, "", barList(listed.map(([name, seconds]) => [name, seconds, null, [duration(seconds), quiet(` ${percent(seconds / profile.seconds)}`)]])));
  };
  const hooks = Object.entries(profile.hooks).filter(([, seconds]) => seconds).map(([name, seconds]) => [`hook ${name}`, seconds]);
  const operation = ({ name, by, line, seconds }) => [[breakable(name), by === "torch" && quiet(` in torch${line ? `, ${line}` : ""}`)], seconds];
  return element(".grid", {},
    part("Parts of a step", [
      ["waiting for data", profile.data], ["forward and backward", profile.passes], ["optimizer", profile.optimizer], ["Python and autograd", profile.other], ...hooks,
    ]),
    part("Layers", Object.entries(profile.layers)),
    part("Operations", profile.operations.map(operation)));
}

class HooksView {
  nodes = [element(".stack"), element(".stack")];
  seconds = 1;

  constructor(page) {
    this.page = page;
    this.run = page.current;
  }

  async update() {
    const answer = await ask("hooks", { run: this.run });
    if (!answer.waiting) this.answer = answer;
    this.show();
    return answer;
  }

  show() {
    if (!this.answer) return;
    refill(this.nodes[0], this.answer, () => hooksCard(this.answer));
    if (!saved) refill(this.nodes[1], profiles.get(this.run) ?? null, () => this.profileContent(profiles.get(this.run) ?? {}));
  }

  profileContent({ isWaiting, error, profile }) {
    const note = profile
      ? `A step takes ${duration(profile.seconds)} on the ${profile.engine} engine, as the mean of ${counted(profile.steps, "step")}.`
      : "This builds the run again from its config, in another process, and times a few steps. Whatever else is training slows them.";
    const measure = button(isWaiting ? "Measuring…" : "Measure a step", () => this.measure(), { disabled: Boolean(isWaiting), "data-id": "measure" });
    return [card("The step’s profile", note, error && element("p", {}, element("span.error", {}, error)), element(".actions", {}, measure)), profile && profileCards(profile)];
  }

  async measure() {
    const { run, page } = this;
    profiles.set(run, { isWaiting: true });
    this.show();
    profiles.set(run, await order("profile", { run }).then((profile) => ({ profile }), (error) => ({ error: error.message })));
    page.view.show();
  }
}
