// The hooks in the order in which they run, with their next firing and their cost.

class HooksView {
  constructor(page) {
    [this.page, this.nodes, this.seconds] = [page, [element(".stack")], 1];
  }

  async update() {
    const answer = await ask("hooks", { run: this.page.current });
    if (!answer.waiting) refill(this.nodes[0], answer, () => this.content(answer));
    return answer;
  }

  content({ hooks, train_seconds }) {
    if (!hooks.length) return card("Hooks", "The run has saved nothing about its hooks yet.");
    const spent = sum(hooks.map((each) => each.seconds ?? 0));
    const share = (seconds) => (100 * seconds) / (spent + train_seconds || 1);
    const meter = ({ seconds }) => isNumber(seconds) && [
      `${share(seconds).toFixed(1)}%`, element("span.meter", {}, element("span", { style: { width: `${share(seconds)}%` } })),
    ];
    const columns = [
      { title: "#", isNumber: true, cell: (hook) => element("span.quiet", {}, hooks.indexOf(hook) + 1) },
      { title: "hook", cell: (hook) => [keyText(hook.name), " ", element("span.quiet", {}, hook.type)] },
      hooks.some((hook) => hook.next) && { title: "next", cell: (hook) => hook.next },
      { title: "time", isNumber: true, cell: (hook) => duration(hook.seconds) },
      { title: "share of the run", isNumber: true, cell: meter },
      { title: "schedule", cell: (hook) => hook.schedule },
    ];
    const note = `In the order in which they run.${isNumber(train_seconds) ? ` They have taken ${duration(spent)}, and the training steps ${duration(train_seconds)}.` : ""}`;
    return card("Hooks", note, table("Hooks", present(columns), hooks));
  }
}
