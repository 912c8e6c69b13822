// Where answers come from: the server that sent the page or, in a report, the page itself.

const saved = JSON.parse(byId("saved").textContent);
const pause = (seconds) => new Promise((resolve) => setTimeout(resolve, 1000 * seconds));

class Refusal extends Error {}
class OldToken extends Error {}
const UNANSWERED = "The server is not answering. Unless the run has already carried this out, it never will; its log says which.";

// A report has no server to match patterns, so it knows only *, ** and {a,b}.
function matcher(pattern) {
  if (/[<>]/.test(pattern)) throw new Refusal("A report knows no <tags>; use *, ** and {a,b}, or trainer watch.");
  const parts = { "**.": "(.*\\.)?", ".**": "(\\..*)?", "**": ".*", "*": "[^.]*", "{": "(", "}": ")", ",": "|" };
  const source = pattern.replace(/\s/g, "").replace(/\*\*\.|\.\*\*|\*\*|\W/g, (part) => parts[part] ?? `\\${part}`);
  try {
    return new RegExp(`^(${source})(\\..*)?$`);
  } catch {
    throw new Refusal(`${pattern} has a brace without its partner`);
  }
}

function savedAnswer(question, { run, runs, pattern, one, other }) {
  if (question === "overview") {
    const statuses = Object.entries(saved.answers).filter(([name]) => runs.includes(name));
    return { folders: saved.folders, statuses: Object.fromEntries(statuses.map(([name, each]) => [name, each.status])) };
  }
  if (question === "difference") return saved.differences.find((each) => [one, other].every((name) => each.runs.includes(name))) ?? {};
  const answer = saved.answers[run][question];
  if (question !== "registry" || answer.error || !pattern.trim()) return answer;
  const form = matcher(pattern);
  const found = Object.entries(answer.values).filter(([path]) => form.test(path));
  if (!found.length) {
    const isLastName = Object.keys(answer.values).some((path) => path.endsWith(`.${pattern}`));
    throw new Refusal(`no saved value matches ${pattern}${isLastName ? `; did you mean **.${pattern}?` : ""}`);
  }
  return { ...answer, values: Object.fromEntries(found), count: found.length };
}

async function fetched(question, body) {
  const address = `api/${question}${location.search}`;
  const response = await fetch(address, { method: "POST", body: JSON.stringify(body), signal: AbortSignal.timeout(120000) });
  if (response.status === 403) throw new OldToken();
  return response.ok ? response.json() : { error: `The server failed (${response.status}); see its terminal.` };
}

// A busy run gives { waiting: true }, and the same question later gets its answer.
async function ask(question, body) {
  const answer = saved ? savedAnswer(question, body) : await fetched(question, body);
  if (answer.error) throw new Refusal(answer.error);
  return answer;
}

// The server carries out each id once, so asking again is safe. It withdraws a command that nobody has asked about for
// five seconds, and the page tries for longer than that. So a command that is shown as failed is not applied later.
async function order(question, body) {
  const id = crypto.randomUUID();
  let lastHeard = Date.now();
  while (true) {
    try {
      const answer = await ask(question, { id, ...body });
      if (!answer.waiting) return answer;
      lastHeard = Date.now();
    } catch (error) {
      if (error instanceof Refusal) throw error;
      if (Date.now() - lastHeard > 8000) throw new Refusal(UNANSWERED);
    }
    await pause(0.25);
  }
}
