// Element construction and number formats. Users' names are inserted only as text, so they cannot inject markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const MAX_NARROW_WIDTH = 700; // As in the style sheets.

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}

/** Set the attributes that are present, and append the children. A function is the listener of the event it is named by. */
function populateElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (isPresent(value)) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(isPresent));
  return element;
}

function createElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElement(tag), attributes, children);
}

function createSvgElement(tag, attributes = {}, ...children) {
  return populateElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

function setChildren(element, ...children) {
  element.replaceChildren();
  populateElement(element, {}, children);
}

function createBadge(kind, text) {
  return createElement("span", { class: `badge ${kind}` }, text);
}

/** Fill `select` with `[value, text]` pairs and select `value`. Equal options are kept, so that the keyboard can step. */
function setOptions(select, options, value) {
  const isUnchanged =
    options.length === select.length &&
    options.every(([key, text], index) => select[index].value === key && select[index].textContent === text);
  if (!isUnchanged) select.replaceChildren(...options.map(([key, text]) => new Option(text, key)));
  select.value = value;
  select.closest("label").hidden = !options.length;
}

function pairWithItself(name) {
  return [name, name];
}

function isMissing(value) {
  return value === null || value === undefined || Number.isNaN(value);
}

function formatNumber(value, digitCount = 3) {
  if (isMissing(value)) return "";
  const magnitude = Math.abs(value);
  let text = value.toPrecision(digitCount);
  if (magnitude >= 10 ** digitCount - 0.5 || magnitude === 0) text = value.toFixed(0);
  else if (magnitude < 1e-3) text = value.toExponential(digitCount - 1);
  return text.replaceAll("-", "−");
}

function formatFixed(value, decimalCount) {
  return isMissing(value) ? "–" : Number(value.toFixed(decimalCount)).toFixed(decimalCount).replace("-", "−");
}

function formatPercent(fraction) {
  return isMissing(fraction) ? "" : `${Math.round(100 * fraction)}%`;
}

function formatCount(count, singular, plural = `${singular}s`) {
  return `${count.toLocaleString("en")} ${count === 1 ? singular : plural}`;
}

function describeDirection(higherIsBetter) {
  return higherIsBetter ? "higher is better" : "lower is better";
}
