// The figures of layers: how they are written, combined and coloured.

const CLEAN_DECIBELS = 40;
const HUES = 6;
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB"];
const FIXED_COLOURS = new Map([
  ["fallback", "var(--bad)"], ["host", "var(--doubtful)"], ["input", "var(--soft)"], ["mixed", "var(--soft)"],
  ["partitions", "var(--hue0)"],
]);

const whole = (count) => count.toLocaleString("en");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

const powerOf = (value, base, units) => Math.max(units.findLastIndex((_, power) => value >= base ** power), 0);

function scaled(value, base, units) {
  const power = powerOf(value, base, units);
  return `${(value / base ** power).toFixed(power ? 1 : 0)} ${units[power]}`.trim();
}

const FORMATS = {
  name: (value) => value,
  count: (value) => scaled(value, 1000, ["", "k", "M", "G"]),
  bytes: (value) => scaled(value, 1024, BYTE_UNITS),
  seconds: (value) => scaled(value * 1e9, 1000, ["ns", "µs", "ms", "s"]),
  decibels: (value) => (value >= 200 ? "exact" : `${value.toFixed(1)} dB`),
  share: (value) => `${(value * 100).toFixed(1)}%`,
};
const COMBINATIONS = { sum: (a, b) => a + b, least: Math.min, most: Math.max };

const written = (measure, value) => (value === undefined ? "–" : FORMATS[measure.unit](value));

// One figure for several layers. One fallback marks them all.
function combined(measure, layers) {
  const values = layers.map((layer) => layer[measure.key]).filter((value) => value !== undefined);
  if (!values.length) return undefined;
  if (measure.unit !== "name") return values.reduce((a, b) => COMBINATIONS[measure.combined](a, b));
  if (values.includes("fallback")) return "fallback";
  if (values.every((value) => value === values[0])) return values[0];
  return values.every((value) => value.startsWith("partition ")) ? "partitions" : "mixed";
}

// From 0 to 1, where 1 is the most that the reader should worry about.
function heat(measure, value, most) {
  if (value === undefined) return 0;
  return clamp(measure.combined === "least" ? 1 - value / CLEAN_DECIBELS : value / (most || 1), 0, 1);
}

// The layer that has the most heat, or else the first fallback, or else the first.
function leader(measure, layers) {
  const sign = measure.combined === "least" ? -1 : 1;
  const figure = (layer) => (layer[measure.key] === undefined ? -Infinity : sign * layer[measure.key]);
  const score = (layer) => (measure.unit === "name" ? +("fallback" in layer) : figure(layer));
  return layers.reduce((best, layer) => (score(layer) > score(best) ? layer : best));
}

// Gives each value of a measure its colour. A number's is strongest at `most`.
function palette(measure, most, layers) {
  if (measure.unit === "name") {
    const names = [...new Set(layers.map((layer) => layer[measure.key]))].filter((name) => !FIXED_COLOURS.has(name));
    const hues = new Map(names.map((name, at) => [name, `var(--hue${at % HUES})`]));
    return (value) => `color-mix(in oklab, ${FIXED_COLOURS.get(value) ?? hues.get(value)} 32%, var(--paper))`;
  }
  return (value) => `color-mix(in oklab, var(--hot) ${(100 * heat(measure, value, most)).toFixed(0)}%, var(--paper))`;
}
