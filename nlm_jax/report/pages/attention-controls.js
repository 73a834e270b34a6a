// What is picked in the viewer, and how the pickers, the pointer and the keys change it.
const MAPS = DATA.maps, VIEWS = { head: headView, model: modelView, vectors: vectorsView, heat: heatView };
const picked = remembered({ view: "head", kind: 0, ...DATA.first, query: null, key: null, pinned: false, plain: false, off: [] });

function pick(changes) {
  const before = { ...picked };
  Object.assign(picked, changes).kind = within(picked.kind, MAPS.length);
  const map = picked.plain ? withoutSpecials(MAPS[picked.kind]) : MAPS[picked.kind], [layers, heads] = map.weights.shape;
  if (!(picked.view in VIEWS) || (picked.view === "vectors" && !map.queries)) picked.view = "head";
  const overlays = picked.view === "head" && heads > 1;
  picked.layer = within(picked.layer, layers);
  if (picked.head !== ALL || !overlays) picked.head = within(picked.head, heads);
  if (picked.query !== null || picked.view === "vectors") picked.query = within(picked.query ?? 0, map.query_tokens.length);
  if (stage.firstChild && Object.keys(picked).every((name) => picked[name] === before[name])) return;

  element("view").value = picked.view;
  element("view").options[2].disabled = !map.queries;
  element("plain").checked = picked.plain;
  offer("kind", MAPS.map((map, index) => [map.kind, index]), picked.kind);
  offer("layer", counted(layers), picked.layer);
  offer("head", [...(overlays ? [["all", ALL]] : []), ...counted(heads)], picked.head);
  element("status").textContent = status(map);
  const isSame = ["view", "kind", "plain"].every((name) => picked[name] === before[name]);
  if (picked.view === "model" && isSame && stage.firstChild) markHead(stage, picked);
  else stage.replaceChildren(VIEWS[picked.view](map, picked));
  fit();
  // Browsers limit how often an address may change, so a passing pointer does not count.
  if (!("key" in changes) || "pinned" in changes || "view" in changes) remember({ ...picked, key: null, query: picked.pinned ? picked.query : null });
}

function status(map) {
  if (picked.view === "model")
    return "In each square, a row looks at the columns. The shade is the root of the weight. Click one, or press Enter.";
  if (picked.head === ALL) return "Click a head in the legend to hide it or show it.";
  if (picked.query === null) return `The darker a ${picked.view === "heat" ? "cell" : "line"}, the larger its weight.`;
  const weights = part(map, "weights", picked.layer, picked.head)[picked.query];
  const most = [...weights.keys()].sort((a, b) => weights[b] - weights[a]).slice(0, 3);
  const named = most.map((key) => `${map.key_tokens[key]} (${weights[key].toFixed(3)})`);
  return `${map.query_tokens[picked.query]} looks most at ${named.join(", ")}`;
}

const NO_TOKEN = { query: null, key: null, pinned: false };
element("view").onchange = (event) => pick({ view: event.target.value, key: null });
for (const id of ["layer", "head"]) element(id).onchange = (event) => pick({ [id]: +event.target.value });
element("kind").onchange = (event) => pick({ kind: +event.target.value, ...NO_TOKEN });
element("plain").onchange = (event) => pick({ plain: event.target.checked, ...NO_TOKEN });
element("save").onclick = () => download(`attention-${MAPS[picked.kind].kind}-${picked.view}`);

// Not on mouseover, which a redrawing under a still pointer also causes, undoing a key's move.
stage.onmousemove = (event) => {
  const { query, key } = event.target.closest("g")?.dataset ?? {};
  if (picked.pinned) return;
  if (query) pick({ query: +query, key: null });
  else if (picked.view === "head") pick({ query: null, key: key ? +key : null });
};
stage.onclick = ({ target }) => {
  const { query, toggle } = target.closest("g")?.dataset ?? {}, { layer, head } = target.dataset, { off } = picked;
  if (head) pick({ view: "head", layer: +layer, head: +head });
  else if (query) pick({ query: +query, key: null, pinned: !(picked.pinned && picked.query === +query) });
  else if (toggle) pick({ off: off.includes(+toggle) ? off.filter((own) => own !== +toggle) : [...off, +toggle] });
};

onKeys(() => {
  const { layer, head, query, view } = picked, inGrid = view === "model", pinned = { key: null, pinned: true };
  return {
    ArrowUp: inGrid ? { layer: layer - 1 } : { query: (query ?? 1) - 1, ...pinned },
    ArrowDown: inGrid ? { layer: layer + 1 } : { query: (query ?? -1) + 1, ...pinned },
    ArrowLeft: { head: Math.max(head - 1, ALL) },
    ArrowRight: { head: head + 1 },
    PageUp: { layer: layer - 1 },
    PageDown: { layer: layer + 1 },
    Enter: { view: inGrid ? "head" : view },
    Escape: NO_TOKEN,
    ...Object.fromEntries(Object.keys(VIEWS).map((view, index) => [index + 1, { view, key: null }])),
  };
}, pick);

pick({});
