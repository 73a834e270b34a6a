// What is picked, and how the pickers, the pointer and the keys change it.
const element = (id) => document.getElementById(id);
const MAPS = JSON.parse(element("maps").textContent), stage = element("stage");
const VIEWS = { head: headView, model: modelView, vectors: vectorsView };
const picked = { view: "head", kind: 0, layer: 0, head: 0, query: null, key: null };
const counted = (count) => Array.from({ length: count }, (_, index) => [index + 1, index]);
const within = (value, count) => Math.min(Math.max(value, 0), count - 1);

function offer(id, choices) {
  element(id).replaceChildren(...choices.map(([text, value]) => new Option(text, value)));
  element(id).value = picked[id];
}

function pick(changes) {
  const before = { ...picked }, map = MAPS[Object.assign(picked, changes).kind];
  const [layers, heads, queries] = map.weights.shape;
  if (picked.view === "vectors" && !map.queries) picked.view = "head";
  const overlays = picked.view === "head" && heads > 1;
  picked.layer = within(picked.layer, layers);
  if (picked.head !== ALL || !overlays) picked.head = within(picked.head, heads);
  if (picked.query !== null || picked.view === "vectors") picked.query = within(picked.query ?? 0, queries);
  if (stage.firstChild && Object.keys(picked).every((name) => picked[name] === before[name])) return;

  element("view").value = picked.view;
  element("view").options[2].disabled = !map.queries;
  offer("layer", counted(layers));
  offer("head", [...(overlays ? [["all", ALL]] : []), ...counted(heads)]);
  element("status").textContent = status(map);
  if (picked.view === "model" && before.view === "model" && picked.kind === before.kind) markHead(stage, picked);
  else stage.replaceChildren(VIEWS[picked.view](map, picked));
}

function status(map) {
  if (picked.view === "model")
    return "In each square, a row looks at the columns. The shade is the root of the weight. Click one, or press Enter.";
  if (picked.query === null || picked.head === ALL) return "The darker a line, the larger its weight.";
  const weights = part(map, "weights", picked.layer, picked.head)[picked.query];
  const most = [...weights.keys()].sort((a, b) => weights[b] - weights[a]).slice(0, 3);
  const named = most.map((key) => `${map.key_tokens[key]} (${weights[key].toFixed(3)})`);
  return `${map.query_tokens[picked.query]} looks most at ${named.join(", ")}`;
}

offer("kind", MAPS.map((map, index) => [map.kind, index]));
element("view").onchange = (event) => pick({ view: event.target.value, key: null });
for (const id of ["layer", "head"]) element(id).onchange = (event) => pick({ [id]: +event.target.value });
element("kind").onchange = (event) => pick({ kind: +event.target.value, query: null, key: null });

// Not on mouseover, which a redrawing under a still pointer also causes, undoing a key's move.
stage.onmousemove = (event) => {
  document.activeElement.closest("select")?.blur(); // or it would keep the keys for itself
  const { query, key } = event.target.closest("g")?.dataset ?? {};
  if (query) pick({ query: +query, key: null });
  else if (picked.view === "head") pick({ query: null, key: key ? +key : null });
};
stage.onclick = ({ target: { dataset } }) => {
  if (dataset.head) pick({ view: "head", layer: +dataset.layer, head: +dataset.head });
};

document.onkeydown = (event) => {
  const { layer, head, query, view } = picked, inGrid = view === "model";
  const changes = {
    ArrowUp: inGrid ? { layer: layer - 1 } : { query: (query ?? 1) - 1, key: null },
    ArrowDown: inGrid ? { layer: layer + 1 } : { query: (query ?? -1) + 1, key: null },
    ArrowLeft: { head: Math.max(head - 1, ALL) },
    ArrowRight: { head: head + 1 },
    PageUp: { layer: layer - 1 },
    PageDown: { layer: layer + 1 },
    Enter: { view: inGrid ? "head" : view },
    Escape: { query: null, key: null },
    1: { view: "head" },
    2: { view: "model" },
    3: { view: "vectors", key: null },
  }[event.key];
  if (!changes || event.target.closest("form") || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  pick(changes);
  if (event.key === "ArrowUp" || event.key === "ArrowDown")
    stage.querySelector(`[data-query="${picked.query}"]`)?.scrollIntoView({ block: "nearest" });
};

element("save").onclick = () => {
  const svg = new Blob([new XMLSerializer().serializeToString(stage.firstChild)], { type: "image/svg+xml" });
  const link = { href: URL.createObjectURL(svg), download: `attention-${MAPS[picked.kind].kind}-${picked.view}.svg` };
  Object.assign(document.createElement("a"), link).click();
};

pick({});
