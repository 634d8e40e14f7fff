// The view of the samples: a sortable table of all, or the maps of those with pictures.

const TABLE_PAGE_SIZE = 25;
const CARD_PAGE_SIZE = 4;

function createSampleLink(sample, changes, attributes, ...children) {
  return createLink({ sample: sample.name, ...changes }, attributes, children);
}

function createSampleBadges(sample) {
  return [
    sample.correct === false && createBadge("danger", "misclassified"),
    sample.is_off_object && createBadge("warning", "off the object"),
    sample.failures.length > 0 && createBadge("danger", sample.prediction === null ? "unreadable" : "failure"),
  ].filter(isPresent);
}

function formatConfidence({ confidence }) {
  return getCurrentRun().output === "score" ? formatNumber(confidence) : formatPercent(confidence);
}

function describePrediction(sample) {
  const prediction = sample.prediction !== null && `predicted ${sample.prediction} (${formatConfidence(sample)})`;
  const evidence =
    sample.on_object !== null &&
    `${formatPercent(sample.on_object)} of the evidence on an object that covers ${formatPercent(sample.object_area)}`;
  return [prediction, sample.label !== null && `label ${sample.label}`, evidence].filter(isPresent).join(" · ");
}

function createProblemNotes(sample) {
  const errors = sample.failures.map(({ method, error }) => (method ? `${method} failed: ${error}` : error));
  return [...errors, sample.card?.note].filter(isPresent).map((text) => createElement("p", { class: "note" }, text));
}

function findTargetScore(target, metricName, method) {
  return target.scores.find((row) => row[0] === metricName && row[1] === method)?.[2];
}

function createThumbnails(run, sample, method) {
  const { card } = sample;
  if (!card?.images.length) return null;
  const map = card.targets[0]?.maps.find((entry) => entry.title === (method ?? run.bestMethod));
  const overlay = map && createOverlay(map, getColourLimit(run, card, map), card.images[0]);
  const attributes = { class: "thumbnails", tabindex: -1, "aria-hidden": "true" };
  return createSampleLink(sample, {}, attributes, createImage(card.images[0], ""), overlay);
}

function listScoreColumns(run, { metric, method, order }) {
  return (metric?.methods ?? []).map((name) => {
    const isSorted = name === method && ["worst", "best"].includes(order);
    const isAscending = (order === "worst") === metric.higherIsBetter;
    return {
      title: labelMethod(run, name),
      term: name,
      className: name === method && "selected",
      sort: {
        direction: isSorted && (isAscending ? "ascending" : "descending"),
        changes: { method: name, order: isSorted && order === "worst" ? "best" : "worst" },
      },
      render: (sample) => metric.formatScore(metric.sampleScores.get(name)[sample.index]),
    };
  });
}

function createSampleTable(run, query, samples) {
  const sortBy = (field) => describeSort("order", query.order, field);
  const renderName = (sample) => [
    createSampleLink(sample, {}, { class: "sample" }, sample.name),
    createElement("div", { class: "badges" }, createSampleBadges(sample)),
  ];
  const fieldColumns = [
    ...["label", "prediction"]
      .filter((field) => run.samples.some((sample) => sample[field] !== null))
      .map((field) => ({ title: field, className: "text", sort: sortBy(field), render: (sample) => sample[field] })),
    { title: "confidence", term: "confidence", sort: sortBy("confidence"), render: formatConfidence },
    hasMasks(run) && {
      title: "on object",
      term: "on object",
      sort: sortBy("on_object"),
      render: (sample) => formatPercent(sample.on_object),
    },
  ];
  const scoreColumns = listScoreColumns(run, query);
  const columns = [
    { title: "sample", className: "name", sort: sortBy("name"), render: renderName },
    { title: "picture", className: "picture", render: (sample) => createThumbnails(run, sample, query.method) },
    // A narrow screen shows the first three columns without scrolling.
    innerWidth > MAX_NARROW_WIDTH ? [fieldColumns, scoreColumns] : [scoreColumns, fieldColumns],
  ];
  return createTable(columns.flat(2).filter(isPresent), samples);
}

function createTargetTiles(run, query, sample, targetIndex) {
  const { card } = sample;
  const target = card.targets[targetIndex];
  const linkToViewer = (title, content) => {
    const panel = [...new Set([...listDefaultPanels(run, query, card, target).slice(0, -1), title])];
    const attributes = { "aria-label": `Enlarge ${title} of ${sample.name}` };
    return createSampleLink(sample, { target: targetIndex || null, panel }, attributes, content);
  };
  const imageTiles = card.images.map((image) =>
    createElement("figure", {}, createElement("figcaption", {}, image.title), linkToViewer(image.title, createImage(image, image.title))),
  );
  const mapTiles = target.maps.map((map) => {
    const limit = getColourLimit(run, card, map);
    const score = findTargetScore(target, query.metric?.name, map.title);
    return createElement(
      "figure",
      { class: map.title === query.method && "selected" },
      createMapCaption(run, map, isMissing(score) ? "" : query.metric.formatScore(score)),
      linkToViewer(map.title, createOverlay(map, limit, card.images[0])),
      createColourBar(map, limit),
    );
  });
  if (targetIndex > 0 && !mapTiles.length) return null;
  const heading = mapTiles.length > 0 && createElement("h4", {}, `Maps for ${target.name}`);
  return [heading, createElement("div", { class: "tiles" }, imageTiles, mapTiles)];
}

function createMapCaption(run, map, valueText) {
  const title = createTerm(map.method ?? map.title, labelMethod(run, map.title));
  return createElement("figcaption", {}, title, createElement("span", { class: "value" }, valueText));
}

function createSampleCard(run, query, sample) {
  return createElement(
    "article",
    { class: sample.card.isStrip ? "panel card item strip" : "panel card item" },
    createElement("h3", {}, createSampleLink(sample, {}, { class: "sample" }, sample.name), createSampleBadges(sample)),
    createNote(describePrediction(sample)),
    createProblemNotes(sample),
    sample.card.targets.map((_, targetIndex) => createTargetTiles(run, query, sample, targetIndex)),
  );
}

function createEmptyState(reason, changes, linkText) {
  return createElement("div", { class: "panel empty" }, createElement("p", {}, reason), createLink(changes, {}, linkText));
}

function createSampleList(run, query, samples) {
  if (!samples.length) {
    return createEmptyState(explainEmptyResult(run, query), clearParameters(FILTER_PARAMETERS), "Clear the filters");
  }
  if (query.layout === "table") {
    const list = createPagedList("rows", TABLE_PAGE_SIZE, samples, (page) => createSampleTable(run, query, page));
    return createElement("div", { class: "panel" }, list);
  }
  const pictured = samples.filter((sample) => sample.card);
  if (!pictured.length) {
    return createEmptyState("The page holds no pictures of these samples.", { layout: null }, "Show their scores");
  }
  return createPagedList("rows", CARD_PAGE_SIZE, pictured, (page) => page.map((sample) => createSampleCard(run, query, sample)));
}

function updateSampleFilters(run, query) {
  const { elements } = document.getElementById("sample-filters");
  setOptions(elements.metric, run.metrics.map(({ name }) => pairWithItself(name)), query.metric?.name);
  setOptions(elements.method, (query.metric?.methods ?? []).map((name) => [name, labelMethod(run, name)]), query.method);
  setOptions(elements.order, listOrderOptions(run), query.order);
  setOptions(elements.show, SHOW_OPTIONS, query.show);
  setOptions(elements.scale, SCALE_OPTIONS, readScale());
  for (const field of ["label", "prediction"]) {
    const classes = run.classes.filter((entry) => entry[`${field}_count`]);
    const options = classes.map((entry) => [entry.class, `${entry.class} (${entry[`${field}_count`]})`]);
    if (query[field] && !options.some(([name]) => name === query[field])) options.push(pairWithItself(query[field]));
    setOptions(elements[field], options.length ? [["", "any"], ...options] : [], query[field]);
  }
  if (elements.search.value !== query.search) elements.search.value = query.search;
}

function renderSamplesView(run, section) {
  const query = readSampleQuery(run);
  const samples = findSamples(run, query);
  const pictureCount = samples.filter((sample) => sample.card).length;
  updateSampleFilters(run, query);
  section.querySelector("output").textContent =
    `${samples.length.toLocaleString("en")} of ${formatCount(run.samples.length, "sample")}` +
    (pictureCount < samples.length ? `, ${pictureCount} with pictures` : "");
  for (const link of section.querySelectorAll("[data-layout]")) {
    bindLink(link, { layout: link.dataset.layout, rows: null });
    link.ariaCurrent = link.dataset.layout === query.layout ? "true" : null;
  }
  setChildren(section.querySelector(".exports"), createTableExports("samples", () => tabulateSamples(run, samples)));
  const { metric, method } = query;
  setChildren(
    section.querySelector(".explanation"),
    metric &&
      createNote(
        "The numbers are ",
        createElement("strong", {}, metric.name),
        run.cards.some(([, card]) => card.targets.length > 1) && ", averaged over the explained classes",
        ` (${describeDirection(metric.higherIsBetter)}). ${findDefinition(metric.name)} `,
        createElement("strong", {}, method),
        ` is selected. ${findDefinition(method)}`,
      ),
    createNote(run.cards.length > 0 && `${describeScale()} `, run.selection),
  );
  setChildren(document.getElementById("sample-list"), createSampleList(run, query, samples));
}
