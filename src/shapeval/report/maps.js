// Decodes the maps of encoding.py, and draws them over their images with a colour bar.

const SCALE_OPTIONS = [
  ["map", "one per map"],
  ["method", "one per method"],
  ["sample", "one per sample"],
];
const MAX_PIXELATED_WIDTH = 80;
const decodedCodes = new WeakMap();

async function inflateCodes(map) {
  const stream = new Blob([decodeBase64(map.codes)]).stream().pipeThrough(new DecompressionStream("deflate"));
  const codes = new Int8Array(await new Response(stream).arrayBuffer());
  if (map.isDelta) for (let index = 1; index < codes.length; index++) codes[index] += codes[index - 1];
  return codes;
}

function getCodes(map) {
  if (!decodedCodes.has(map)) decodedCodes.set(map, inflateCodes(map));
  return decodedCodes.get(map);
}

function decodeValue(map, code) {
  return (map.maximum * code * Math.abs(code)) / map.maxCode ** 2;
}

async function paintMap(canvas, map, limit) {
  const codes = await getCodes(map);
  if (!canvas.isConnected) return;
  const middle = (DATA.colours.length - 1) / 2;
  const palette = new Uint8Array(4 * (2 * map.maxCode + 1));
  for (let code = -map.maxCode; code <= map.maxCode; code++) {
    const fraction = Math.max(-1, Math.min(1, decodeValue(map, code) / (limit || 1)));
    palette.set([...DATA.colours[Math.round(middle * (1 + fraction))], 255], 4 * (code + map.maxCode));
  }
  const colours = new Uint32Array(palette.buffer);
  const image = new ImageData(map.width, map.height);
  const pixels = new Uint32Array(image.data.buffer);
  for (let index = 0; index < codes.length; index++) pixels[index] = colours[codes[index] + map.maxCode];
  canvas.getContext("2d").putImageData(image, 0, 0);
  canvas.dataset.painted = "";
}

function readScale() {
  return readChoice("scale", SCALE_OPTIONS.map(([value]) => value));
}

function listMaps(card) {
  return card?.targets.flatMap((target) => target.maps) ?? [];
}

/** Return the magnitude at which the colours of `map` saturate. A shared scale takes the largest limit of its maps. */
function getColourLimit(run, card, map) {
  const scale = readScale();
  if (scale === "map") return map.limit;
  const maps =
    scale === "method"
      ? run.cards.flatMap(([, other]) => listMaps(other)).filter((other) => other.title === map.title)
      : listMaps(card).filter((other) => other === map || !run.controls.includes(other.method));
  return Math.max(...maps.map((other) => other.limit));
}

function describeScale() {
  const scopes = {
    map: "Each map has its own scale, so colours do not compare between maps.",
    method: "All maps of a method share one scale, so colours compare between samples.",
    sample: "The maps of a sample, apart from the controls, share one scale. Methods can have different units.",
  };
  return `Red raises the class's score, and blue lowers it. ${scopes[readScale()]}`;
}

function createImage(image, alt) {
  const { source, width, height } = image;
  return createElement("img", { src: source, width, height, alt, class: width <= MAX_PIXELATED_WIDTH && "lossless" });
}

/** Draw `map` over `image`, which may be null. The opacity is the CSS variable `--map-opacity`. */
function createOverlay(map, limit, image) {
  const { width, height, title = "mean map" } = map;
  const attributes = { width, height, role: "img", "aria-label": title };
  const canvas = createElement("canvas", { ...attributes, class: image?.width <= MAX_PIXELATED_WIDTH && "lossless" });
  paintMap(canvas, map, limit);
  return createElement("div", { class: "overlay" }, image && createImage(image, ""), canvas);
}

/** The labels have ≤ and ≥ if some values lie beyond `limit`. */
function createColourBar(map, limit, { isSigned = true, unit = "" } = {}) {
  const isClipped = map.maximum > limit;
  const text = `${formatNumber(limit, 2)}${unit}`;
  let labels = [isSigned && `${isClipped ? "≤" : ""}−${text}`, "0", `${isClipped ? "≥" : ""}${text}`];
  if (!limit) labels = ["zero everywhere"];
  const spans = labels.filter(isPresent).map((label) => createElement("span", {}, label));
  return createElement("div", { class: isSigned ? "colour-bar" : "colour-bar unsigned" }, spans);
}

function initializeColourBars() {
  const stops = DATA.colours.map((colour) => `rgb(${colour})`);
  const { style } = document.documentElement;
  style.setProperty("--signed-gradient", `linear-gradient(to right, ${stops})`);
  style.setProperty("--unsigned-gradient", `linear-gradient(to right, ${stops.slice(stops.length >> 1)})`);
}

/** Return the opacity in percent. Maps are compared with a ground truth by colour, so there the default hides the image. */
function readOpacity(run) {
  const hasTruth = run.cards?.some(([, card]) => card.targets[0]?.maps[0]?.method === null);
  return Math.min(100, readInteger("opacity", hasTruth ? 100 : 70));
}
