// The three views. Each makes one SVG from a map and what is picked, so saving needs no more.
"use strict";

const ROW = 22, TOP = 34, FONT = "14px system-ui, sans-serif";
const BLUE = [0, 114, 178], ORANGE = [213, 94, 0];
const COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"];
const ALL = -1;
const MOST_LINES = 4000; // more are slow to paint, and the faintest cannot be seen among them

const FLOAT16 = Float32Array.from({ length: 65536 }, (_, bits) => {
  const exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024;
  return (bits >> 15 ? -1 : 1) * (exponent ? 1 + fraction : 2 * fraction) * 2 ** (exponent - 15);
});

// One head's matrix, as a list of rows. Several query heads may share a head of keys.
function matrixOf(array, layer, head, heads) {
  const [, stored, rows, columns] = array.shape, bytes = (array.bytes ??= atob(array.float16));
  const start = (layer * stored + Math.floor((head * stored) / heads)) * rows * columns;
  const values = new Float32Array(rows * columns);
  for (let i = 0, at = 2 * start; i < values.length; i++, at += 2)
    values[i] = FLOAT16[bytes.charCodeAt(at) | (bytes.charCodeAt(at + 1) << 8)];
  return Array.from({ length: rows }, (_, row) => values.subarray(row * columns, (row + 1) * columns));
}

function part(map, name, layer, head) {
  return matrixOf(map[name], layer, head, map.weights.shape[1]);
}

function add(parent, tag, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text; // never markup, whatever the token is
  parent?.append(element);
  return element;
}

function sheet(width, height) {
  const svg = add(null, "svg", { width, height, style: `font: ${FONT}`, fill: "#1c1c1c" });
  add(svg, "rect", { width, height, fill: "white" });
  return svg;
}

function label(svg, x, y, text, anchor = "start", more = {}) {
  return add(svg, "text", { x, y, "text-anchor": anchor, "dominant-baseline": "central", ...more }, text);
}

function widest(tokens) {
  const pen = document.createElement("canvas").getContext("2d");
  pen.font = FONT;
  return 16 + Math.max(60, ...tokens.map((token) => pen.measureText(token).width));
}

// A pixel for each number: blue for those over zero, and orange for those under it.
function picture(svg, rows, full, place) {
  const canvas = Object.assign(document.createElement("canvas"), { width: rows[0].length, height: rows.length });
  const pixels = new ImageData(canvas.width, canvas.height), data = pixels.data;
  let at = 0;
  for (const row of rows)
    for (const value of row) {
      const colour = value < 0 ? ORANGE : BLUE, depth = Math.abs(value) / full;
      for (const channel of colour) data[at++] = 255 - Math.min(depth, 1) * (255 - channel);
      data[at++] = 255;
    }
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  const look = { preserveAspectRatio: "none", style: "image-rendering: pixelated" };
  add(svg, "image", { href: canvas.toDataURL(), ...place, ...look });
  return add(svg, "rect", { ...place, fill: "#fff", "fill-opacity": 0, stroke: "#ccc" });
}

const middle = (row) => TOP + (row + 0.5) * ROW;
const largest = (rows) => Math.max(1e-9, ...rows.map((row) => Math.max(...row.map(Math.abs))));

function tokenColumn(svg, tokens, side, x, width, shadeOf) {
  tokens.forEach((token, row) => {
    const right = side === "query";
    const group = add(svg, "g", { [`data-${side}`]: row, cursor: "default" });
    const box = { x, y: TOP + row * ROW, width, height: ROW };
    add(group, "rect", { ...box, fill: COLOURS[0], "fill-opacity": 0.6 * shadeOf(row) });
    label(group, right ? x + width - 8 : x + 8, middle(row), token, right ? "end" : "start");
  });
}

function headView(map, { layer, head, query, key }) {
  const heads = head === ALL ? [...Array(map.weights.shape[1]).keys()] : [head];
  const left = widest(map.query_tokens), right = left + 260, wide = widest(map.key_tokens);
  const svg = sheet(right + wide + 70, TOP + ROW * Math.max(...map.weights.shape.slice(2)) + 8);
  label(svg, left - 8, TOP / 2, "looks", "end", { fill: "#5a5a5a" });
  label(svg, right + 8, TOP / 2, "at", "start", { fill: "#5a5a5a" });
  const where = `layer ${layer + 1}, ${head === ALL ? "all heads" : `head ${head + 1}`}`;
  label(svg, left + 130, TOP / 2, where, "middle", { "font-weight": "bold" });

  const lines = [], mean = new Float32Array(map.key_tokens.length);
  for (const own of heads)
    part(map, "weights", layer, own).forEach((row, from) => row.forEach((weight, to) => {
      if (from === query) mean[to] += weight / heads.length;
      if (weight >= 0.002 && (query ?? from) === from && (key ?? to) === to) lines.push({ own, from, to, weight });
    }));
  for (const { own, from, to, weight } of lines.sort((a, b) => b.weight - a.weight).slice(0, MOST_LINES))
    add(svg, "line", {
      x1: left, y1: middle(from), x2: right, y2: middle(to), "data-from": from, "data-to": to,
      stroke: COLOURS[head === ALL ? own % COLOURS.length : 0], "stroke-width": 2.5,
      "stroke-opacity": (weight / Math.sqrt(heads.length)).toFixed(3),
    });
  tokenColumn(svg, map.query_tokens, "query", 0, left, (row) => (row === query) / 2);
  tokenColumn(svg, map.key_tokens, "key", right, wide, (row) => (row === key ? 0.5 : mean[row]));
  if (query !== null) mean.forEach((weight, row) => label(svg, right + wide + 8, middle(row), weight.toFixed(3)));
  return svg;
}

function modelView(map, picked) {
  const [layers, heads] = map.weights.shape, size = Math.min(Math.max(820 / heads, 40), 150), left = 70;
  const svg = sheet(left + heads * (size + 6), TOP + layers * (size + 6));
  for (let head = 0; head < heads; head++)
    label(svg, left + head * (size + 6) + size / 2, TOP / 2, size > 60 ? `head ${head + 1}` : head + 1, "middle");
  for (let layer = 0; layer < layers; layer++) {
    const y = TOP + layer * (size + 6);
    label(svg, left - 8, y + size / 2, `layer ${layer + 1}`, "end");
    for (let head = 0; head < heads; head++) {
      const weights = part(map, "weights", layer, head).map((row) => row.map(Math.sqrt));
      const frame = picture(svg, weights, 1, { x: left + head * (size + 6), y, width: size, height: size });
      Object.assign(frame.dataset, { layer, head });
      frame.style.cursor = "pointer";
    }
  }
  markHead(svg, picked);
  return svg;
}

function markHead(svg, { layer, head }) {
  for (const frame of svg.querySelectorAll("[data-head]")) {
    const isPicked = +frame.dataset.layer === layer && +frame.dataset.head === head;
    frame.setAttribute("stroke", isPicked ? COLOURS[1] : "#ccc");
    frame.setAttribute("stroke-width", isPicked ? 3 : 1);
  }
}

function vectorsView(map, { layer, head, query }) {
  const [queries, keys, weights] = ["queries", "keys", "weights"].map((name) => part(map, name, layer, head));
  const q = queries[query], products = keys.map((k) => k.map((value, i) => value * q[i]));
  const left = widest(map.query_tokens), strip = 200, x = (column) => left + 10 + column * (strip + 14);
  const wide = widest(map.key_tokens);
  const svg = sheet(x(3) + 160 + wide, TOP + ROW * Math.max(queries.length, keys.length) + 8);
  const strips = { "query q": queries, "key k": keys, "q × k, number by number": products };
  Object.entries(strips).forEach(([title, rows], column) => {
    label(svg, x(column) + strip / 2, TOP / 2, title, "middle");
    picture(svg, rows, largest(rows), { x: x(column), y: TOP, width: strip, height: ROW * rows.length });
  });
  add(svg, "rect", { x: x(0), y: TOP + query * ROW, width: strip, height: ROW, fill: "none", stroke: "black", "stroke-width": 2 });
  label(svg, x(3) + 70, TOP / 2, "q · k / √d", "end");
  label(svg, x(3) + 145, TOP / 2, "weight", "end");
  products.forEach((terms, row) => {
    const score = terms.reduce((sum, term) => sum + term) / Math.sqrt(q.length);
    label(svg, x(3) + 70, middle(row), score.toFixed(2), "end", { class: "score" });
    label(svg, x(3) + 145, middle(row), weights[query][row].toFixed(3), "end", { class: "weight" });
  });
  tokenColumn(svg, map.query_tokens, "query", 0, left, (row) => (row === query) / 2);
  tokenColumn(svg, map.key_tokens, "key", x(3) + 155, wide, (row) => weights[query][row]);
  return svg;
}
