// The explorer's order of steps, and how the pickers and the keys move through it.
const IN_A_HEAD = ["layer", "head", "query"], IN_A_LAYER = ["layer", "query"];
const STEPS = DATA.stacks.flatMap((stack) => {
  const mixing = (prefix) => [
    { name: "softmax", draw: softmaxStep, uses: IN_A_HEAD, prefix },
    { name: "values", draw: valuesStep, uses: IN_A_HEAD, prefix },
  ];
  const steps = [
    { name: "tokens", draw: tokensStep, uses: ["query"] },
    { name: "embeddings", draw: embeddingsStep, uses: ["query"] },
    { name: "vectors", title: "Q K V", draw: vectorsStep, uses: IN_A_HEAD },
    { name: "scores", draw: scoresStep, uses: IN_A_HEAD },
    { name: "mask", draw: maskStep, uses: IN_A_HEAD },
    ...mixing(""),
    ...(stack.cross_heads ? [{ name: "scores", draw: scoresStep, uses: IN_A_HEAD, prefix: "cross_" }, ...mixing("cross_")] : []),
    { name: "residual", draw: residualStep, uses: IN_A_LAYER },
    { name: "feed-forward", draw: feedForwardStep, uses: IN_A_LAYER },
    { name: "all layers", draw: layersStep, uses: ["query"] },
  ];
  if (DATA.output && stack === DATA.stacks.at(-1))
    steps.push({ name: "logits", draw: logitsStep, uses: DATA.output.by_token ? ["query", "temperature"] : ["temperature"] });
  return steps.map((step) => ({ prefix: "", stack, ...step }));
});
// A decoder's last token is the one that predicts something new. In an encoder, it is any mask.
const [FIRST] = DATA.stacks, MASK = FIRST.tokens.findIndex((token) => /^(\[MASK\]|_?<mask>)$/.test(token));
const picked = remembered({ step: 0, layer: 0, head: 0, query: FIRST.causal ? FIRST.tokens.length - 1 : Math.max(MASK, 1), temperature: 1 });

function pick(changes) {
  Object.assign(picked, changes).step = within(picked.step, STEPS.length);
  const { name, draw, uses, prefix, stack } = STEPS[picked.step], [layers, heads, tokens] = stack.attention_weights.shape;
  Object.assign(picked, { layer: within(picked.layer, layers), head: within(picked.head, heads), query: within(picked.query, tokens) });
  picked.temperature = Math.min(Math.max(picked.temperature, 0.1), 3);
  offer("layer", counted(layers), picked.layer);
  offer("head", counted(heads), picked.head);
  offer("query", stack.tokens.map((token, index) => [token, index]), picked.query);
  element("temperature").value = element("degrees").value = picked.temperature.toFixed(1);
  for (const id of [...IN_A_HEAD, "temperature"]) element(id).parentElement.hidden = !uses.includes(id);
  for (const formula of document.querySelectorAll("math")) formula.style.display = formula.dataset.for === name ? "" : "none";
  BUTTONS.forEach((button, step) => (step === picked.step ? button.setAttribute("aria-current", "step") : button.removeAttribute("aria-current")));

  const at = (site, layer = picked.layer) => matrixOf(stack[site], layer, picked.head, heads);
  const { heading, about, svg } = draw({ ...picked, stack, prefix, at, keys: (prefix ? FIRST : stack).tokens });
  element("heading").textContent = (prefix ? "Cross-attention: " + heading.toLowerCase() : heading);
  element("about").textContent = about;
  element("status").textContent = "";
  stage.replaceChildren(svg);
  fit();
  remember(picked);
}

const BUTTONS = STEPS.map(({ name, title, prefix, stack }, step) => {
  if (DATA.stacks.length > 1 && name === "tokens") {
    if (step) element("steps").append(Object.assign(document.createElement("span"), { style: "width: 100%" }));
    element("steps").append(Object.assign(document.createElement("b"), { textContent: stack.name }));
  }
  const button = Object.assign(document.createElement("button"), { textContent: prefix.replace("_", " ") + (title ?? name), onclick: () => pick({ step }) });
  button.dataset.step = `${stack.name} ${prefix}${name}`;
  return element("steps").appendChild(button);
});
for (const id of [...IN_A_HEAD, "temperature"]) element(id).oninput = (event) => pick({ [id]: +event.target.value });
element("save").onclick = () => download(BUTTONS[picked.step].dataset.step.replaceAll(" ", "-"));
stage.onclick = ({ target }) => {
  const { query } = target.closest("g")?.dataset ?? {};
  if (query) pick({ query: +query });
};

onKeys(() => {
  const { step, layer, head, query } = picked;
  return {
    ArrowLeft: { step: step - 1 },
    ArrowRight: { step: step + 1 },
    ArrowUp: { query: query - 1 },
    ArrowDown: { query: query + 1 },
    PageUp: { layer: layer - 1 },
    PageDown: { layer: layer + 1 },
    "[": { head: head - 1 },
    "]": { head: head + 1 },
  };
}, pick);

pick({});
