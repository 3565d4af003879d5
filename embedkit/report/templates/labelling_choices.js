// The buttons of the classes, and the search that narrows them where there is no key for each.

class Choices {
  constructor(classes, choose) {
    this.buttons = new Map(classes.map(({ name, key, explanation }) => [name, make("button", { onclick: () => choose(name) },
      key === null ? "" : make("kbd", {}, key),
      make("bdi", {}, name),
      explanation && make("small", { dir: "auto" }, explanation))]));
    $("classes").append(...this.buttons.values());
    $("classes").classList.toggle("typed", classes[0].key === null);
    $("classes").classList.toggle("explained", classes.some((item) => item.explanation));
    this.updateCue = scrollCue($("classes"));
  }

  // Not `disabled`, which would swallow a click without a word.
  setReady(ready) {
    $("classes").ariaDisabled = String(!ready);
  }

  show(chosen) {
    for (const [name, button] of this.buttons) button.ariaPressed = String(name === chosen);
  }

  narrow(names, match) {
    const shown = new Set(names);
    for (const [name, button] of this.buttons) {
      button.hidden = !shown.has(name);
      button.classList.toggle("match", name === match);
    }
    this.reveal(match);
  }

  // Scrolls the list alone: `scrollIntoView` would move the page too.
  reveal(name) {
    const [list, button] = [$("classes"), this.buttons.get(name)];
    if (button) list.scrollTop = button.offsetTop - Math.max(list.clientHeight - button.offsetHeight, 0) / 2;
    this.updateCue();
  }
}

class Search {
  constructor(classes, choices, choose, onChange) {
    Object.assign(this, { choices, choose, onChange, field: $("search"), names: classes.map((item) => item.name) });
    this.enabled = classes[0].key === null;
    this.field.hidden = !this.enabled;
    this.field.oninput = () => { this.edited = true; this.find(); onChange(); };
    // Enter on a focused button takes that button, so no other may look like the one that it takes.
    $("classes").addEventListener("focusin", (event) => {
      const name = this.names.find((own) => choices.buttons.get(own) === event.target);
      if (this.match && name && event.target.matches(":focus-visible")) this.select(name);
    });
    this.reset();
  }

  get text() {
    return this.field.value.trim();
  }

  reset() {
    this.field.value = "";
    this.edited = false;
    this.find();
  }

  // The match is the class that Enter takes: the same name, or else the first that starts with the text or holds it.
  find() {
    const plain = (text) => text.normalize("NFKC").toLowerCase();
    const wanted = plain(this.text);
    this.found = this.names.filter((name) => plain(name).includes(wanted));
    const best = this.found.find((name) => plain(name) === wanted)
      ?? this.found.find((name) => plain(name).startsWith(wanted))
      ?? this.found[0];
    this.match = wanted ? best : undefined;
    this.choices.narrow(this.found, this.match);
  }

  select(name) {
    this.match = name;
    this.choices.narrow(this.found, name);
    this.onChange();
  }

  step(by) {
    const place = this.match === undefined ? 0 : this.found.indexOf(this.match) + by;
    this.field.focus();
    this.select(this.found.at(place % this.found.length));
  }

  // Handles a key that belongs to the search, and returns whether it did.
  takes(event) {
    if (!this.enabled || $("asking").hidden) return false;
    const inField = event.target === this.field;
    const act = {
      ArrowDown: event.target !== $("row") && (() => this.step(1)),
      ArrowUp: event.target !== $("row") && (() => this.step(-1)),
      Escape: () => { this.reset(); this.field.focus(); this.onChange(); },
      Enter: inField && (() => this.match && this.choose(this.match)),
      PageDown: inField && (() => $("row").scrollBy(0, 0.8 * $("row").clientHeight)),
      PageUp: inField && (() => $("row").scrollBy(0, -0.8 * $("row").clientHeight)),
    }[event.key];
    if (act) {
      event.preventDefault();
      act();
      return true;
    }
    // Erasing one letter too many must not erase the answer.
    const erases = event.key === "Backspace" || (event.key === "Delete" && this.edited);
    const types = erases || event.key === "Dead" || /^\S$/u.test(event.key);
    if (types) this.field.focus();
    return types || (inField && this.field.value !== "");
  }
}
