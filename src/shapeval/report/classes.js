// The view of the classes: their mean maps, their confusions, and a sortable table.

const MEAN_MAP_PAGE_SIZE = 8;
const SUMMARY_MEAN_MAP_COUNT = 4;
const CLASS_PAGE_SIZE = 20;

/** List the classes that have a mean map: those with a finding first, then by their number of maps. */
function listMappedClasses(classes) {
  const byCount = sortRows(classes.filter((entry) => entry.meanMap), (entry) => entry.map_count, true);
  return sortRows(byCount, (entry) => (entry.corner_fraction ?? 0) + entry.is_off_object, true);
}

function createClassBadges(entry) {
  return [
    entry.corner !== null && createBadge("danger", `${formatPercent(entry.corner_fraction)} in the ${entry.corner} corner`),
    entry.is_off_object && createBadge("warning", "off the object"),
  ];
}

function createMeanMapCard(entry) {
  const { meanMap, meanImage } = entry;
  const createFigure = (caption, ...children) => createElement("figure", {}, createElement("figcaption", {}, caption), children);
  const link = createLink(selectSamples({ prediction: entry.class, layout: "maps" }), {}, entry.class);
  return createElement(
    "article",
    { class: "panel mean-map item" },
    createElement("h3", {}, link),
    createElement(
      "div",
      { class: "pair" },
      meanImage && createFigure(`mean of ${formatCount(meanImage.count, "image")}`, createImage(meanImage, "mean image")),
      createFigure(
        createTerm("mean map", `mean of ${formatCount(entry.map_count, "map")}`),
        createOverlay(meanMap, meanMap.limit, null),
        createColourBar(meanMap, meanMap.limit, { isSigned: false, unit: "×" }),
      ),
    ),
    createElement("div", { class: "badges" }, createClassBadges(entry)),
  );
}

function createMeanMapGrid(classes) {
  return createElement("div", { class: "mean-maps" }, classes.map(createMeanMapCard));
}

function explainMissingMeanMaps(run, selectedClass) {
  if (run.bestMethod === null) return "There are no mean maps, because each method of the run is a control or is rejected.";
  if (selectedClass?.prediction_count === 0) return `There is no mean map: the model never predicts ${selectedClass.class}.`;
  return (
    `There is no mean map, because no stored map of ${run.bestMethod} has evidence for the predicted class. ` +
    "It needs a run whose --target includes that class."
  );
}

function createMeanMapSection(run, classes, selectedClass) {
  const mappedClasses = listMappedClasses(classes);
  if (!mappedClasses.length) return createElement("p", { class: "panel" }, explainMissingMeanMaps(run, selectedClass));
  const mapCount = run.classes.reduce((total, entry) => total + entry.map_count, 0);
  const omittedCount = run.samples.filter((sample) => sample.prediction !== null).length - mapCount;
  return [
    createNote(
      "The mean ",
      createTerm("evidence"),
      " in the maps of ",
      createTerm(run.bestMethod),
      ", per predicted class, where 1× is the uniform level. Objects move between images and blur out. A tag stays sharp.",
      omittedCount > 0 && ` Left out: ${formatCount(omittedCount, "sample")} without evidence for the predicted class in a stored map.`,
    ),
    createPagedList("maps", MEAN_MAP_PAGE_SIZE, mappedClasses, createMeanMapGrid),
  ];
}

/** Each column has the `field` that names it in the address, and a function `getKey` unless that is a property. */
function listClassColumns(run, metric) {
  const hasAccuracy = !explainMissingAccuracy(run);
  const linkCount = (count, filters) => (count ? createLink(selectSamples(filters), {}, count.toLocaleString("en")) : count);
  const createPercentColumn = (field, title) => ({ field, title, term: title, render: (entry) => formatPercent(entry[field]) });
  const createCountColumn = (title, filter) => ({
    field: `${filter}_count`,
    title,
    render: (entry) => linkCount(entry[`${filter}_count`], { [filter]: entry.class }),
  });
  const renderName = (entry) => [
    createLink({ class: entry.class }, {}, entry.class),
    createElement("div", { class: "badges" }, createClassBadges(entry)),
  ];
  const renderAccuracy = ({ accuracy, accuracy_low: low, accuracy_high: high }) => [
    formatPercent(accuracy),
    low !== null && createElement("small", {}, ` ${formatPercent(low)} to ${formatPercent(high)}`),
  ];
  const renderOffObject = (entry) =>
    linkCount(entry.off_object_count, { prediction: entry.class, show: "off-object", order: "on_object" });
  const scoreColumns = (metric?.methods ?? []).map((method) => {
    const getKey = (entry) => metric.classScores.get(method)[entry.index];
    const render = (entry) => metric.formatScore(getKey(entry));
    return { field: `score:${method}`, title: labelMethod(run, method), term: method, getKey, render };
  });
  return [
    { field: "class", title: "class", className: "name", render: renderName },
    run.classes.some((entry) => entry.label_count) && createCountColumn("labelled", "label"),
    hasAccuracy && { ...createPercentColumn("accuracy", "accuracy"), render: renderAccuracy },
    createCountColumn("predicted", "prediction"),
    hasAccuracy && createPercentColumn("precision", "precision"),
    hasMasks(run) && [
      createPercentColumn("on_object", "on object"),
      createPercentColumn("object_area", "object area"),
      { field: "off_object_count", title: "off the object", term: "off the object", render: renderOffObject },
    ],
    scoreColumns,
  ]
    .flat()
    .filter(isPresent);
}

function createClassTable(run, classes, metric) {
  const columns = listClassColumns(run, metric);
  const orders = columns.flatMap(({ field }) => [field, `-${field}`]);
  const order = readChoice("classOrder", [orders.includes("accuracy") ? "accuracy" : "-prediction_count", ...orders]);
  const { field, isDescending } = parseOrder(order);
  const getKey = columns.find((column) => column.field === field).getKey ?? ((entry) => entry[field]);
  const rows = sortRows(classes, getKey, isDescending);
  for (const column of columns) column.sort = describeSort("classOrder", order, column.field);
  const fields = run.details.classes.columns.filter((name) => rows.some((entry) => entry[name] !== null));
  return createPanel(
    formatCount(rows.length, "class", "classes"),
    createTableExports("classes", () => tabulateScores(rows, fields, metric ? [metric] : [], "classScores")),
    metric &&
      createNote(
        "Each method's column is its mean ",
        createTerm(metric.name),
        ` (${describeDirection(metric.higherIsBetter)}) over the samples with that prediction.`,
      ),
    createPagedList("classes", CLASS_PAGE_SIZE, rows, (page) => createTable(columns, page)),
  );
}

function renderClassesView(run, section) {
  const { metric } = readSelectedScore(run);
  const selectedClass = run.classes.find((entry) => entry.class === readParameters().get("class"));
  const classes = selectedClass ? [selectedClass] : run.classes;
  const { elements } = section.querySelector("form");
  const classOptions = run.classes.map((entry) => pairWithItself(entry.class));
  setOptions(elements.class, [["", "all classes"], ...classOptions], selectedClass?.class ?? "");
  setOptions(elements.metric, run.metrics.map(({ name }) => pairWithItself(name)), metric?.name);
  const content = section.querySelector(".content");
  if (!classes.length) {
    setChildren(content, createElement("p", { class: "panel" }, "The run has not classified any sample."));
    return;
  }
  setChildren(
    content,
    createElement("h2", {}, "Where the model looks"),
    createMeanMapSection(run, classes, selectedClass),
    createElement("h2", {}, "What it confuses"),
    createElement("div", { class: "confusion" }, createConfusionPanels(run, selectedClass?.class)),
    createElement("h2", {}, "Class by class"),
    createClassTable(run, classes, metric),
  );
}

/** Add the first mean maps to the summary that the template has rendered. */
function renderSummaryView(run, section) {
  const classes = listMappedClasses(run.classes ?? []).slice(0, SUMMARY_MEAN_MAP_COUNT);
  section.querySelector(".class-preview").hidden = !classes.length;
  setChildren(section.querySelector(".class-preview .content"), classes.length > 0 && [
    createNote("By the maps of ", createTerm(run.bestMethod), "."),
    createMeanMapGrid(classes),
  ]);
}
