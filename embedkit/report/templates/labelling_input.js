// Keys, clicks and taps: what they mean, and which of them were not meant.

const LOOK_MS = 200; // Nobody takes in a row and answers it in less.
const DOUBLE_CLICK_MS = 500; // The usual system setting.
const DOUBLE_CLICK_PIXELS = 30; // A finger does not land twice on the same pixel.

// Holds answers back until the row has been on the screen for long enough to be seen.
class Gate {
  constructor(onChange) {
    this.onChange = onChange;
    this.open = false;
    this.turn = 0;
  }

  async closeUntil(shown) {
    const turn = ++this.turn;
    this.onChange(this.open = false);
    await shown;
    setTimeout(() => { if (turn === this.turn) this.onChange(this.open = true); }, LOOK_MS);
  }
}

// Tells the second half of a double click or tap from a new one, even if the first half changed what lies under it.
// `event.detail` would not do: it goes on counting for as long as someone labels quickly with one button.
class Pointer {
  constructor() {
    this.touch = matchMedia("(pointer: coarse)").matches;
    this.repeated = false;
    this.first = null;
    addEventListener("pointerdown", (event) => { this.touch = event.pointerType !== "mouse"; }, true);
    addEventListener("click", (event) => this.notice(event), true);
  }

  notice(event) {
    const byKey = event.detail === 0;
    const near = this.first && Math.hypot(event.x - this.first.x, event.y - this.first.y) < DOUBLE_CLICK_PIXELS;
    this.repeated = !byKey && Boolean(near);
    if (byKey || near) return;
    this.first = event;
    setTimeout(() => { if (this.first === event) this.first = null; }, DOUBLE_CLICK_MS);
  }

  // Makes a click handler that acts once on a double click.
  once(act, otherwise = () => {}) {
    return (...values) => (this.repeated ? otherwise() : act(...values));
  }
}

// On layouts such as AZERTY, the digit keys give digits only with Shift.
function digitOf(event) {
  if (/^\d$/.test(event.key)) return event.key;
  return event.shiftKey ? undefined : /^Digit(\d)$/.exec(event.code)?.[1];
}

// On a layout without Latin letters, the key's position decides, as it does for the browser's own shortcuts.
function isSaveKey(event) {
  const named = /^[a-z]$/i.test(event.key) ? event.key.toLowerCase() === "s" : event.code === "KeyS";
  return named && (event.ctrlKey || event.metaKey) && !event.altKey;
}

// Calls `commands` for the page's keys. Enter and Space on a button are left to the button.
function listenToKeys(commands, search) {
  const moves = { ArrowLeft: commands.back, ArrowRight: commands.skip, Home: commands.first, End: commands.end };

  function commandFor(event) {
    if (isSaveKey(event)) return commands.download;
    if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing) return undefined;
    if (search.takes(event)) return undefined;
    if (event.key === "Delete" || event.key === "Backspace") return commands.clear;
    const digit = digitOf(event);
    return digit ? () => commands.digit(digit) : moves[event.key];
  }

  addEventListener("keydown", (event) => {
    // A key that is held down may move through the rows, but it answers, presses or downloads only once.
    if (event.repeat && event.key === "Enter") return event.preventDefault();
    const command = commandFor(event);
    if (!command) return;
    event.preventDefault();
    if (!event.repeat || event.key in moves) command();
  });
}
