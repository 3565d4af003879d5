// Joins the parts, and decides which row is shown. The place after the last row is the end screen.

class Labelling {
  constructor(job) {
    this.job = job;
    this.size = job.rows.length;
    this.answers = new Answers(job);
    this.trail = []; // The places that Back returns to, as answering passes over rows that have an answer.
    this.touched = false;

    const jump = (place) => this.jump(place);
    const answer = (name) => this.answer(name);
    this.pointer = new Pointer();
    this.row = new RowView(job.textNames);
    this.strip = new Strip(this.size, jump);
    this.end = new EndScreen(this.pointer.once(jump));
    this.earlier = new EarlierAnswers(this.answers);
    this.choices = new Choices(job.classes, this.pointer.once(answer, () => this.refuse()));
    this.search = new Search(job.classes, this.choices, answer, () => this.showNote());
    this.gate = new Gate((open) => this.choices.setReady(open));
    this.listen();
    this.go(this.answers.nextOpen(0));
  }

  listen() {
    const commands = {
      back: () => this.back(),
      skip: () => this.skip(),
      clear: () => this.clear(),
      first: () => this.jump(0),
      end: () => this.jump(this.size),
      download: () => this.download(),
      digit: (digit) => this.answer(this.job.classes.find((item) => item.key === digit)?.name),
    };
    listenToKeys(commands, this.search);
    $("back").onclick = commands.back;
    $("skip").onclick = commands.skip;
    $("clear").onclick = this.pointer.once(commands.clear);
    $("download").onclick = $("end-download").onclick = this.pointer.once(commands.download);
    $("earlier-use").onclick = this.pointer.once(() => this.useEarlier());
    for (const type of ["storage", "focus", "pageshow"]) addEventListener(type, () => this.merge());
    addEventListener("beforeunload", (event) => {
      // A private window forgets its storage, and without storage a refused download would lose everything.
      const atRisk = this.answers.changedSinceDownload || !this.answers.items.durable;
      if (this.touched && atRisk) event.preventDefault();
    });
  }

  get atEnd() {
    return this.place === this.size;
  }

  get chosen() {
    return this.atEnd ? "" : this.answers.of(this.place);
  }

  answer(name) {
    if (!name || this.atEnd) return;
    if (this.merge() || !this.gate.open) return this.refuse();
    this.record(this.place, name);
    this.advance(this.answers.nextOpen(this.place + 1), `Row ${this.place + 1} was labelled “${name}”.`);
  }

  refuse() {
    this.showNote("Too quick: this row has no new answer.");
  }

  clear() {
    if (!this.chosen || !this.gate.open) return;
    this.news = `The answer “${this.chosen}” was cleared.`;
    this.record(this.place, "");
    this.show();
    this.focus();
  }

  record(row, name) {
    this.answers.set(row, name);
    this.touched = true;
  }

  useEarlier() {
    for (const { row, name } of this.earlier.offered) this.record(row, name);
    this.jump(this.answers.nextOpen(0));
  }

  download() {
    this.merge();
    this.answers.download();
    this.show();
  }

  // Takes in other tabs' answers. If one is for the open row on show, moves on and returns true.
  merge() {
    const wasOpen = !this.chosen;
    this.answers.items.refresh();
    const overtaken = wasOpen && Boolean(this.chosen);
    if (overtaken) this.advance(this.answers.nextOpen(this.place), `Row ${this.place + 1} was labelled in another tab.`);
    else this.show();
    return overtaken;
  }

  skip() {
    if (!this.atEnd) this.advance(this.chosen ? this.place + 1 : this.answers.nextOpen(this.place + 1));
  }

  back() {
    if (this.trail.length || this.place > 0) this.go(this.trail.pop() ?? this.place - 1);
  }

  advance(place, news) {
    this.trail.push(this.place);
    this.go(place, news);
  }

  jump(place) {
    this.trail = [];
    this.go(place);
  }

  go(place, news = "") {
    this.place = place;
    this.news = news;
    $("asking").hidden = this.atEnd;
    $("end").hidden = !this.atEnd;
    this.search.reset();
    this.show();
    this.choices.reveal(this.chosen);
    if (!this.atEnd) this.gate.closeUntil(this.row.show(this.job.rows[place]));
    this.focus();
  }

  // The focus never stays on a class, where a later Enter or Space would give the same answer again.
  focus() {
    if (document.activeElement.matches("nav :enabled:focus-visible")) return;
    const typing = this.search.enabled && !this.pointer.touch; // A phone's keyboard would cover the row.
    $(this.atEnd ? "end" : typing ? "search" : "row").focus({ preventScroll: true });
  }

  show() {
    const names = this.answers.all();
    write($("place"), this.atEnd ? "End of the rows" : `Row ${this.place + 1} of ${this.size}`);
    write($("skip-name"), this.chosen ? "Next" : "Skip");
    $("back").disabled = this.place === 0 && !this.trail.length;
    $("skip").disabled = this.atEnd;
    $("clear").disabled = !this.chosen;
    this.strip.show(names, this.place);
    this.choices.show(this.chosen);
    if (this.atEnd) this.end.show(names);
    this.earlier.show();
    this.showNote();
    showStatus(this.answers, this.job.fileName);
  }

  showNote(warning = "") {
    const { text, match } = this.search;
    const problem = warning || (text && !match ? `Nothing matches “${text}”.` : "");
    const state = match ? `Enter chooses “${match}”.` : this.chosen ? `This row's answer is “${this.chosen}”.` : this.news;
    write($("note"), problem || state || "Skip a row if you are unsure.");
    $("note").classList.toggle("warning", Boolean(problem));
  }
}

new Labelling(JSON.parse($("job").textContent));
