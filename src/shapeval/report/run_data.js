// Decodes the JSON that page_data.py embeds.

const DATA = JSON.parse(document.getElementById("data").textContent);
const decodedRuns = new Map();

function decodeBase64(text) {
  const characters = atob(text);
  const bytes = new Uint8Array(characters.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = characters.charCodeAt(index);
  return bytes;
}

/** Decode a column of scores. An index past its end gives undefined, which counts as missing. */
function decodeColumn(text) {
  return new Float32Array(decodeBase64(text).buffer);
}

/** Convert `{columns, rows}` to one object per row, with its `index`. */
function decodeTable({ columns, rows }) {
  return rows.map((row, index) => {
    const record = { index };
    columns.forEach((name, position) => (record[name] = row[position]));
    return record;
  });
}

function decodeDetails(details) {
  const classes = decodeTable(details.classes);
  for (const entry of classes) {
    entry.meanMap = details.classes.meanMaps[entry.index];
    entry.meanImage = details.classes.meanImages[entry.index];
  }
  const samples = decodeTable(details.samples);
  for (const sample of samples) {
    sample.label = classes[sample.label]?.class ?? null;
    sample.prediction = classes[sample.prediction]?.class ?? null;
    sample.card = null;
    sample.failures = [];
  }
  for (const [index, card] of details.cards) samples[index].card = card;
  for (const [index, method, errorIndex] of details.failures) {
    samples[index].failures.push({ method, error: details.errors[errorIndex] ?? "See failures.csv." });
  }
  const metrics = details.metrics.map(({ name, higherIsBetter, decimalCount, columns }) => ({
    name,
    higherIsBetter,
    formatScore: (value) => formatFixed(value, decimalCount),
    methods: columns.map((column) => column.method),
    sampleScores: new Map(columns.map((column) => [column.method, decodeColumn(column.samples)])),
    classScores: new Map(columns.map((column) => [column.method, decodeColumn(column.classes)])),
  }));
  return { ...details, classes, samples, metrics };
}

/** Return the run that the address selects. It has `samples`, `classes` and `metrics` only if it has `details`. */
function getCurrentRun() {
  const names = DATA.runs.map((run) => run.name);
  const index = names.indexOf(readChoice("run", names));
  if (!decodedRuns.has(index)) {
    const run = DATA.runs[index];
    const details = run.details && decodeDetails(run.details);
    decodedRuns.set(index, { ...run, ...details, index, lineStyles: new Map(run.lineStyles) });
  }
  return decodedRuns.get(index);
}

/** Return the `metric` and the `method` that the address selects. Both are undefined in a run without scores. */
function readSelectedScore(run) {
  const name = readChoice("metric", run.metrics.map((metric) => metric.name));
  const metric = run.metrics.find((entry) => entry.name === name);
  if (!metric) return {};
  const defaultMethods = metric.methods.filter((method) => method === run.bestMethod);
  return { metric, method: readChoice("method", [...defaultMethods, ...metric.methods]) };
}

function labelMethod(run, method) {
  return run.controls.includes(method) ? `${method} (control)` : method;
}

function hasMasks(run) {
  return run.samples.some((sample) => sample.on_object !== null);
}

/** Explain why no sample of `run` can be right or wrong, or return null if some can. */
function explainMissingAccuracy(run) {
  if (run.samples.some((sample) => sample.correct !== null)) return null;
  const labelled = run.samples.find((sample) => sample.label !== null);
  if (!labelled) return "The samples have no labels, so no prediction counts as right or wrong.";
  return (
    `The labels, such as “${labelled.label}”, are not the model's classes, such as “${labelled.prediction}”. ` +
    "So no prediction counts as right or wrong."
  );
}

/** Return every sample with all its scores, as a table to export. */
function tabulateSamples(run, samples) {
  const fields = ["name", "label", "prediction", "confidence", "correct"];
  if (hasMasks(run)) fields.push("on_object", "object_area");
  return tabulateScores(samples, fields, run.metrics, "sampleScores");
}

/** Tabulate the `fields` of `records`, and a column per score and method from `metric[scoreField]`. */
function tabulateScores(records, fields, metrics, scoreField) {
  const scores = metrics.flatMap((metric) =>
    [...metric[scoreField]].map(([method, values]) => ({ title: `${metric.name}/${method}`, values })),
  );
  return {
    columns: [...fields, ...scores.map((score) => score.title)],
    rows: records.map((record) => [
      ...fields.map((field) => record[field]),
      ...scores.map((score) => score.values[record.index]),
    ]),
  };
}
