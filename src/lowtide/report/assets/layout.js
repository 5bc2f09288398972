// Places a graph's boxes in rows, from the top down. An edge that skips rows follows a lane beside their boxes.

const BOX_WIDTH = 200, BOX_HEIGHT = 42, RUN_HEIGHT = 64;
const LANE_WIDTH = 2, GAP = 10, ROW_GAP = 20;
const LANE_WEIGHT = 0.01; // lanes give way to boxes
const CENTRING = 0.75; // a chain of boxes that is far to one side comes back by this factor in each row

function assignRows(boxes) {
  for (const box of boxes) {
    box.row = largest(box.sources.map((source) => source.row + 1));
    for (const source of box.sources) source.readers.push(box);
  }
  // A box that is read much later moves down to its first reader, unless that lengthens more edges than it shortens.
  for (const box of boxes.toReversed()) {
    if (box.readers.length && box.sources.length < 2) {
      box.row = box.readers.reduce((row, reader) => Math.min(row, reader.row), Infinity) - 1;
    }
  }
}

// Puts the cells of a row side by side, each as near as it can be to where it is `wanted`.
function spread(cells) {
  const clusters = [];
  let offset = 0;
  for (const cell of cells.sort((a, b) => a.wanted - b.wanted)) {
    cell.x = offset + cell.width / 2;
    offset += cell.width + GAP;
    let cluster = { cells: [cell], weight: cell.weight, shift: cell.wanted - cell.x };
    while (clusters.length && clusters.at(-1).shift > cluster.shift) {
      const left = clusters.pop(), weight = left.weight + cluster.weight;
      const shift = (left.shift * left.weight + cluster.shift * cluster.weight) / weight;
      cluster = { cells: [...left.cells, ...cluster.cells], weight, shift };
    }
    clusters.push(cluster);
  }
  for (const { cells, shift } of clusters) for (const cell of cells) cell.x += shift;
}

// Each box has a `height` and its `sources`, which come before it. It gets the `x` of its middle and the `y` of its top.
function layOut(boxes) {
  for (const box of boxes) Object.assign(box, { readers: [], width: BOX_WIDTH, weight: 1 });
  assignRows(boxes);
  const rows = Map.groupBy(boxes, (box) => box.row), paths = [];
  const ends = new Map(); // for each box that is still to be read, where its edge has come to
  let y = 0, left = 0, right = 0;
  for (const [row, own] of [...rows].sort(([a], [b]) => a - b)) {
    for (const box of own) {
      const above = box.sources.filter((source) => source.row === row - 1);
      const xs = (above.length ? above : box.sources).map((source) => ends.get(source).x);
      const below = xs.reduce((a, b) => a + b, 0) / (xs.length || 1);
      box.wanted = Math.abs(below) > BOX_WIDTH * CENTRING ? below * CENTRING : below;
    }
    const lanes = [...ends]
      .filter(([source]) => source.lastRow > row)
      .map(([source, { x }]) => ({ source, wanted: x, width: LANE_WIDTH, weight: LANE_WEIGHT }));
    spread([...own, ...lanes]);
    const top = y, bottom = top + largest(own.map((box) => box.height));
    const curve = (from, x) => `M${from.x} ${from.y}V${top - ROW_GAP}C${from.x} ${top} ${x} ${top - ROW_GAP} ${x} ${top}`;
    for (const box of own) for (const source of box.sources) paths.push(curve(ends.get(source), box.x));
    for (const lane of lanes) paths.push(curve(ends.get(lane.source), lane.x));
    ends.clear();
    for (const lane of lanes) ends.set(lane.source, { x: lane.x, y: top });
    for (const box of own) {
      Object.assign(box, { y: top, lastRow: largest(box.readers.map((reader) => reader.row)) });
      ends.set(box, { x: box.x, y: top + box.height });
    }
    for (const cell of [...own, ...lanes]) {
      left = Math.min(left, cell.x - cell.width / 2);
      right = Math.max(right, cell.x + cell.width / 2);
    }
    y = bottom + ROW_GAP;
  }
  return { edges: paths.join(""), left: left - GAP, top: -GAP, width: right - left + 2 * GAP, height: y };
}
