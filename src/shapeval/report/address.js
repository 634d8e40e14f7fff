// The state of the page. It is stored only in the address's fragment, so that a link, a reload and Back restore it.

const VIEWER_PARAMETERS = ["sample", "target", "panel", "fill", "opacity"];
const FILTER_PARAMETERS = ["show", "label", "prediction", "search", "rows"];

function readParameters() {
  return new URLSearchParams(location.hash.slice(1));
}

/** Return the parameter `name` if it is one of `choices`, and otherwise the first choice. */
function readChoice(name, choices) {
  const value = readParameters().get(name);
  return choices.includes(value) ? value : choices[0];
}

function readInteger(name, defaultValue) {
  const value = Number.parseInt(readParameters().get(name));
  return value >= 0 ? value : defaultValue;
}

/** Apply `changes` to the current address. Null and "" remove a parameter, and an array repeats it. */
function buildAddress(changes) {
  const parameters = readParameters();
  for (const [name, value] of Object.entries(changes)) {
    parameters.delete(name);
    if (value !== null && value !== "") for (const item of [value].flat()) parameters.append(name, item);
  }
  return `#${parameters}`;
}

function clearParameters(names) {
  return Object.fromEntries(names.map((name) => [name, null]));
}

/** Return the changes that open the list of samples with `filters` and no others. */
function selectSamples(filters) {
  return { ...clearParameters([...FILTER_PARAMETERS, "layout"]), view: "samples", ...filters };
}

/** Apply `changes` and render. With `replace`, Back skips the previous state. */
function navigate(changes, { replace = false } = {}) {
  const previousView = readParameters().get("view");
  const address = buildAddress(changes);
  if (replace || address === location.hash) history.replaceState(null, "", address);
  else history.pushState(null, "", address);
  renderPage();
  if (readParameters().get("view") !== previousView) scrollTo(0, 0);
}

/** Make `link` apply `changes`. A click with a modifier key keeps the browser's behaviour. */
function bindLink(link, changes) {
  link.href = buildAddress(changes);
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    navigate(changes);
  };
  return link;
}

function createLink(changes, attributes, ...children) {
  return bindLink(createElement("a", attributes, ...children), changes);
}

/** Store each control of `form` in the parameter of its name, and clear `dependentParameters`. */
function bindForm(form, dependentParameters = [], { replace = false } = {}) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    if (!target.name) return;
    const continuesTyping = target.type === "search" && readParameters().has(target.name);
    const changes = { ...clearParameters(dependentParameters), [target.name]: target.value };
    navigate(changes, { replace: replace || continuesTyping });
  });
}
