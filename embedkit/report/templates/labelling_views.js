// The parts of the page that only display. Text goes in as text, never as markup.

const $ = (id) => document.getElementById(id);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// A screen reader announces a live region whenever it is written to, even with the same words.
function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Says that a box has more below, as phones show no scroll bar. Returns a function to call when its content changes.
function scrollCue(box) {
  const cue = make("div", { className: "more", ariaHidden: "true" }, "Scroll for more ↓");
  const update = () => { cue.hidden = box.scrollHeight - box.scrollTop - box.clientHeight < 8; };
  box.after(cue);
  box.addEventListener("scroll", update);
  new ResizeObserver(update).observe(box);
  return update;
}

class RowView {
  constructor(textNames) {
    this.textNames = textNames;
    this.updateCue = scrollCue($("row"));
  }

  // Returns a promise that settles once the row can be seen.
  show({ picture, texts }) {
    const image = picture && make("img", { src: picture, alt: "The picture to label", draggable: false });
    const sections = texts.map((text, part) => make("section", {},
      texts.length > 1 ? make("h3", { className: "quiet" }, this.textNames[part]) : "",
      make("p", { className: "text", dir: "auto", textContent: text })));
    $("row").replaceChildren(...(image ? [image] : sections));
    $("row").scrollTop = 0;
    this.updateCue();
    return Promise.allSettled([image && image.decode()]);
  }
}

class Strip {
  constructor(size, go) {
    this.marks = Array.from({ length: size }, (_, row) => make("span", { title: `Row ${row + 1}`, onclick: () => go(row) }));
    $("strip").append(...this.marks);
  }

  show(names, place) {
    this.marks.forEach((mark, row) => { mark.className = row === place ? "here" : names[row] ? "done" : ""; });
  }
}

class EndScreen {
  constructor(go) {
    this.go = go;
    this.listed = null;
  }

  show(names) {
    const open = names.flatMap((name, row) => (name ? [] : [row]));
    if (String(open) === this.listed) return; // New buttons would drop the focus, or a click that has begun.
    this.listed = String(open);
    write($("end-title"), open.length ? `${counted(open.length, "row")} without an answer` : "Every row has an answer");
    $("skipped-help").hidden = !open.length;
    $("skipped").replaceChildren(...open.map((row) => make("button", { onclick: () => this.go(row) }, `Row ${row + 1}`)));
  }
}

// A page is not told whether a download was accepted, so the status never says that the file exists.
function showStatus(answers, fileName) {
  const names = answers.all();
  const done = names.filter(Boolean).length;
  const state = answers.changedSinceDownload ? " Not downloaded yet." : done ? ` Check your downloads for ${fileName}.` : "";
  write($("status"), `${done} of ${names.length} labelled.${state}`);
  $("no-storage").hidden = answers.items.durable;
}

// Tells of answers in the browser that this page does not count, and offers those that it could.
class EarlierAnswers {
  constructor(answers) {
    this.answers = answers;
    this.dismissed = false;
    $("earlier-hide").onclick = () => { this.dismissed = $("earlier").hidden = true; };
  }

  show() {
    this.offered = this.answers.fromElsewhere();
    const text = this.offered.length ? this.offer() : this.warning(this.answers.leftOut().length);
    write($("earlier-text"), text);
    $("earlier").hidden = this.dismissed || !text;
    $("earlier-use").hidden = !this.offered.length;
  }

  offer() {
    const [{ path, question }] = this.offered;
    let file = path.split("/").slice(-2).join("/");
    try { file = decodeURIComponent(file); } catch { /* A name that is not UTF-8 stays as it is in the address. */ }
    return `This browser holds ${counted(this.offered.length, "answer")} for these rows, given in ${file} to “${question}”`;
  }

  warning(count) {
    if (!count) return "";
    return `This browser also holds ${counted(count, "answer")} for rows or classes that this page lacks. `
      + "To download those, run annotate again with its earlier options.";
  }
}
