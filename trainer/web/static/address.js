// All that the user has chosen stands in the address, after the #, so a reload and Back keep it.

const address = {
  onchange: () => {},

  get: (name) => new URLSearchParams(location.hash.slice(1)).get(name),
  all: (name) => new URLSearchParams(location.hash.slice(1)).getAll(name),

  number(name) {
    const value = parseFloat(this.get(name));
    return Number.isFinite(value) ? value : null;
  },

  // A value of null removes a choice. One that changes with each key or drag `replaces` the last entry of the history.
  choose(choices, { replaces = false } = {}) {
    const wanted = new URLSearchParams(location.hash.slice(1));
    for (const [name, value] of Object.entries(choices)) {
      wanted.delete(name);
      for (const each of [value].flat()) if (each !== null) wanted.append(name, each);
    }
    if (`#${wanted}` === location.hash) return;
    history[replaces ? "replaceState" : "pushState"](null, "", `#${wanted}`);
    this.onchange();
  },
};

addEventListener("hashchange", () => address.onchange());

const toggled = (values, value) => (values.includes(value) ? values.filter((each) => each !== value) : [...values, value]);
