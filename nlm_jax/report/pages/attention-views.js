// The viewer's four views. Each makes one SVG from a map and what is picked, so saving needs no more.
const ALL = -1;
const MOST_LINES = 4000; // More are slow to paint, and the faintest cannot be seen among them.
// Neighbouring heads are far apart in hue, and differ in lightness too.
const colourOf = (head) => `hsl(${(205 + head * 137.5) % 360} 80% ${[36, 50, 26][head % 3]}%)`;

// A map without its special tokens. The other weights stay as they are.
function withoutSpecials(map) {
  const kept = (tokens) => range(tokens.length).filter((i) => !map.special_tokens.includes(tokens[i]));
  const rows = kept(map.query_tokens), columns = kept(map.key_tokens);
  if (!rows.length || !columns.length) return map;
  const tokens = { query_tokens: rows.map((i) => map.query_tokens[i]), key_tokens: columns.map((i) => map.key_tokens[i]) };
  return { ...map, ...tokens, rows, columns };
}

function part(map, name, layer, head) {
  if (!map[name]) return null;
  const whole = matrixOf(map[name], layer, head, map.weights.shape[1]);
  if (!map.rows) return whole;
  const rows = (name === "keys" ? map.columns : map.rows).map((i) => whole[i]);
  return name in ROLES ? rows : rows.map((row) => Float32Array.from(map.columns, (i) => row[i]));
}

function headView(map, { layer, head, query, key, off }) {
  const every = range(map.weights.shape[1]), heads = head === ALL ? every.filter((own) => !off.includes(own)) : [head];
  const left = widest(map.query_tokens), right = left + 260, wide = widest(map.key_tokens);
  const rows = Math.max(map.query_tokens.length, map.key_tokens.length, 4), legend = right + wide + 70;
  const svg = sheet(legend + (head === ALL) * 90 * Math.ceil(every.length / rows), TOP + ROW * rows + 8);
  for (const own of head === ALL ? every : []) {
    const x = legend + 90 * Math.floor(own / rows), y = middle(own % rows);
    const entry = add(svg, "g", { "data-toggle": own, cursor: "pointer", opacity: off.includes(own) ? 0.25 : 1 });
    add(entry, "rect", { x, y: y - 7, width: 14, height: 14, fill: colourOf(own) });
    label(entry, x + 20, y, `head ${own + 1}`);
  }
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
      stroke: head === ALL ? colourOf(own) : css(BLUE), "stroke-width": 2.5,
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
    frame.setAttribute("stroke", isPicked ? css(ORANGE) : "#ccc");
    frame.setAttribute("stroke-width", isPicked ? 3 : 1);
  }
}

function vectorsView(map, { layer, head, query }) {
  const [queries, keys, weights, visible] = ["queries", "keys", "weights", "visible"].map((name) => part(map, name, layer, head));
  const q = queries[query], products = keys.map((k) => k.map((value, i) => value * q[i]));
  const left = widest(map.query_tokens), strip = 200, x = (column) => left + 10 + column * (strip + 14);
  const wide = widest(map.key_tokens);
  const svg = sheet(x(3) + 160 + wide, TOP + ROW * Math.max(queries.length, keys.length) + 8);
  const strips = { "query q": queries, "key k": keys, "q × k, number by number": products };
  Object.entries(strips).forEach(([title, rows], column) => {
    label(svg, x(column) + strip / 2, TOP / 2, title, "middle");
    picture(svg, rows, largest(rows), { x: x(column), y: TOP, width: strip, height: ROW * rows.length }, ["queries", "keys"][column]);
  });
  outline(svg, x(0), TOP + query * ROW, strip);
  label(svg, x(3) + 70, TOP / 2, "q · k / √d", "end");
  label(svg, x(3) + 145, TOP / 2, "weight", "end");
  products.forEach((terms, row) => {
    const score = terms.reduce((sum, term) => sum + term) / Math.sqrt(q.length);
    const isMasked = visible && !visible[query][row];
    if (isMasked) add(svg, "rect", { x: x(1), y: TOP + row * ROW, width: x(3) - x(1), height: ROW, fill: "#eee", "fill-opacity": 0.85 });
    label(svg, x(3) + 70, middle(row), isMasked ? "masked" : score.toFixed(2), "end", { class: "score" });
    label(svg, x(3) + 145, middle(row), weights[query][row].toFixed(3), "end", { class: "weight" });
  });
  tokenColumn(svg, map.query_tokens, "query", 0, left, (row) => (row === query) / 2);
  tokenColumn(svg, map.key_tokens, "key", x(3) + 155, wide, (row) => weights[query][row]);
  return svg;
}

function heatView(map, { layer, head, query }) {
  const [weights, visible] = ["weights", "visible"].map((name) => part(map, name, layer, head));
  return heatMap(weights, map.query_tokens, map.key_tokens, { query, full: 1, visible });
}
