// Selects and orders the samples that the address asks for, and explains an empty result.

const WORST_FRACTION = 0.1;
const SHOW_OPTIONS = [
  ["all", "all"],
  ["worst", "the worst tenth"],
  ["misclassified", "misclassified"],
  ["off-object", "evidence off the object"],
  ["failed", "with a failure"],
];
const FIELD_ORDERS = [
  ["index", "as in the run"],
  ["confidence", "least confident first"],
  ["-confidence", "most confident first"],
  ["on_object", "least on the object first"],
  ["-on_object", "most on the object first"],
  ...["name", "label", "prediction"].flatMap((field) => [
    [field, `${field}, A to Z`],
    [`-${field}`, `${field}, Z to A`],
  ]),
];

function listOrderOptions(run) {
  const scoreOrders = run.metrics.length ? [["worst", "worst first"], ["best", "best first"]] : [];
  return [...scoreOrders, ...FIELD_ORDERS.filter(([order]) => !order.endsWith("on_object") || hasMasks(run))];
}

function readSampleQuery(run) {
  const parameters = readParameters();
  return {
    ...readSelectedScore(run),
    show: readChoice("show", SHOW_OPTIONS.map(([value]) => value)),
    order: readChoice("order", listOrderOptions(run).map(([value]) => value)),
    layout: readChoice("layout", ["table", "maps"]),
    label: parameters.get("label") ?? "",
    prediction: parameters.get("prediction") ?? "",
    search: parameters.get("search") ?? "",
  };
}

/** Return a function from a sample to its selected score, with the sign that makes higher better. */
function createScoreGetter({ metric, method }) {
  const values = metric?.sampleScores.get(method) ?? [];
  return (sample) => (metric?.higherIsBetter ? 1 : -1) * values[sample.index];
}

/** The worst tenth is that of all samples. It includes ties at its cutoff, unless they also tie for the best score. */
function createWorstFilter(run, query) {
  const getScore = createScoreGetter(query);
  const scores = Float32Array.from(run.samples.map(getScore).filter((score) => !isMissing(score))).sort();
  const cutoff = scores[Math.ceil(WORST_FRACTION * scores.length) - 1];
  return {
    description: "in the worst tenth",
    matches: (sample) => getScore(sample) <= cutoff && getScore(sample) < scores.at(-1),
    reason: scores.length
      ? `All samples have the same ${query.metric.name} for ${query.method}, so none is worse than the rest.`
      : "Nothing has been scored, so no sample is worse than the rest.",
  };
}

function createShowFilter(run, query) {
  switch (query.show) {
    case "worst":
      return createWorstFilter(run, query);
    case "misclassified":
      return {
        description: "misclassified",
        matches: (sample) => sample.correct === false,
        reason: explainMissingAccuracy(run) ?? "The model is right on every sample whose label is one of its classes.",
      };
    case "off-object":
      return {
        description: "with evidence off the object",
        matches: (sample) => sample.is_off_object,
        reason: hasMasks(run)
          ? "In every sample, the object has half of the evidence or at least its fraction of the image."
          : "No sample has both an object mask and a map of its predicted class.",
      };
    case "failed":
      return { description: "with a failure", matches: (sample) => sample.failures.length, reason: "No sample failed." };
    default:
      return null;
  }
}

/** List the active filters. Each has a `description`, a function `matches`, and the `reason` if nothing matches it. */
function listFilters(run, query) {
  const searchText = query.search.trim().toLowerCase();
  const classFilters = ["label", "prediction"]
    .filter((field) => query[field])
    .map((field) => ({
      description: `with the ${field} “${query[field]}”`,
      matches: (sample) => sample[field] === query[field],
      reason: `No sample has the ${field} “${query[field]}”.`,
    }));
  const nameFilter = searchText !== "" && {
    description: `with “${searchText}” in the name`,
    matches: (sample) => sample.name.toLowerCase().includes(searchText),
    reason: `No sample has “${searchText}” in its name. To find a class, use the filters Label and Prediction.`,
  };
  return [createShowFilter(run, query), ...classFilters, nameFilter].filter(isPresent);
}

function findSamples(run, query) {
  const filters = listFilters(run, query);
  const samples = run.samples.filter((sample) => filters.every((filter) => filter.matches(sample)));
  if (["worst", "best"].includes(query.order)) return sortRows(samples, createScoreGetter(query), query.order === "best");
  const { field, isDescending } = parseOrder(query.order);
  return sortRows(samples, (sample) => sample[field], isDescending);
}

function explainEmptyResult(run, query) {
  if (!run.samples.length) return "The run has not reached any sample.";
  const filters = listFilters(run, query);
  const counts = filters.map((filter) => run.samples.filter(filter.matches).length);
  if (counts.includes(0)) return filters[counts.indexOf(0)].reason;
  const parts = filters.map((filter, index) => `${formatCount(counts[index], "sample")} ${filter.description}`);
  return `No sample matches all filters at once. The run has ${parts.join(", and ")}.`;
}
