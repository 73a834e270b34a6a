// The steps of a forward pass. Each gives its heading, a few sentences and one SVG.
const STRIP = 560, NUMBERS = 4, NUMBER = 78;
const figure = (value) => (Math.abs(value) < 1e-4 ? "0" : `${+value.toPrecision(3)}`.replace("-", "−"));
const ACTIVATIONS = { gelu: "GELU", gelu_tanh: "GELU", relu: "ReLU", silu: "SiLU", tanh: "tanh" };

// A few huge numbers would leave the rest white, so the colours are full at the 98th percentile.
function usual(rows) {
  const sizes = Float32Array.from(rows.flatMap((row) => [...row]), Math.abs).sort();
  return sizes[Math.floor(0.98 * (sizes.length - 1))] || sizes.at(-1) || 1;
}

// Pointing at a strip reads out the number under the pointer.
function strip(svg, rows, names, place, role, full = usual(rows)) {
  picture(svg, rows, full, place, role).onmousemove = (event) => {
    const box = event.target.getBoundingClientRect();
    const row = within(Math.floor(((event.clientY - box.top) / box.height) * rows.length), rows.length);
    const column = within(Math.floor(((event.clientX - box.left) / box.width) * rows[0].length), rows[0].length);
    element("status").textContent = `${names[row]}: number ${column + 1} of ${rows[0].length} is ${figure(rows[row][column])}`;
  };
}

function firstNumbers(svg, x, y, vector, name, count = NUMBERS) {
  const group = add(svg, "g", { "data-vector": name });
  range(Math.min(count, vector.length)).forEach((i) => label(group, x + (i + 1) * NUMBER - 8, y, figure(vector[i]), "end"));
  label(svg, x + count * NUMBER, y, vector.length > count ? "…" : "");
}

// Matrices side by side, with a row for each token. Under each are the picked token's first numbers.
function matrices(tokens, query, parts) {
  const left = widest(tokens), width = 1000 / parts.length - 16, bottom = TOP + ROW * tokens.length;
  const svg = sheet(left + 1000, bottom + 2 * ROW);
  parts.forEach(({ title, name, rows }, column) => {
    const x = left + 8 + column * (width + 16), fill = name in ROLES ? css(ROLES[name]) : "#1c1c1c";
    label(svg, x + width / 2, TOP / 2, `${title}, ${rows.length} × ${rows[0].length}`, "middle", { fill, "font-weight": "bold" });
    strip(svg, rows, tokens, { x, y: TOP, width, height: ROW * rows.length }, name);
    outline(svg, x, TOP + query * ROW, width);
    firstNumbers(svg, x, bottom + ROW, rows[query], name, Math.floor((width - 20) / NUMBER));
  });
  label(svg, left - 8, bottom + ROW, tokens[query], "end", { "font-weight": "bold" });
  tokenColumn(svg, tokens, "query", 0, left, (row) => (row === query) / 2);
  return svg;
}

// Vectors one under another, each with its first numbers and its length.
function vectors(parts, pitch = 60) {
  const left = widest(parts.map((part) => part.title)), right = left + STRIP + 10;
  const svg = sheet(right + (NUMBERS + 1.5) * NUMBER, TOP + pitch * parts.length);
  label(svg, left + STRIP / 2, TOP / 2, "all its numbers", "middle", { fill: "#5a5a5a" });
  label(svg, right + (NUMBERS * NUMBER) / 2, TOP / 2, "the first few", "middle", { fill: "#5a5a5a" });
  label(svg, right + (NUMBERS + 1.4) * NUMBER, TOP / 2, "length", "end", { fill: "#5a5a5a" });
  parts.forEach(({ title, name, vector, bold }, row) => {
    const y = TOP + (row + 0.5) * pitch;
    label(svg, left - 8, y, title, "end", { "font-weight": bold ? "bold" : "normal" });
    strip(svg, [vector], [title], { x: left, y: y - 0.36 * pitch, width: STRIP, height: 0.72 * pitch }, name);
    firstNumbers(svg, right, y, vector, name);
    label(svg, right + (NUMBERS + 1.4) * NUMBER, y, figure(Math.hypot(...vector)), "end");
  });
  return svg;
}

function tokensStep({ stack, query }) {
  const left = widest(stack.tokens), svg = sheet(left + 200, TOP + ROW * stack.tokens.length + 8);
  Object.entries({ token: left - 8, id: left + 80, position: left + 170 }).forEach(([title, x]) => label(svg, x, TOP / 2, title, "end", { "font-weight": "bold" }));
  stack.ids.forEach((id, row) => {
    label(svg, left + 80, middle(row), id, "end", { class: "number" });
    label(svg, left + 170, middle(row), row, "end");
  });
  tokenColumn(svg, stack.tokens, "query", 0, left, (row) => (row === query) / 2);
  const about = stack.cross_heads
    ? "The decoder reads a start token and then the translation so far. At each token, it is to predict the next."
    : "The tokenizer cuts the text into pieces of its vocabulary, and the model gets each piece's id. A _ stands for a space.";
  return { heading: "The text becomes tokens", about, svg };
}

function embeddingsStep({ stack, query, at }) {
  const terms = stack.terms.map(({ name, vectors }, i) => ({ title: (i ? "+ " : "") + name, name, rows: matrixOf(vectors) }));
  const positions = {
    learned: "Its position has a learned vector too, which is added.",
    rotary: "Nothing is added for its position, which rotates the queries and keys instead.",
    relative: "Nothing is added for its position. Each score gets a learned term for the distance instead.",
    disentangled: "Each score will get terms for the distance between its tokens.",
    none: "The model is told nothing of its position.",
  }[stack.positions] ?? "Sines and cosines of its position are added.";
  const about = `Each id picks a row of a learned table. ${positions}${stack.embedding_norm ? " The sum is normalised." : ""}`;
  const input = { title: "→ input", name: "residual_in", rows: at("residual_in", 0) };
  return { heading: "Each token becomes a vector", about, svg: matrices(stack.tokens, query, [...terms, input]) };
}

function vectorsStep({ stack, query, at }) {
  const parts = Object.keys(ROLES).map((name) => ({ title: `${name} ${name[0].toUpperCase()}`, name, rows: at(name) }));
  const about = `This head makes three short vectors from each token's ${stack.norm_first ? "normalised " : ""}vector. A query is what a token looks for, a key is what it is found by, and a value is what it hands over.`;
  const more = (stack.positions === "rotary" ? " The queries and keys have been rotated by their positions." : "") + (stack.scale_scores ? "" : " This model does not divide its scores by √d, so its queries are shown times √d.");
  return { heading: "Queries, keys and values", about: about + more, svg: matrices(stack.tokens, query, parts) };
}

function scoresStep({ stack, query, at, keys, prefix }) {
  const hasBias = !prefix && ["relative", "disentangled"].includes(stack.positions);
  const whose = prefix ? "The queries are the decoder's, and the keys and values are made from the encoder's last vectors. " : "";
  const about = `${whose}A score is high where a query and a key point the same way.${hasBias ? " This model adds a learned term for their distance, which is included here." : ""}`;
  return { heading: "Each query meets each key", about, svg: heatMap(at(`${prefix}attention_scores`), stack.tokens, keys, { query, digits: 1 }) };
}

function maskStep({ stack, query, at }) {
  const visible = stack.visible && at("visible"), hides = visible?.some((row) => row.includes(0));
  const why = stack.causal ? "A token must not see what it is to predict, so the scores of later tokens become −∞." : "The scores of distant tokens become −∞, since this layer sees only a window.";
  const about = hides ? why : "This layer hides nothing: each token sees the whole text, on both its sides. In a batch, only padding would be masked.";
  return { heading: "The mask", about, svg: heatMap(at("attention_scores"), stack.tokens, stack.tokens, { query, visible, masked: "−∞", digits: 1 }) };
}

function softmaxStep({ stack, query, at, keys, prefix }) {
  const visible = !prefix && stack.visible && at("visible");
  const about = "The softmax turns each row of scores into weights that are positive and add up to 1. They say where that token looks.";
  return { heading: "Scores become weights", about, svg: heatMap(at(`${prefix}attention_weights`), stack.tokens, keys, { query, full: 1, visible, masked: "0" }) };
}

function valuesStep({ stack, query, at, keys, prefix }) {
  const weights = at(`${prefix}attention_weights`)[query], values = at(`${prefix}values`), mix = at(`${prefix}heads`)[query];
  const left = widest([...keys, stack.tokens[query]]), width = 380, x = [left + 80, left + 120 + width], bottom = TOP + ROW * keys.length;
  const svg = sheet(x[1] + width + 10, bottom + 3 * ROW), weighted = values.map((row, i) => row.map((value) => value * weights[i]));
  label(svg, left + 52, TOP / 2, "weight", "end", { "font-weight": "bold" });
  ["×  value", "=  weighted value"].forEach((title, i) => label(svg, x[i] + width / 2, TOP / 2, title, "middle", { fill: css(ROLES.values), "font-weight": "bold" }));
  weights.forEach((weight, row) => label(svg, left + 52, middle(row), weight.toFixed(3), "end", { class: "number" }));
  const full = usual([mix]);
  strip(svg, values, keys, { x: x[0], y: TOP, width, height: bottom - TOP }, "values");
  strip(svg, weighted, keys, { x: x[1], y: TOP, width, height: bottom - TOP }, "values", full);
  strip(svg, [mix], ["the sum"], { x: x[1], y: bottom + 12, width, height: ROW }, "values", full);
  label(svg, x[1] - 10, bottom + 12 + ROW / 2, `their sum, for ${stack.tokens[query]}`, "end", { "font-weight": "bold" });
  firstNumbers(svg, x[1], bottom + 2.4 * ROW, mix, `${prefix}heads`);
  tokenColumn(svg, keys, "key", 0, left, (row) => weights[row]);
  const about = "Each value is multiplied by its weight, and they are added up. The heads' sums are then put side by side, and projected back to the model's width.";
  return { heading: "The weights mix the values", about, svg };
}

function residualStep({ stack, query, at }) {
  const titles = { residual_in: "the stream so far", attention_output: "+ all the heads' output", cross_attention_output: "+ cross-attention's output", residual_mid: stack.norm_first ? "= the stream" : "→ normalised" };
  const parts = Object.entries(titles).filter(([name]) => stack[name]).map(([name, title]) => ({ title, name, vector: at(name)[query], bold: name === "residual_mid" }));
  const about = `Attention does not replace a token's vector, but adds to it. That running sum is the residual stream.${stack.norm_first ? "" : " This model normalises it after each addition."}`;
  return { heading: "Attention adds to the residual stream", about, svg: vectors(parts) };
}

function feedForwardStep({ stack, query, at }) {
  const neurons = stack.feed_forward?.shape[3], activation = ACTIVATIONS[stack.activation] + (stack.gated ? " and a gate" : "");
  const titles = { residual_mid: "the stream so far", feed_forward: `up to ${neurons} neurons`, feed_forward_output: "+ down again", residual: stack.norm_first ? "= the stream" : "→ normalised" };
  const parts = Object.entries(titles).filter(([name]) => stack[name]).map(([name, title]) => ({ title, name, vector: at(name)[query], bold: name === "residual" }));
  const how = neurons ? `Its vector goes up to a wider layer, through ${activation}, and down again.` : "Its vector goes through the few networks that a router picks.";
  return { heading: "The feed-forward network", about: `Here each token is on its own. ${how} The result is added to the stream, which ends the block.`, svg: vectors(parts) };
}

function layersStep({ stack, query, at }) {
  const layers = range(stack.residual.shape[0]).map((layer) => ({ title: `after layer ${layer + 1}`, name: `after ${layer}`, vector: at("residual", layer)[query] }));
  const parts = [{ title: "input", name: "input", vector: at("residual_in", 0)[query] }, ...layers];
  const about = `The same steps run in each of the ${layers.length} blocks, with that block's own weights. Each row has its own scale of colour.`;
  return { heading: "The stream through all the layers", about, svg: vectors(parts, 28) };
}

function logitsStep({ query, temperature }) {
  const { kind, by_token, best, names, largest, gaps } = DATA.output, row = by_token ? query : 0, all = matrixOf(gaps)[row];
  const total = all.reduce((sum, gap) => sum + Math.exp(gap / temperature), 0), shares = best[row].map((id) => Math.exp(all[id] / temperature) / total);
  const others = all.length - shares.length, left = widest([...names[row], `the other ${others}`]), pitch = 28;
  const svg = sheet(left + 720, TOP + pitch * (shares.length + (others > 0)));
  label(svg, left + 70, TOP / 2, "logit z", "end", { "font-weight": "bold" });
  label(svg, left + 100, TOP / 2, `probability at T = ${temperature.toFixed(1)}`, "start", { "font-weight": "bold" });
  const rest = Math.max(0, 1 - shares.reduce((sum, share) => sum + share));
  [...shares, ...(others ? [rest] : [])].forEach((share, i) => {
    const y = TOP + (i + 0.5) * pitch, isRest = i === shares.length;
    label(svg, left - 8, y, isRest ? `the other ${others}` : names[row][i], "end", isRest ? { fill: "#5a5a5a" } : { class: "name" });
    if (!isRest) label(svg, left + 70, y, (largest[row] + all[best[row][i]]).toFixed(2).replace("-", "−"), "end", { class: "logit" });
    add(svg, "rect", { x: left + 100, y: y - 10, width: 540 * share, height: 20, fill: isRest ? "#bbb" : css(BLUE) });
    label(svg, left + 108 + 540 * share, y, `${(100 * share).toFixed(1)}%`, "start", { class: "share" });
  });
  const about = `The last vector gives a logit for each of ${all.length.toLocaleString("en")} ${kind === "class" ? "classes" : "tokens"}. A temperature under 1 sharpens their probabilities, and one over 1 evens them out.`;
  return { heading: `The ${kind}${kind === "token" ? " that belongs here" : ""}`, about, svg };
}
