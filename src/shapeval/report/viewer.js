// The dialog that shows one sample large: its image and maps side by side, its curves and its scores.

const DEFAULT_PANEL_COUNT = 4;
const viewer = document.getElementById("viewer");

/** List the titles of the image, the truth, the selected method and then other methods. */
function listDefaultPanels(run, query, card, target) {
  const titles = target.maps.map((map) => map.title);
  const preferred = ["truth", query.method, run.bestMethod].filter((title) => titles.includes(title));
  return [...new Set([card.images[0].title, ...preferred, ...titles])].slice(0, DEFAULT_PANEL_COUNT);
}

function createPanelToggles(run, titles, selectedTitles) {
  return titles.map((title) => {
    const isSelected = selectedTitles.includes(title);
    const toggled = isSelected ? selectedTitles.filter((other) => other !== title) : [...selectedTitles, title];
    const change = () => navigate({ panel: toggled.length ? toggled : [""] }, { replace: true });
    const checkbox = createElement("input", { type: "checkbox", checked: isSelected, "data-focus-key": title, change });
    return createElement("label", { class: "chip" }, checkbox, labelMethod(run, title));
  });
}

/** Show the value under the pointer in the caption of every map. */
function bindValueReadout(figuresByMap) {
  const showValues = async (event) => {
    const box = event.currentTarget.getBoundingClientRect();
    const toCell = (offset, size, count) => Math.max(0, Math.min(count - 1, Math.floor((offset / size) * count)));
    for (const [map, figure] of figuresByMap) {
      const row = toCell(event.clientY - box.top, box.height, map.height);
      const column = toCell(event.clientX - box.left, box.width, map.width);
      const value = decodeValue(map, (await getCodes(map))[row * map.width + column]);
      figure.querySelector(".value").textContent = event.type === "pointerleave" ? "" : `≈ ${formatNumber(value, 2)}`;
    }
  };
  for (const figure of figuresByMap.values()) {
    populateElement(figure.querySelector(".overlay"), { pointermove: showValues, pointerleave: showValues }, []);
  }
}

function createViewerFigures(run, card, target, selectedTitles) {
  const isSelected = (entry) => selectedTitles.includes(entry.title);
  const imageFigures = card.images
    .filter(isSelected)
    .map((image) => createElement("figure", {}, createElement("figcaption", {}, image.title), createImage(image, image.title)));
  const figuresByMap = new Map();
  for (const map of target.maps.filter(isSelected)) {
    const limit = getColourLimit(run, card, map);
    const children = [createMapCaption(run, map, ""), createOverlay(map, limit, card.images[0]), createColourBar(map, limit)];
    figuresByMap.set(map, createElement("figure", {}, children));
  }
  bindValueReadout(figuresByMap);
  return [...imageFigures, ...figuresByMap.values()];
}

function getCurveFill(name) {
  return name.split("@")[1] ?? "mean";
}

/** Describe a chart per curve of the selected fill, with the methods whose maps are shown, or else with all. */
function listSampleCharts(run, target, selectedTitles) {
  const selectedCurves = target.curves.filter(([, method]) => selectedTitles.includes(method));
  const curves = selectedCurves.length ? selectedCurves : target.curves;
  const fills = [...new Set(curves.map(([name]) => getCurveFill(name)))];
  const fill = readChoice("fill", fills);
  setOptions(viewer.querySelector("[name=fill]"), fills.length > 1 ? fills.map(pairWithItself) : [], fill);
  const names = new Set(curves.map(([name]) => name).filter((name) => getCurveFill(name) === fill));
  return [...names].map((name) => {
    const methodCurves = curves.filter((row) => row[0] === name).map((row) => row.slice(1));
    return describeCurveChart(run, name, methodCurves, `${run.output} of the class`);
  });
}

/** Tabulate the scores of `target` or, if it has none, the sample's means over its targets. */
function createSampleScores(run, sample, target) {
  const hasTargetScores = target?.scores.length > 0;
  const getScore = (metric, method) =>
    hasTargetScores ? findTargetScore(target, metric.name, method) : metric.sampleScores.get(method)?.[sample.index];
  const metrics = run.metrics.filter((metric) => metric.methods.some((method) => !isMissing(getScore(metric, method))));
  if (!metrics.length) return null;
  const methods = [...new Set(metrics.flatMap((metric) => metric.methods))];
  const renderName = ({ name, higherIsBetter }) => [
    createTerm(name),
    createElement("small", {}, ` ${describeDirection(higherIsBetter)}`),
  ];
  const columns = methods.map((method) => ({
    title: labelMethod(run, method),
    term: method,
    render: (metric) => metric.formatScore(getScore(metric, method)),
  }));
  const tabulate = () => ({
    columns: ["score", ...methods],
    rows: metrics.map((metric) => [metric.name, ...methods.map((method) => getScore(metric, method))]),
  });
  return createPanel(
    hasTargetScores ? `Scores for ${target.name}` : "Scores, averaged over the explained classes",
    createTableExports(sample.name, tabulate),
    createTable([{ title: "score", className: "name", render: renderName }, ...columns], metrics),
  );
}

function renderViewerMaps(run, query, sample) {
  const card = sample?.card;
  const targets = card?.targets ?? [];
  const targetIndex = Math.min(readInteger("target", 0), targets.length - 1);
  const target = targets[targetIndex];
  viewer.querySelector(".maps").hidden = !target;
  setChildren(viewer.querySelector(".scores"), sample && createSampleScores(run, sample, target));
  if (!target) return;
  const titles = [...card.images, ...target.maps].map((entry) => entry.title);
  const requestedTitles = readParameters().getAll("panel");
  const selectedTitles = requestedTitles.length ? requestedTitles : listDefaultPanels(run, query, card, target);
  const { elements } = viewer.querySelector("form");
  setOptions(elements.target, targets.map(({ name }, index) => [String(index), name]), String(targetIndex));
  setOptions(elements.scale, SCALE_OPTIONS, readScale());
  setChildren(viewer.querySelector(".chips"), createPanelToggles(run, titles, selectedTitles));
  const figures = viewer.querySelector(".figures");
  figures.classList.toggle("strip", card.isStrip);
  setChildren(figures, createViewerFigures(run, card, target, selectedTitles));
  viewer.querySelector(".scale-note").textContent = `${describeScale()} Point at a map to read its values.`;
  renderCharts(run, viewer.querySelector(".panel-grid"), listSampleCharts(run, target, selectedTitles));
}

/** Make the arrows step through the list of samples that is behind the viewer. */
function updateViewerSteps(run, query, sample) {
  const samples = findSamples(run, query).filter((other) => other.card || query.layout === "table");
  const position = samples.indexOf(sample);
  viewer.querySelector(".position").textContent = position < 0 ? "" : `${position + 1} of ${samples.length.toLocaleString("en")}`;
  for (const button of viewer.querySelectorAll("[data-step]")) {
    const neighbour = position < 0 ? undefined : samples[position + Number(button.dataset.step)];
    button.ariaDisabled = String(!neighbour);
    button.onclick = () => neighbour && navigate({ sample: neighbour.name }, { replace: true });
  }
}

function renderViewer(run) {
  const name = readParameters().get("sample");
  if (name === null || !run.details) {
    viewer.close();
    return;
  }
  if (!viewer.open) viewer.showModal();
  const query = readSampleQuery(run);
  const sample = run.samples.find((other) => other.name === name);
  const lacksPictures = sample && !sample.card && sample.prediction !== null;
  setChildren(viewer.querySelector("h2"), name, sample && createSampleBadges(sample));
  setChildren(
    viewer.querySelector(".explanation"),
    createNote(sample ? describePrediction(sample) : "This report has no sample of that name."),
    sample && createProblemNotes(sample),
    lacksPictures &&
      createElement(
        "p",
        { class: "panel" },
        `This sample has scores but no pictures here. ${run.selection} `,
        createElement("code", {}, "shapeval report --pictures png"),
        " draws every sample.",
      ),
  );
  updateViewerSteps(run, query, sample);
  renderViewerMaps(run, query, sample);
}

function initializeViewer() {
  const closeViewer = () => navigate(clearParameters(["sample", "target", "panel"]));
  bindForm(viewer.querySelector("form"), [], { replace: true });
  viewer.querySelector(".close").addEventListener("click", closeViewer);
  viewer.addEventListener("click", (event) => event.target === viewer && closeViewer());
  // Escape closes the dialog without a call of navigate().
  viewer.addEventListener("close", () => !viewer.open && readParameters().has("sample") && closeViewer());
  viewer.addEventListener("keydown", (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const isUsedElsewhere = event.altKey || event.metaKey || event.target.matches("select, [type=range], .scroll");
    if (step && !isUsedElsewhere) viewer.querySelector(`[data-step="${step}"]`).click();
  });
}
