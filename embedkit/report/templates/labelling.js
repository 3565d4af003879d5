"use strict";
const $ = (id) => document.getElementById(id);
const job = JSON.parse($("job").textContent);
const typed = job.classes[0].key === null;
const answers = remembered() ?? job.rows.map(() => null); // an index into the classes, for each row
let place = Math.max(answers.indexOf(null), 0);
let unsaved = answers.some((answer) => answer !== null);

// A browser may forbid storage to local files. The warning on leaving then guards the work.
function remembered() {
  try { return JSON.parse(localStorage.getItem(job.store)); } catch { return null; }
}

function remember() {
  try { localStorage.setItem(job.store, JSON.stringify(answers)); } catch { /* as above */ }
}

function make(tag, properties) {
  return Object.assign(document.createElement(tag), properties);
}

function answer(choice) {
  answers[place] = choice;
  unsaved = true;
  remember();
  go(choice === null ? place : place + 1);
}

function go(target) {
  place = Math.min(Math.max(target, 0), job.rows.length - 1);
  const row = job.rows[place];
  $("place").textContent = `Row ${place + 1} of ${job.rows.length}`;
  $("id").textContent = row.id;
  $("picture").hidden = !row.picture;
  if (row.picture) $("picture").src = row.picture;
  $("texts").hidden = Boolean(row.picture);
  $("texts").replaceChildren(...row.texts.map((text) => make("p", { className: "text", dir: "auto", textContent: text })));
  marks.forEach((mark, index) => { mark.className = index === place ? "here" : answers[index] === null ? "" : "done"; });
  buttons.forEach((button, index) => button.setAttribute("aria-pressed", answers[place] === index));
  const done = answers.filter((choice) => choice !== null).length;
  const state = unsaved ? ", not saved yet" : done ? `, saved as ${job.fileName} among your downloads` : "";
  $("status").textContent = `${done === answers.length ? "All " : ""}${done} labelled${state}`;
  $("search").value = "";
  narrow();
  $("search").focus();
}

// Shows the classes that hold the typed text. Returns the one that Enter takes: the same name, or else the first.
function narrow() {
  const wanted = $("search").value.trim().toLowerCase();
  const names = job.classes.map((item) => item.name.toLowerCase());
  const tests = [(name) => name === wanted, (name) => name.startsWith(wanted), (name) => name.includes(wanted)];
  const next = wanted ? tests.map((test) => names.findIndex(test)).find((index) => index >= 0) : undefined;
  buttons.forEach((button, index) => {
    button.hidden = !names[index].includes(wanted);
    button.classList.toggle("next", index === next);
  });
  return next;
}

function save() {
  const lines = job.rows.map((row, index) => row.cells.with(job.labelColumn, job.classes[answers[index]]?.cell ?? ""));
  const quoted = (cells) => cells.map((cell) => `"${cell.replaceAll('"', '""')}"`).join(",") + "\r\n";
  const file = new Blob(["\ufeff", ...[job.header, ...lines].map(quoted)], { type: "text/csv" });
  make("a", { href: URL.createObjectURL(file), download: job.fileName }).click();
  unsaved = false;
  go(place);
}

function action(event) {
  if (event.ctrlKey || event.metaKey || event.altKey) return event.key === "s" && !event.altKey && save;
  if ($("search").value) return event.key === "Enter" && narrow() !== undefined && (() => answer(narrow()));
  const choice = job.classes.findIndex((item) => item.key === event.key);
  if (choice >= 0) return () => event.repeat || answer(choice); // a key held down labels one row
  return { ArrowLeft: () => go(place - 1), ArrowRight: () => go(place + 1), Delete: () => answer(null) }[event.key]
    ?? (event.key === "Backspace" && !typed && (() => answer(null)));
}

const marks = job.rows.map((_, index) => make("button", { title: `Row ${index + 1}`, tabIndex: -1, onclick: () => go(index) }));
const buttons = job.classes.map((item, index) => {
  const button = make("button", { onclick: () => answer(index) });
  button.append(typed ? "" : make("kbd", { textContent: item.key }), item.name);
  return button;
});
$("strip").append(...marks);
$("classes").append(...buttons);
$("search").hidden = !typed;
$("search").oninput = narrow;
$("save").onclick = save;
addEventListener("keydown", (event) => {
  const act = action(event);
  if (act) { event.preventDefault(); act(); }
});
addEventListener("beforeunload", (event) => { if (unsaved) event.preventDefault(); });
go(place);
