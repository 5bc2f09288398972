// The plot of the memory that is in use while each layer runs.

const SCALE_STEPS = 4, TICKS = 4;

// The bytes at the `top` of an axis that reaches `peak`, and its `marks` from there down, as round numbers of one unit.
function axis(peak) {
  const power = powerOf(peak, 1024, BYTE_UNITS), unit = 1024 ** power;
  const least = Math.max(peak / SCALE_STEPS, 1) / unit, decade = 10 ** Math.floor(Math.log10(least));
  const step = [1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10].find((it) => it * decade >= least) * decade;
  const mark = (_, at) => `${whole(step * (SCALE_STEPS - at))} ${BYTE_UNITS[power]}`;
  return { top: step * SCALE_STEPS * unit, marks: Array.from({ length: SCALE_STEPS + 1 }, mark) };
}

class MemoryPlot {
  constructor(section, explorer) {
    this.explorer = explorer;
    for (const part of ["reading", "scale", "plot", "ticks", "about"]) this[part] = section.querySelector(`.${part}`);
    section.hidden = !explorer.memory.length;
    if (section.hidden) return;
    const buttons = explorer.memory.map((measure) => html("button", {}, measure.title));
    section.querySelector(".switch").hidden = buttons.length < 2;
    refill(section.querySelector(".switch"), buttons);
    makeSwitch(buttons, (at) => this.draw(explorer.memory[at]));

    const under = (event) => {
      const { left, width } = this.plot.getBoundingClientRect(), count = this.points.length;
      return clamp(Math.floor(((event.clientX - left) / width) * count), 0, count - 1);
    };
    this.plot.addEventListener("pointermove", (event) => this.point(under(event)));
    this.plot.addEventListener("pointerleave", () => this.show(explorer.chosen));
    this.plot.addEventListener("click", (event) => explorer.choose(this.points[under(event)]));
    this.plot.addEventListener("keydown", (event) => {
      const to = event.key === "Enter" ? this.at : moved(event, this.at, this.points.length);
      if (to !== undefined) explorer.choose(this.points[to]);
    });
  }

  draw(measure) {
    const { key } = measure;
    this.measure = measure;
    this.points = this.explorer.layers.filter((layer) => key in layer);
    this.peak = leader(measure, this.points);
    const count = this.points.length, { top, marks } = axis(this.peak[key]);
    const outline = this.points.map((layer, at) => `V${(1 - layer[key] / top).toFixed(4)}H${at + 1}`).join("");
    const area = svg("path", { d: `M0 1${outline}V1`, "vector-effect": "non-scaling-stroke" });
    this.cursor = html("div", { class: "cursor" });
    refill(this.plot, [svg("svg", { viewBox: `0 0 ${count} 1`, preserveAspectRatio: "none" }, area), this.cursor]);
    this.plot.setAttribute("aria-valuemax", count - 1);
    refill(this.scale, marks.map((mark) => html("span", {}, mark)));
    const ticks = Math.min(TICKS, count), named = (at) => this.points[Math.floor((at * count) / ticks)];
    refill(this.ticks, Array.from({ length: ticks }, (_, at) => html("span", {}, named(at).name)));
    this.about.textContent = measure.about;
    this.show(this.explorer.chosen);
  }

  point(at) {
    const layer = this.points[at], size = (it) => written(this.measure, it[this.measure.key]);
    const here = `${size(layer)} at ${layer.name} (${layer.op})`;
    this.at = at;
    this.cursor.style.left = `${(100 * (at + 0.5)) / this.points.length}%`;
    this.reading.textContent = layer === this.peak ? `The peak is ${here}.` : `${here}. The peak is ${size(this.peak)}.`;
    this.plot.setAttribute("aria-valuenow", at);
    this.plot.setAttribute("aria-valuetext", here);
  }

  // A layer that is fused into another has no point of its own.
  show(layer) {
    if (this.points) this.point(this.points.indexOf(this.points.includes(layer) ? layer : this.peak));
  }
}
