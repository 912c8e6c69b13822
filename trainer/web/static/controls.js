// The buttons that pause, save and stop a run. A command belongs to the run that it was given for.

const COMMANDS = {
  pause: { label: "Pause", waiting: "Pausing…", done: ({ step }) => `paused at step ${shown(step)}` },
  continue: { label: "Continue", waiting: "Continuing…", done: ({ step }) => `continuing from step ${shown(step)}` },
  save: { label: "Save", waiting: "Saving…", done: ({ file }) => `saved ${file}` },
  stop: { label: "Stop", waiting: "Stopping…", done: ({ step }) => `stopped at step ${shown(step)}` },
};

class Controls {
  waiting = new Map(); // by run, the commands that it has not answered yet

  constructor(page) {
    this.page = page;
  }

  show() {
    const { current: run, state, statuses } = this.page;
    const waiting = this.waiting.get(run) ?? [];
    const toggle = ["pause", "continue"].find((each) => waiting.includes(each)) ?? (statuses[run]?.paused ? "continue" : "pause");
    const names = this.page.find(run)?.kind === "run" ? [toggle, "save", "stop"] : ["stop"];
    byId("controls").hidden = !["running", "paused", "busy"].includes(state);
    refill(byId("controls"), [run, names, waiting], () => names.map((name, place) => {
      const isWaiting = waiting.includes(name);
      const onclick = (event) => {
        if (event.detail > 1 || isWaiting) return; // A double click is one command.
        if (name === "stop") this.confirmStop(run);
        else this.give(run, name);
      };
      const properties = { "aria-disabled": isWaiting, "data-id": String(place), className: name === "stop" ? "danger" : "" };
      return button(COMMANDS[name][isWaiting ? "waiting" : "label"], onclick, properties);
    }));
  }

  confirmStop(run) {
    const stop = () => {
      closeDialog();
      this.give(run, "stop");
    };
    showDialog(`Stop ${run}?`,
      element("p.quiet", {}, "It saves a checkpoint and its model first. You can go on later with ", element("code", {}, "--resume"), "."),
      element(".actions", {}, button("Keep training", closeDialog, { autofocus: true }), button("Stop training", stop, { className: "danger" })));
  }

  async give(run, command) {
    const note = () => this.waiting.set(run, toggled(this.waiting.get(run) ?? [], command));
    if (this.waiting.get(run)?.includes(command)) return;
    note();
    this.show();
    try {
      toast(`${run}: ${COMMANDS[command].done(await order("command", { run, command }))}.`);
    } catch (error) {
      toast(`${run}: ${error.message}`);
    }
    await this.page.poll();
    note();
    this.show();
  }
}
