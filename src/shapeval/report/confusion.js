// The confusion matrix and the list of confusions. Every count links to its samples.

const MAX_MATRIX_SIZE = 14;
const PAIR_PAGE_SIZE = 10;
const CELL_CLASSES = { true: "right", false: "wrong", null: "unjudged" };

/** Count the samples of each pair of label and prediction, most frequent first. */
function countPairs(run) {
  const pairs = new Map();
  for (const { label, prediction, correct } of run.samples) {
    if (label === null) continue;
    const key = JSON.stringify([label, prediction]);
    if (!pairs.has(key)) pairs.set(key, { label, prediction, correct, count: 0 });
    pairs.get(key).count++;
  }
  return sortRows([...pairs.values()], (pair) => pair.count, true);
}

/** Choose the rows and columns from the first `pairs`. They are equal if the labels are the model's classes. */
function selectMatrixAxes(pairs, isSquare) {
  const select = (getNames) => [...new Set(pairs.flatMap(getNames))].slice(0, MAX_MATRIX_SIZE).sort(TEXT_COLLATOR.compare);
  if (!isSquare) return { labels: select((pair) => pair.label), predictions: select((pair) => pair.prediction) };
  const names = select((pair) => [pair.label, pair.prediction]);
  return { labels: names, predictions: names };
}

function createPairLink({ label, prediction, count }) {
  const title = `${formatCount(count, "sample")} with the label ${label} and the prediction ${prediction}`;
  return createLink(selectSamples({ label, prediction }), { title, "aria-label": title }, count.toLocaleString("en"));
}

function sumCounts(pairs) {
  return pairs.reduce((total, pair) => total + pair.count, 0);
}

function createMatrixCell(pair, rowTotal) {
  if (!pair) return createElement("td");
  const cell = createElement("td", { class: CELL_CLASSES[pair.correct] }, createPairLink(pair));
  cell.style.setProperty("--strength", `${12 + (48 * pair.count) / rowTotal}%`);
  return cell;
}

function createMatrix(allPairs, { labels, predictions }) {
  const rowPairs = labels.map((label) => allPairs.filter((pair) => pair.label === label));
  const otherCounts = rowPairs.map((pairs) => sumCounts(pairs.filter((pair) => !predictions.includes(pair.prediction))));
  const hasOthers = otherCounts.some(Boolean);
  const rows = rowPairs.map((pairs, index) =>
    createElement(
      "tr",
      {},
      createElement("th", { scope: "row" }, createLink({ class: labels[index] }, {}, labels[index])),
      predictions.map((name) => createMatrixCell(pairs.find((pair) => pair.prediction === name), sumCounts(pairs))),
      hasOthers && createElement("td", { class: "muted" }, otherCounts[index] || ""),
    ),
  );
  const headers = [...predictions, hasOthers && "all others"]
    .filter(isPresent)
    .map((name) => createElement("th", { scope: "col" }, createElement("span", {}, name)));
  const corner = createElement("th", { class: "corner" }, "prediction →", createElement("br"), "label ↓");
  const header = createElement("thead", {}, createElement("tr", {}, corner, headers));
  const className = predictions.length > 4 || innerWidth <= MAX_NARROW_WIDTH ? "matrix dense" : "matrix";
  return createElement("div", { class: "scroll" }, createElement("table", { class: className }, header, createElement("tbody", {}, rows)));
}

function createPairList(pairs) {
  const columns = [
    { title: "label", className: "text", render: (pair) => pair.label },
    { title: "prediction", className: "text", render: (pair) => pair.prediction },
    { title: "samples", render: createPairLink },
  ];
  return createPagedList("pairs", PAIR_PAGE_SIZE, pairs, (page) => createTable(columns, page));
}

/** Build the two panels. With `selectedClass`, they show the pairs that involve it. */
function createConfusionPanels(run, selectedClass) {
  const allPairs = countPairs(run);
  const missingAccuracy = explainMissingAccuracy(run);
  const pairs = allPairs.filter((pair) => !selectedClass || [pair.label, pair.prediction].includes(selectedClass));
  if (!pairs.length) {
    return createPanel("Confusion matrix", null, createNote(missingAccuracy ?? "No sample of this class has a label."));
  }
  const confusions = pairs.filter((pair) => missingAccuracy || pair.correct === false);
  const axes = selectMatrixAxes([...confusions, ...pairs], !missingAccuracy);
  const shownCount = new Set([...axes.labels, ...axes.predictions]).size;
  const tabulate = (rows) => () => tabulateScores(rows, ["label", "prediction", "count"], []);
  return [
    createPanel(
      "Confusion matrix",
      createTableExports("confusion matrix", tabulate(pairs)),
      missingAccuracy && createNote(missingAccuracy),
      createNote(
        "Each count opens its samples.",
        shownCount < run.classes.length &&
          ` It shows ${shownCount} of ${formatCount(run.classes.length, "class", "classes")}: those of the most frequent pairs` +
            (selectedClass ? ` with ${selectedClass}.` : ". Select a class to see its own."),
      ),
      createMatrix(allPairs, axes),
    ),
    createPanel(
      missingAccuracy ? "Most frequent pairs" : "Most frequent confusions",
      confusions.length > 0 && createTableExports("confusions", tabulate(confusions)),
      confusions.length ? createPairList(confusions) : createNote("The model is right on all of these samples whose label is one of its classes."),
    ),
  ];
}
