// The answers: how the browser keeps them, and the CSV file that they leave in.

// Local storage, which a browser may forbid to local files or find full. Items then last as long as the tab.
class Items {
  constructor(prefix) {
    this.prefix = prefix;
    this.values = new Map();
    this.unwritten = new Set();
    this.readable = true;
    this.refresh();
  }

  get durable() {
    return this.readable && this.unwritten.size === 0;
  }

  // Takes in what other tabs wrote. Items are never removed, so one that is missing was wiped, and is put back.
  refresh() {
    try {
      const stored = new Set(Object.keys(localStorage).filter((key) => key.startsWith(this.prefix)));
      for (const key of stored) {
        const name = key.slice(this.prefix.length);
        if (!this.unwritten.has(name)) this.values.set(name, localStorage.getItem(key));
      }
      for (const [name, value] of this.values) {
        if (this.unwritten.has(name) || !stored.has(this.prefix + name)) this.set(name, value);
      }
    } catch {
      this.readable = false;
    }
  }

  set(name, value) {
    this.values.set(name, value);
    try {
      localStorage.setItem(this.prefix + name, value);
      this.unwritten.delete(name);
    } catch {
      this.unwritten.add(name);
    }
  }
}

// Each answer is an item of its own, so tabs cannot overwrite each other's rows. It holds the class's name under
// the row's key, so it outlasts a change of the rows or of the classes' order. An empty name is no answer.
class Answers {
  constructor(job) {
    this.job = job;
    this.keys = job.rows.map((row) => row.cells[0]);
    this.classes = new Map(job.classes.map((item) => [item.name, item]));
    this.items = new Items(`embedkit ${JSON.stringify(job.header[job.labelColumn])} `);
    // Chromium gives all local files one storage, and two tasks may share their rows and their classes' names.
    this.scope = [location.pathname, job.question];
  }

  item(kind, key) {
    return JSON.stringify([kind, key, ...this.scope]);
  }

  read(kind, key) {
    return this.items.values.get(this.item(kind, key)) ?? "";
  }

  of(row) {
    const name = this.read("answer", this.keys[row]);
    return this.classes.has(name) ? name : "";
  }

  set(row, name) {
    this.items.set(this.item("answer", this.keys[row]), name);
  }

  all() {
    return this.keys.map((_, row) => this.of(row));
  }

  // The first row without an answer from `start` on, or the number of rows if there is none.
  nextOpen(start) {
    let row = start;
    while (row < this.keys.length && this.of(row)) row += 1;
    return row;
  }

  get changedSinceDownload() {
    return this.keys.some((key, row) => this.of(row) !== this.read("downloaded", key));
  }

  // Every answer that the browser holds for this column, from any page.
  held() {
    return [...this.items.values].flatMap(([item, name]) => {
      const [kind, key, path, question] = JSON.parse(item);
      return kind === "answer" && name ? [{ key, name, path, question, own: item === this.item(kind, key) }] : [];
    });
  }

  // Answers to this page's untouched rows, from the other file or question that has the most of them.
  fromElsewhere() {
    const rows = new Map(this.keys.map((key, row) => [key, row]));
    const usable = this.held().filter(({ key, name }) =>
      rows.has(key) && this.classes.has(name) && !this.items.values.has(this.item("answer", key)));
    const sources = Map.groupBy(usable, ({ path, question }) => `${path} ${question}`);
    const [most = []] = [...sources.values()].sort((first, second) => second.length - first.length);
    return most.map((answer) => ({ ...answer, row: rows.get(answer.key) }));
  }

  // Answers that were given in this file and never downloaded, but whose row or class it no longer has.
  leftOut() {
    const keys = new Set(this.keys);
    return this.held().filter(({ key, name, own }) =>
      own && !(keys.has(key) && this.classes.has(name)) && name !== this.read("downloaded", key));
  }

  download() {
    const { header, rows, labelColumn, fileName } = this.job;
    this.items.refresh();
    const names = this.all();
    const lines = rows.map(({ cells }, row) => cells.with(labelColumn, this.classes.get(names[row])?.cell ?? ""));
    const quoted = (cells) => cells.map((cell) => `"${String(cell ?? "").replaceAll('"', '""')}"`).join(",") + "\r\n";
    // The byte order mark tells Excel that the file is UTF-8.
    const file = new Blob(["\ufeff", ...[header, ...lines].map(quoted)], { type: "text/csv" });
    Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: fileName }).click();
    this.keys.forEach((key, row) => {
      if (names[row] !== this.read("downloaded", key)) this.items.set(this.item("downloaded", key), names[row]);
    });
  }
}
