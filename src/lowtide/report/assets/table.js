// The table of layers. It shows a page of rows at a time, so that it is as quick for any model.

const PAGE_ROWS = 100;
const MANY_REPEATS = 4; // of the average layer, from which the table starts with them together
const POSITION = { key: "number", title: "#", unit: "count", combined: "least", about: "The order of the run." };
const NAME = { key: "name", title: "Layer", unit: "name", about: "The module, the operation and its result." };
const GROUPINGS = {
  layer: (layer) => layer.number,
  family: (layer) => `${layer.family} ${layer.op} ${layer.source}`,
  op: (layer) => layer.op,
};

class LayerTable {
  constructor(section, explorer) {
    this.explorer = explorer;
    for (const part of ["search", "grouping", "pane", "count", "pager", "previous", "next"]) {
      this[part] = section.querySelector(`.${part}`);
    }
    this.body = section.querySelector("tbody");
    const varies = (key) => new Set(explorer.layers.map((it) => it[key]).filter((it) => it !== "input")).size > 1;
    this.columns = explorer.measures.filter((it) => it.is_column && (it.key !== "place" || varies("place")));
    this.headings = new Map([POSITION, NAME, ...this.columns].map((measure) => [measure, this.heading(measure)]));
    refill(section.querySelector("thead tr"), [...this.headings.values()]);
    const { length } = explorer.layers, families = new Set(explorer.layers.map(GROUPINGS.family)).size;
    this.grouping.value = length > PAGE_ROWS && length >= MANY_REPEATS * families ? "family" : "layer";

    this.search.addEventListener("input", () => this.update());
    this.grouping.addEventListener("change", () => this.update());
    this.previous.addEventListener("click", () => this.showPage(this.page - 1));
    this.next.addEventListener("click", () => this.showPage(this.page + 1));
    this.search.addEventListener("keydown", (event) => {
      if (["Enter", "ArrowDown"].includes(event.key) && this.rows.length) event.preventDefault(), this.choose(0);
    });
    this.body.addEventListener("keydown", (event) => this.onKey(event));
    this.sortBy(this.columns.find((it) => it.key === explorer.focus && it.unit !== "name") ?? POSITION);
  }

  heading(measure) {
    const button = html("button", { title: measure.about, click: () => this.sortBy(measure) }, measure.title);
    return html("th", { scope: "col", class: measure.unit === "name" ? undefined : "number" }, button);
  }

  // The first press puts the worst first.
  sortBy(measure) {
    const ascends = measure.unit === "name" || measure.combined === "least";
    this.direction = measure === this.order ? -this.direction : ascends ? 1 : -1;
    this.order = measure;
    for (const other of this.headings.values()) other.removeAttribute("aria-sort");
    const heading = this.headings.get(measure);
    heading.setAttribute("aria-sort", this.direction > 0 ? "ascending" : "descending");
    this.update();
    const frameEnd = this.pane.getBoundingClientRect().left + this.pane.clientWidth;
    this.pane.scrollLeft += Math.max(heading.getBoundingClientRect().right - frameEnd, 0); // in a narrow window
  }

  update() {
    const words = this.search.value.toLowerCase().split(/\s+/);
    const found = this.explorer.layers.filter((layer) => words.every((word) => layer.words.includes(word)));
    this.found = found.length;
    this.rows = [...Map.groupBy(found, GROUPINGS[this.grouping.value]).values()].map((layers) => this.rowOf(layers));
    const { key, unit } = this.order, collator = new Intl.Collator("en", { numeric: true });
    const compare = unit === "name" ? collator.compare : (a, b) => a - b;
    const isMissing = (row) => row[key] === undefined;
    this.rows.sort((a, b) => isMissing(a) - isMissing(b) || this.direction * compare(a[key], b[key]) || 0);
    this.most = new Map(this.columns.map((it) => [it, largest(this.rows.map((row) => row[it.key]))]));
    this.showPage(0);
  }

  rowOf(layers) {
    const [first] = layers, isByOperation = this.grouping.value === "op";
    const row = { layers, number: first.number, name: first.name, remark: `${first.op} → ${first.type}` };
    if (isByOperation || layers.length > 1) {
      row.name = isByOperation ? first.op : first.family;
      row.remark = counted(layers.length, "layer") + (isByOperation ? "" : `: ${first.op}`);
    }
    for (const measure of this.columns) row[measure.key] = combined(measure, layers);
    return row;
  }

  showPage(page) {
    const start = page * PAGE_ROWS, shown = this.rows.slice(start, start + PAGE_ROWS), all = this.explorer.layers.length;
    this.page = page;
    refill(this.body, shown.map((row, at) => this.draw(row, start + at)));
    this.pane.scrollTop = 0;
    const pressed = [this.previous, this.next].find((button) => button === document.activeElement);
    this.previous.disabled = page === 0;
    this.next.disabled = start + PAGE_ROWS >= this.rows.length;
    this.pager.hidden = this.rows.length <= PAGE_ROWS;
    const layers = this.found === all ? counted(all, "layer") : `${whole(this.found)} of ${counted(all, "layer")}`;
    const range = `; rows ${whole(start + 1)} to ${whole(start + shown.length)} of ${whole(this.rows.length)}`;
    this.count.textContent = layers + (this.pager.hidden ? "" : range);
    this.markChosen();
    if (pressed?.disabled) (pressed === this.next ? this.previous : this.next).focus(); // or the focus would be lost
  }

  draw(row, at) {
    const cells = this.columns.map((measure) => {
      const value = row[measure.key], text = written(measure, value);
      if (measure.unit === "name") return html("td", {}, html("span", { class: "tag", "data-value": value }, text));
      const share = 100 * heat(measure, value, this.most.get(measure));
      return html("td", { class: value ? "number" : "number nothing", style: `--share:${share.toFixed(1)}%` }, text);
    });
    const name = html("th", { scope: "row" }, html("b", {}, breakable(row.name)), html("small", {}, row.remark));
    const number = html("td", { class: "number nothing" }, String(row.number));
    return html("tr", { click: () => this.choose(at) }, number, name, cells);
  }

  choose(at) {
    this.explorer.choose(leader(this.order, this.rows[at].layers));
    bringFocus(this.markChosen());
  }

  onKey(event) {
    const at = this.page * PAGE_ROWS + event.target.sectionRowIndex;
    const to = event.key === "Enter" ? at : moved(event, at, this.rows.length);
    if (to !== undefined) this.choose(to);
  }

  markChosen() {
    const at = this.rows.findIndex((row) => row.layers.includes(this.explorer.chosen));
    const row = this.body.rows[at - this.page * PAGE_ROWS];
    this.body.querySelector("[aria-current]")?.removeAttribute("aria-current");
    row?.setAttribute("aria-current", "true");
    makeTabStop(row ?? this.body.rows[0], this.body.rows);
    return row;
  }

  show(layer) {
    const at = this.rows.findIndex((row) => row.layers.includes(layer));
    if (at < 0) {
      this.search.value = "";
      this.update();
      return this.show(layer);
    }
    if (Math.floor(at / PAGE_ROWS) !== this.page) this.showPage(Math.floor(at / PAGE_ROWS));
    reveal(this.markChosen(), this.pane, this.headings.get(NAME).offsetHeight);
  }
}
