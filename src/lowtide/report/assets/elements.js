// Building elements. Names reach the page only as text nodes and attribute values, never as markup.

const SVG = "http://www.w3.org/2000/svg";

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child !== undefined) element.append(child);
  return element;
}

const html = (name, attributes = {}, ...children) => filled(document.createElement(name), attributes, children);
const svg = (name, attributes = {}, ...children) => filled(document.createElementNS(SVG, name), attributes, children);
const refill = (element, children) => (element.replaceChildren(), filled(element, {}, children));

// A long name may break after each of its dots.
const breakable = (name) => name.split(/(?<=\.)/).flatMap((part) => [part, html("wbr")]);

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const largest = (values) => values.reduce((a, b) => Math.max(a, +b || 0), 0);

// Where a key leads among `count` things, or undefined if it is not one that moves.
function moved(event, at, count) {
  const steps = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1, PageDown: 10, PageUp: -10 };
  const step = { ...steps, Home: -count, End: count }[event.key];
  if (step === undefined || event.altKey || event.ctrlKey || event.metaKey) return undefined;
  event.preventDefault();
  return clamp(at + step, 0, count - 1);
}

// Of many elements, only one is a stop for the Tab key.
function makeTabStop(element, elements) {
  for (const other of elements) other.tabIndex = other === element ? 0 : -1;
}

// Unlike scrollIntoView, this leaves the page itself where it is.
function reveal(element, pane, covered = 0) {
  const box = element.getBoundingClientRect(), frame = pane.getBoundingClientRect();
  if (box.top < frame.top + covered || box.bottom > frame.bottom) {
    pane.scrollTop += (box.top + box.bottom - frame.top - frame.bottom) / 2;
  }
  if (box.width < frame.width && (box.left < frame.left || box.right > frame.right)) {
    pane.scrollLeft += (box.left + box.right - frame.left - frame.right) / 2;
  }
}

// The page moves no further than it must.
function bringFocus(element) {
  element.focus({ preventScroll: true });
  element.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// Buttons of which one is pressed. `choose` gets its number, at once and on each change.
function makeSwitch(buttons, choose, first = 0) {
  const press = (at) => {
    buttons.forEach((button, other) => button.setAttribute("aria-pressed", other === at));
    choose(at);
  };
  buttons.forEach((button, at) => button.addEventListener("click", () => press(at)));
  press(first);
}
