// Saves a table `{columns, rows}` as CSV or LaTeX, and a chart as SVG.

const EXPORT_WIDTH = 640;
const LATEX_COMMANDS = new Map([
  ["\\", "textbackslash"],
  ["~", "textasciitilde"],
  ["^", "textasciicircum"],
  ["<", "textless"],
  [">", "textgreater"],
  ["|", "textbar"],
]);

/** Quote a cell. Text that a spreadsheet would execute gets an apostrophe, as in the run's CSV files. */
function formatCsvCell(value) {
  if (isMissing(value)) return "";
  if (typeof value === "number") return Number.isInteger(value) ? value : Number(value.toPrecision(7));
  const text = String(value).replace(/^(?=\s*[=+\-@]|[\t\r])/, "'");
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}

function formatCsv({ columns, rows }) {
  return [columns, ...rows].map((row) => `${row.map(formatCsvCell).join(",")}\n`).join("");
}

function formatLatexCell(value) {
  if (isMissing(value)) return "--";
  if (typeof value === "number") {
    const text = Number.isInteger(value) ? String(value) : formatNumber(value).replaceAll("−", "-");
    return `$${text.replace(/e(.+)/, " \\times 10^{$1}")}$`;
  }
  return String(value).replace(/[\\~^<>|&%$#_{}[\]*]|\p{Cc}/gu, (character) => {
    if (LATEX_COMMANDS.has(character)) return `\\${LATEX_COMMANDS.get(character)}{}`;
    if ("[]*".includes(character)) return `{${character}}`;
    return "&%$#_{}".includes(character) ? `\\${character}` : " ";
  });
}

function formatLatex({ columns, rows }) {
  const alignments = columns.map((_, index) => (rows.some((row) => typeof row[index] === "number") ? "r" : "l"));
  const [header, ...body] = [columns, ...rows].map((row) => `${row.map(formatLatexCell).join(" & ")} \\\\`);
  const lines = [`\\begin{tabular}{${alignments.join("")}}`, "\\toprule", header, "\\midrule", ...body, "\\bottomrule"];
  return `${lines.join("\n")}\n\\end{tabular}\n`;
}

function saveFile(stem, suffix, content) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  createElement("a", { href, download: `${stem.replace(/[^\p{L}\p{N}@_-]+/gu, "-")}.${suffix}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function createExportButton(format, stem, suffix, getContent) {
  const click = () => saveFile(stem, suffix, getContent());
  return createElement("button", { type: "button", "aria-label": `Save ${stem} as ${format}`, click }, format);
}

function createTableExports(stem, getTable) {
  return [
    createExportButton("CSV", stem, "csv", () => formatCsv(getTable())),
    createExportButton("LaTeX", stem, "tex", () => formatLatex(getTable())),
  ];
}

/** `drawChart(width, isStandalone)` returns the SVG element. The file is the same in every colour scheme. */
function createChartExport(stem, drawChart) {
  const serialise = () => new XMLSerializer().serializeToString(drawChart(EXPORT_WIDTH, true));
  return createExportButton("SVG", stem, "svg", serialise);
}

/** Add the buttons of the tables that the template has rendered. */
function initializeExports() {
  for (const element of document.querySelectorAll("[data-export]")) {
    const { stem, table, axisLabel } = JSON.parse(element.dataset.export);
    const drawChart = (width) => drawIntervalChart({ title: stem, xLabel: axisLabel, rows: decodeTable(table) }, width);
    setChildren(element, createTableExports(stem, () => table), axisLabel ? createChartExport(stem, drawChart) : null);
  }
  for (const element of document.querySelectorAll(".summary-export")) {
    const run = DATA.runs[element.closest("[data-run]").dataset.run];
    element.append(createExportButton("LaTeX", "summary", "tex", () => run.latex));
  }
}
