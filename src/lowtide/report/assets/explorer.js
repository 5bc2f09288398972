// Ties one method's table, graph and plot to the layer that is chosen, and starts the page.

const SEARCHED = ["name", "op", "operator", "source", "type", "precision", "place"];

class Explorer {
  constructor(article) {
    const { layers, items, measures, memory, focus } = JSON.parse(article.querySelector("script").textContent);
    Object.assign(this, { layers, measures, memory, focus, root: { name: "Whole model", items } });
    for (const layer of layers) {
      const words = SEARCHED.map((key) => layer[key]).join(" ").toLowerCase();
      Object.assign(layer, { words, sources: layer.inputs.map((at) => layers[at]) });
    }
    this.link(this.root);

    const part = (name) => article.querySelector(`.${name}`);
    this.details = part("chosen");
    this.table = new LayerTable(part("layers"), this);
    this.views = [this.table, new LayerGraph(part("graph"), this), new MemoryPlot(part("memory"), this)];
    refill(part("glossary dl"), measures.flatMap((it) => [html("dt", {}, it.title), html("dd", {}, it.about)]));
    for (const button of article.querySelectorAll("[data-layer]")) {
      button.addEventListener("click", () => {
        this.choose(layers[button.dataset.layer]);
        part("explorer").scrollIntoView();
        bringFocus(this.table.markChosen());
      });
    }
  }

  // Gives each item its `parent` block, each block its `run`, and both their `layers`.
  link(block) {
    block.items = block.items.map((item) => (typeof item === "number" ? this.layers[item] : item));
    for (const item of block.items) {
      item.parent = block;
      for (const inner of item.blocks ?? []) {
        inner.run = item;
        this.link(inner);
      }
      if (item.blocks) item.layers = item.blocks.flatMap((inner) => inner.layers);
    }
    block.layers = block.items.flatMap((item) => item.layers ?? [item]);
  }

  choose(layer) {
    this.chosen = layer;
    const known = this.measures.filter((measure) => measure.key in layer);
    const fact = (measure) => html("div", {}, html("dt", {}, measure.title), html("dd", {}, written(measure, layer[measure.key])));
    const call = [layer.operator || layer.op, layer.source && `at ${layer.source}`, `→ ${layer.type}`].filter(Boolean);
    refill(this.details, [
      html("button", { class: "close", "aria-label": "Close", click: () => this.closeDetails() }, "✕"),
      html("p", {}, html("b", {}, layer.name), " ", html("span", { class: "about" }, call.join(" "))),
      html("dl", {}, known.map(fact)),
      layer.fallback && html("p", {}, html("strong", {}, "It falls back to the host: "), layer.fallback),
    ]);
    document.documentElement.style.scrollPaddingBottom = `${this.details.offsetHeight}px`;
    for (const view of this.views) view.show(layer);
  }

  closeDetails() {
    refill(this.details, []);
    this.table.markChosen()?.focus({ preventScroll: true }); // the button that had the focus is gone
  }
}

// A method is drawn when it is first shown.
function start() {
  const articles = [...document.querySelectorAll("article")], explorers = [];
  let shown = articles.findIndex((article) => !article.hidden);
  document.body.classList.add("scripted");
  const show = (at) => {
    articles.forEach((article, other) => (article.hidden = other !== at));
    explorers[at] ??= new Explorer(articles[at]);
    shown = at;
  };
  makeSwitch([...document.querySelectorAll("header button")], show, shown);
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input[type=search]")) return;
    event.preventDefault();
    explorers[shown].table.search.focus();
  });
}

start();
