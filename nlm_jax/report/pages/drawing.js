// What the attention viewer and the explorer share: their numbers, their SVG, and their address.
"use strict";

const element = (id) => document.getElementById(id);
const DATA = JSON.parse(element("data").textContent), stage = element("stage");
const ROW = 22, TOP = 34, FONT = "14px system-ui, sans-serif";
const BLUE = [0, 114, 178], ORANGE = [213, 94, 0], GREY = [90, 90, 90];
// Each role has one colour, for the numbers over zero. Those under it are grey.
const ROLES = { queries: [176, 70, 140], keys: [214, 138, 0], values: [0, 140, 102] };
const css = (colour) => `rgb(${colour})`;
const range = (count) => [...Array(count).keys()];
const counted = (count) => range(count).map((index) => [index + 1, index]);
const within = (value, count) => Math.min(Math.max(value, 0), count - 1);
const middle = (row) => TOP + (row + 0.5) * ROW;

const FLOAT16 = Float32Array.from({ length: 65536 }, (_, bits) => {
  const exponent = (bits >> 10) & 31, fraction = (bits & 1023) / 1024;
  return (bits >> 15 ? -1 : 1) * (exponent ? 1 + fraction : 2 * fraction) * 2 ** (exponent - 15);
});

// One head's matrix, as a list of rows. Several query heads may share a head of keys.
function matrixOf(array, layer = 0, head = 0, heads = 1) {
  const [, stored, rows, columns] = array.shape, bytes = (array.bytes ??= atob(array.float16));
  const start = (layer * stored + Math.floor((head * stored) / heads)) * rows * columns;
  const values = new Float32Array(rows * columns);
  for (let i = 0, at = 2 * start; i < values.length; i++, at += 2)
    values[i] = array.scale * FLOAT16[bytes.charCodeAt(at) | (bytes.charCodeAt(at + 1) << 8)];
  return range(rows).map((row) => values.subarray(row * columns, (row + 1) * columns));
}

function largest(rows) {
  let most = 1e-9;
  for (const row of rows) for (const value of row) most = Math.max(most, Math.abs(value));
  return most;
}

function add(parent, tag, attributes, text) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== undefined) element.textContent = text; // never markup, whatever the token is
  parent?.append(element);
  return element;
}

function sheet(width, height) {
  const svg = add(null, "svg", { width, height, viewBox: `0 0 ${width} ${height}`, fill: "#1c1c1c" });
  svg.style.font = FONT;
  add(svg, "rect", { width, height, fill: "white" });
  return svg;
}

function label(svg, x, y, text, anchor = "start", more = {}) {
  return add(svg, "text", { x, y, "text-anchor": anchor, "dominant-baseline": "central", ...more }, text);
}

function widest(tokens, least = 60) {
  const pen = document.createElement("canvas").getContext("2d");
  pen.font = FONT;
  return 16 + Math.max(least, ...tokens.map((token) => pen.measureText(token).width));
}

const shade = (colour, depth) => colour.map((channel) => 255 - Math.min(depth, 1) * (255 - channel));

// A pixel for each number, which is darker the further it is from zero.
function picture(svg, rows, full, place, role) {
  const canvas = Object.assign(document.createElement("canvas"), { width: rows[0].length, height: rows.length });
  const pixels = new ImageData(canvas.width, canvas.height);
  const [over, under] = role in ROLES ? [ROLES[role], GREY] : [BLUE, ORANGE];
  let at = 0;
  for (const row of rows)
    for (const value of row) {
      for (const channel of shade(value < 0 ? under : over, Math.abs(value) / full)) pixels.data[at++] = channel;
      pixels.data[at++] = 255;
    }
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  const look = { preserveAspectRatio: "none", style: "image-rendering: pixelated" };
  add(svg, "image", { href: canvas.toDataURL(), ...place, ...look });
  return add(svg, "rect", { ...place, fill: "#fff", "fill-opacity": 0, stroke: "#ccc" });
}

function tokenColumn(svg, tokens, side, x, width, shadeOf, top = TOP) {
  tokens.forEach((token, row) => {
    const right = side === "query", y = top + row * ROW;
    const group = add(svg, "g", { [`data-${side}`]: row, cursor: right ? "pointer" : "default" });
    add(group, "rect", { x, y, width, height: ROW, fill: css(BLUE), "fill-opacity": 0.6 * shadeOf(row) });
    label(group, right ? x + width - 8 : x + 8, y + ROW / 2, token, right ? "end" : "start");
  });
}

// A cell for each query and key, with its number if there is room. A masked one says `masked`.
function heatMap(rows, queries, keys, { query, full, visible, masked = "", digits = 2 }) {
  const hasNumbers = keys.length <= 40, cell = hasNumbers ? 48 : 14;
  const left = widest(queries), top = 36 + 0.72 * widest(keys, 20), length = keys.length * cell;
  const svg = sheet(Math.max(left + length + 0.7 * widest(keys.slice(-1), 0), 240), top + ROW * rows.length + 6);
  label(svg, left - 8, top - 12, "query ↓", "end", { fill: css(ROLES.queries), "font-weight": "bold" });
  label(svg, left, 12, "key →", "start", { fill: css(ROLES.keys), "font-weight": "bold" });
  keys.forEach((token, column) => {
    const x = left + (column + 0.5) * cell, y = top - 8;
    label(svg, x, y, token, "start", { transform: `rotate(-45 ${x} ${y})` });
  });
  const shown = rows.map((row, r) => row.map((value, c) => (visible && !visible[r][c] ? 0 : value)));
  full ??= largest(shown);
  picture(svg, shown, full / 0.75, { x: left, y: top, width: length, height: ROW * rows.length });
  rows.forEach((row, r) => row.forEach((value, c) => {
    const x = left + c * cell, y = top + r * ROW, isMasked = visible && !visible[r][c];
    if (isMasked) add(svg, "rect", { x, y, width: cell, height: ROW, fill: "#ddd", class: "masked" });
    const text = isMasked ? masked : value.toFixed(full < 99 ? digits : 0).replace("-", "−");
    if (hasNumbers) label(svg, x + cell / 2, y + ROW / 2, text, "middle", { class: "number", "font-size": 13 });
  }));
  if (query !== null) outline(svg, left, top + query * ROW, length);
  tokenColumn(svg, queries, "query", 0, left, (row) => (row === query) / 2, top);
  return svg;
}

function outline(svg, x, y, width) {
  add(svg, "rect", { x, y, width, height: ROW, fill: "none", stroke: "black", "stroke-width": 1.5 });
}

// The drawing grows to fill the window. One that is too tall for it scrolls, and stays readable.
function fit() {
  const svg = stage.firstChild, { width, height } = svg.viewBox.baseVal;
  const room = innerHeight - (stage.getBoundingClientRect().top + scrollY) - 24;
  const scale = Math.max(0.7, Math.min(stage.clientWidth / width, Math.max(room / height, 0.9), 3));
  Object.assign(svg.style, { width: `${Math.floor(width * scale)}px`, height: `${Math.floor(height * scale)}px` });
}
addEventListener("resize", fit);

function offer(id, choices, value) {
  element(id).replaceChildren(...choices.map(([text, value]) => new Option(text, value)));
  element(id).value = value;
}

// What is picked is kept in the address, so a reload or a bookmark shows the same.
function remember(picked) {
  try {
    history.replaceState(null, "", `#${encodeURIComponent(JSON.stringify(picked))}`);
  } catch {} // A notebook's frame has no address.
}

function remembered(usual) {
  try {
    const stored = JSON.parse(decodeURIComponent(location.hash.slice(1)));
    const fits = (name) => typeof stored[name] === typeof usual[name] || (usual[name] === null && Number.isInteger(stored[name]));
    return Object.fromEntries(Object.keys(usual).map((name) => [name, (fits(name) ? stored : usual)[name]]));
  } catch {
    return usual;
  }
}

// A control that kept the focus would keep the keys for itself.
function onKeys(changesFor, pick) {
  for (const control of document.querySelectorAll("button, input")) control.addEventListener("click", (event) => event.detail && control.blur());
  stage.addEventListener("mousemove", () => document.activeElement.closest("select")?.blur());
  document.onkeydown = (event) => {
    const changes = changesFor()[event.key];
    const isTaken = event.target.closest("select, input[type=range]") || (event.key === "Enter" && event.target.closest("button"));
    if (!changes || isTaken || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    pick(changes);
    if (event.key === "ArrowUp" || event.key === "ArrowDown")
      stage.querySelector(`[data-query="${changes.query}"]`)?.scrollIntoView({ block: "nearest" });
  };
}

function download(name) {
  const svg = new Blob([new XMLSerializer().serializeToString(stage.firstChild)], { type: "image/svg+xml" });
  Object.assign(document.createElement("a"), { href: URL.createObjectURL(svg), download: `${name}.svg` }).click();
}
