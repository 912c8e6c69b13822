// The dialog for one step of a run: what `trainer explain` finds there, and a fork from it.

const explanations = new Map(); // promises, by run and step, so that a closed dialog loses no work

const shellWord = (text) => (/^[\w./-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

// Shows the page's one dialog, and returns its content. That is connected for as long as it is the one that is shown.
function showDialog(title, ...children) {
  const content = element(".stack", {}, element("h2", { id: "question" }, title), children);
  byId("tip").hidden = true;
  byId("dialog").replaceChildren(content);
  if (!byId("dialog").open) byId("dialog").showModal();
  content.querySelector("[autofocus]")?.focus();
  return content;
}

function closeDialog() {
  byId("dialog").close();
  byId("dialog").replaceChildren();
}

function stepDialog(page, run, step) {
  const findings = element(".stack", { role: "status" });
  const events = run.marks.filter((mark) => mark.step === step).map((mark) => element("p", {}, `${SIGNS[mark.kind]} ${mark.kind}: ${mark.text}`));
  const hasFailed = run.marks.some((mark) => mark.kind === "failure" && mark.step === step);
  const explained = hasFailed ? step + 1 : Math.max(1, step); // A failed run's last step is the one before the failure.
  const key = JSON.stringify([run.name, explained, run.marks.filter((mark) => mark.is_change), run.facts]);
  let forkAt = step;
  const explain = button("Explain this step", async () => {
    explain.disabled = true;
    fill(findings, quiet("Replaying the run up to this step…"));
    if (!explanations.has(key)) explanations.set(key, order("explain", { run: run.name, step: explained }));
    try {
      const { text, step: onset } = await explanations.get(key);
      forkAt = Number(text.match(/trainer fork .* --at (\d+)/)?.[1] ?? (onset ? onset - 1 : step));
      fill(findings, text.replace(/To go on from before it:\n.*/, `To go on from before it, fork at step ${shown(forkAt)}.`).split("\n\n").map((each) => element("p", {}, each)));
    } catch (error) {
      explanations.delete(key);
      explain.disabled = false;
      fill(findings, element("p.error", {}, error.message));
    }
  });
  const fork = button("Fork…", () => forkDialog(page, run, forkAt));
  const isSteerable = !saved && run.fork_settings;
  showDialog(`${run.title} at step ${shown(step)}`,
    events,
    isSteerable ? findings : howToGoBack(run, explained, step),
    element(".actions", {}, button("Close", closeDialog, { autofocus: true }), isSteerable && [explain, fork]));
  if (isSteerable && explanations.has(key)) explain.click();
}

function howToGoBack(run, explained, step) {
  if (run.fork_settings) {
    const commands = `trainer explain ${shellWord(run.name)} --at ${explained}\ntrainer fork ${shellWord(run.name)} --at ${step} --out DIR --set KEY=VALUE`;
    return [quiet("A report cannot run anything. With the run’s folder, these explain the step and fork from it:"), element("pre", {}, commands)];
  }
  const name = JSON.stringify(run.name);
  const calls = `print(trainer.explain(${name}, at=${explained}))\ntrainer.fit(resume=${name}, at=${step})`;
  return [quiet("This run was made in Python, so only its program can build it again. There, these explain the step and fork from it:"), element("pre", {}, calls)];
}

function forkDialog(page, run, step) {
  const field = (label, more) => element("input", { type: "text", inputMode: "decimal", "aria-label": label, autocomplete: "off", ...more });
  const at = field("Last shared step", { value: step });
  const fields = Object.entries(run.fork_settings).map(([key, value]) => [key, field(key, { placeholder: "unchanged" }), value]);
  const problem = element("p.error", { role: "alert" });
  const start = element("button.primary", {}, "Start the fork");
  const entry = (name, input) => element("label.entry", {}, name, input);
  const named = (key, value) => element("span", {}, keyText(key), value !== null && quiet(` ${value} in the config`));
  const cancel = button("Cancel", closeDialog, { autofocus: true });
  const showStarting = (isStarting) => {
    start.disabled = isStarting;
    start.textContent = isStarting ? "Starting…" : "Start the fork";
    cancel.textContent = isStarting ? "Close" : "Cancel"; // Once it starts, a fork is stopped like any run.
  };
  const form = element("form.stack", {},
    quiet("This starts a new run, which runs the config and the code that it names on the server’s machine. An empty field keeps the value that the run has at that step, which a hook or an edit may have changed."),
    element(".scroll", {}, entry("Last shared step", at), fields.map(([key, input, value]) => entry(named(key, value), input))),
    problem,
    element(".actions", {}, cancel, start));
  form.onsubmit = async (event) => {
    event.preventDefault();
    showStarting(true);
    problem.textContent = "";
    try {
      const typed = fields.filter(([, input]) => input.value.trim()).map(([key, input]) => [key, typedNumber(key, input.value)]);
      const answer = await order("fork", { run: run.name, step: typedNumber("The step", at.value), settings: Object.fromEntries(typed) });
      toast(`The fork ${answer.run} has begun.`);
      if (form.isConnected && byId("dialog").open) await page.openFork(answer.run, run.name);
    } catch (error) {
      if (form.isConnected && byId("dialog").open) problem.textContent = error.message;
      else toast(`The fork did not start: ${error.message}`);
      showStarting(false);
    }
  };
  showDialog(`Fork ${run.title}?`, form);
}

function typedNumber(name, typed) {
  const text = typed.trim().toLowerCase();
  if (text === "true" || text === "false") return text === "true";
  const value = Number(/^[1-9]\d{0,2}(,\d{3})+$/.test(text) ? text.replaceAll(",", "") : text);
  if (!text || !Number.isFinite(value)) throw new Refusal(`${name} should be a number such as 0.001 or 1e-3, and not “${typed}”.`);
  return value;
}
