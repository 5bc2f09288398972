// The graph. A run of repeated blocks is one box, and opening it shows one of its blocks alone.

const FOLD_ABOVE = 24; // layers
const LEAST_ZOOM = 0.8;
const MOST_CELLS = 64; // a longer run has several blocks to a cell of its strip
const MOST_NAMES = 8; // in the legend
const NAME_LENGTH = 28, PAD = 8;

// The end of a name says most. It is cut at a dot if it can be.
function clipped(name, length) {
  if (name.length <= length) return name;
  const end = name.slice(1 - length);
  return `…${end.slice(end.indexOf(".") + 1)}`;
}

class LayerGraph {
  constructor(section, explorer) {
    this.explorer = explorer;
    for (const part of ["colouring", "folding", "trail", "canvas", "legend"]) {
      this[part] = section.querySelector(`.${part}`);
    }
    refill(this.colouring, explorer.measures.map((measure) => html("option", { value: measure.key }, measure.title)));
    this.colouring.value = explorer.focus;
    const hasRuns = explorer.root.items.some((item) => item.blocks);
    this.folding.parentElement.hidden = !hasRuns;
    this.folding.checked = hasRuns && explorer.layers.length > FOLD_ABOVE;

    this.colouring.addEventListener("change", () => this.paint());
    this.folding.addEventListener("change", () => {
      this.open(explorer.root);
      if (explorer.chosen) this.show(explorer.chosen);
    });
    this.canvas.addEventListener("keydown", (event) => this.onKey(event));
    this.open(explorer.root);
  }

  get measure() {
    return this.explorer.measures.find((measure) => measure.key === this.colouring.value);
  }

  // The boxes of a block, and one for each layer outside it that it reads.
  boxesOf(block) {
    const boxes = [], homes = new Map();
    const add = (item, layers, kind) => {
      const box = { item, layers, kind, height: kind === "run" ? RUN_HEIGHT : BOX_HEIGHT, at: boxes.length };
      for (const layer of layers) homes.set(layer, box);
      boxes.push(box);
    };
    const inside = new Set(block.layers);
    for (const source of new Set(block.layers.flatMap((layer) => layer.sources))) {
      if (!inside.has(source)) add(source, [source], "outside");
    }
    for (const item of this.folding.checked ? block.items : this.explorer.layers) {
      add(item, item.layers ?? [item], item.blocks ? "run" : "layer");
    }
    for (const box of boxes) {
      const sources = box.kind === "outside" ? [] : box.layers.flatMap((layer) => layer.sources);
      box.sources = [...new Set(sources.map((layer) => homes.get(layer)))].filter((source) => source.at < box.at);
    }
    return boxes;
  }

  open(block) {
    this.block = block;
    this.boxes = this.boxesOf(block);
    const { edges, left, top, width, height } = layOut(this.boxes);
    this.elements = this.boxes.map((box) => this.draw(box));
    const style = `width:${width}px;min-width:${width * LEAST_ZOOM}px`;
    const frame = { viewBox: `${left} ${top} ${width} ${height}`, style, role: "group", "aria-label": "The graph" };
    refill(this.canvas, [svg("svg", frame, svg("path", { class: "edges", d: edges }), this.elements)]);
    makeTabStop(this.elements[0], this.elements);
    this.paint();
    this.canvas.scrollTo((this.canvas.scrollWidth * -left) / width - this.canvas.clientWidth / 2, 0);
  }

  draw(box) {
    const { item, kind, height } = box, frame = { width: BOX_WIDTH, height, rx: 7 };
    const prefix = `${this.block.name}.`, name = item.name.startsWith(prefix) ? item.name.slice(prefix.length) : item.name;
    const remark = kind === "run" ? counted(item.blocks.length, item.part) : item.op.slice(0, NAME_LENGTH / 2 + 2);
    box.face = svg("rect", { class: "face", ...frame });
    box.figure = svg("text", { x: BOX_WIDTH - PAD, y: 33, class: "value" });
    box.strip = kind === "run" ? svg("g", { class: "strip" }) : undefined;
    const place = `translate(${box.x - BOX_WIDTH / 2} ${box.y})`;
    return svg(
      "g",
      { class: kind, transform: place, role: "button", click: () => this.activate(box) },
      svg("title", {}, kind === "run" ? `${item.name}: ${remark} that are alike` : `${item.name}: ${item.op} → ${item.type}`),
      kind === "run" ? svg("rect", { class: "stack", x: 4, y: 4, ...frame }) : undefined,
      box.face,
      svg("text", { x: PAD, y: 17, class: "name" }, clipped(name, NAME_LENGTH)),
      svg("text", { x: PAD, y: 33 }, remark),
      box.figure,
      box.strip,
    );
  }

  paint() {
    const { measure } = this, own = this.boxes.filter((box) => box.kind !== "outside");
    const values = own.map((box) => combined(measure, box.layers));
    const colour = palette(measure, largest(values), this.explorer.layers);
    own.forEach((box, at) => {
      box.face.style.fill = colour(values[at]);
      box.figure.textContent = values[at] === undefined ? "" : written(measure, values[at]);
      if (box.strip) this.paintStrip(box, largest(values));
    });
    this.paintTrail();
    refill(this.legend, this.legendOf(values, colour));
  }

  // A run's blocks as at most MOST_CELLS cells, each in the colour of a run that had only such cells.
  cellsOf(run, most) {
    const { measure } = this, size = Math.ceil(run.blocks.length / MOST_CELLS);
    const groups = [...Map.groupBy(run.blocks, (_, at) => Math.floor(at / size)).values()];
    const values = groups.map((blocks) => combined(measure, blocks.flatMap((block) => block.layers)));
    const colour = palette(measure, measure.combined === "sum" ? most / groups.length : most, this.explorer.layers);
    return groups.map((blocks, at) => {
      const title = `${blocks[0].name}${blocks.length > 1 ? " and on" : ""}: ${written(measure, values[at])}`;
      return { blocks, title, colour: colour(values[at]) };
    });
  }

  paintStrip(box, most) {
    const cells = this.cellsOf(box.item, most), width = (BOX_WIDTH - 2 * PAD) / cells.length;
    const draw = ({ blocks, title, colour }, at) => {
      const click = (event) => (event.stopPropagation(), this.enter(blocks[0]));
      const place = { x: PAD + at * width, y: BOX_HEIGHT, width, height: RUN_HEIGHT - BOX_HEIGHT - PAD };
      return svg("rect", { ...place, style: `fill:${colour}`, click }, svg("title", {}, title));
    };
    refill(box.strip, cells.map(draw));
  }

  // The way back out of the open block, and across to the others of its run.
  paintTrail() {
    const { block } = this, steps = [];
    this.trail.hidden = !block.run;
    if (!block.run) return;
    for (let outer = block.run.parent; outer; outer = outer.run?.parent) {
      const target = outer;
      steps.unshift(html("button", { class: "link", click: () => this.leave(target) }, outer.name), " › ");
    }
    const options = block.run.blocks.map((it) => {
      const figure = written(this.measure, combined(this.measure, it.layers));
      return html("option", { selected: it === block ? "" : undefined }, `${it.name} (${figure})`);
    });
    const change = (event) => {
      this.open(block.run.blocks[event.target.selectedIndex]);
      this.trail.querySelector("select").focus();
    };
    refill(this.trail, [steps, html("select", { "aria-label": "Which of the repeated blocks", change }, options)]);
  }

  legendOf(values, colour) {
    const { measure } = this, swatch = (style) => html("span", { class: "swatch", style });
    if (measure.unit === "name") {
      const names = [...new Set(values)], more = names.length > MOST_NAMES ? "…" : undefined;
      return [names.slice(0, MOST_NAMES).map((name) => html("span", {}, swatch(`background:${colour(name)}`), name)), more];
    }
    const ends = measure.combined === "least" ? [CLEAN_DECIBELS, 0] : [0, largest(values)];
    const [cool, hot] = ends.map((end) => written(measure, end));
    const how = { sum: "its sum", least: "its least", most: "its largest" }[measure.combined];
    const remark = this.boxes.some((box) => box.strip) ? html("span", {}, `A stack of repeats shows ${how}, and opens on a click.`) : undefined;
    return [html("span", {}, cool, html("span", { class: "swatch ramp" }), hot), remark];
  }

  focusOn(element) {
    makeTabStop(element, this.elements);
    reveal(element, this.canvas);
    bringFocus(element);
  }

  elementOf(layer) {
    return this.elements[this.boxes.findIndex((box) => box.layers.includes(layer))];
  }

  enter(block) {
    this.open(block);
    this.focusOn(this.elementOf(leader(this.measure, block.layers)));
  }

  leave(block) {
    const [inner] = this.block.layers;
    this.open(block);
    this.focusOn(this.elementOf(inner));
  }

  // A run opens at the block that has most of the figure.
  activate({ item, kind }) {
    if (kind === "run") {
      const { measure } = this, hottest = leader(measure, item.blocks.map((block) => this.standIn(block)));
      return this.enter(hottest.block);
    }
    this.explorer.choose(item);
    this.focusOn(this.elementOf(item));
  }

  standIn(block) {
    const { measure } = this;
    return { ...leader(measure, block.layers), [measure.key]: combined(measure, block.layers), block };
  }

  onKey(event) {
    const at = this.elements.indexOf(event.target);
    if (at < 0) return;
    const to = moved(event, at, this.elements.length);
    if (to !== undefined) this.focusOn(this.elements[to]);
    else if (event.key === "Enter" || event.key === " ") event.preventDefault(), this.activate(this.boxes[at]);
    else if (event.key === "Escape" && this.block.run) this.leave(this.block.run.parent);
  }

  show(layer) {
    const block = this.folding.checked ? layer.parent : this.explorer.root;
    if (block !== this.block) this.open(block);
    const element = this.elementOf(layer);
    this.canvas.querySelector("[aria-current]")?.removeAttribute("aria-current");
    element.setAttribute("aria-current", "true");
    makeTabStop(element, this.elements);
    reveal(element, this.canvas);
  }
}
