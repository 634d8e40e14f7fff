// Draws charts as SVG with presentation attributes only, so that a saved chart needs no style sheet.

const CHART_FONT = { "font-family": "system-ui, sans-serif", "font-size": 12 };
const PLOT_HEIGHT = 200;
const LINE_HEIGHT = 20;
const TITLE_HEIGHT = 28;
const DASH_ARRAYS = new Map([["-.", "7 3 2 3"], [":", "2 3"], ["--", "6 4"]]);
const textContext = document.createElement("canvas").getContext("2d");

function measureText(text) {
  textContext.font = `${CHART_FONT["font-size"]}px ${CHART_FONT["font-family"]}`;
  return textContext.measureText(text).width;
}

/** Return round `ticks` that enclose `values`, and a function from a value to a position from `start` to `end`. */
function createScale(values, start, end, isLogarithmic = false) {
  const transform = isLogarithmic ? Math.log10 : (value) => value;
  const finiteValues = values.filter((value) => !isMissing(value)).map(transform);
  const minimum = Math.min(...finiteValues);
  const span = Math.max(...finiteValues) - minimum || Math.abs(minimum) || 1;
  const magnitude = 10 ** Math.floor(Math.log10(span / 5));
  const roundStep = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= span / 5.001);
  const step = isLogarithmic ? Math.max(1, roundStep) : roundStep;
  const first = Math.floor(minimum / step + 1e-9);
  const stepCount = Math.max(1, Math.ceil((minimum + span) / step - 1e-9) - first);
  const positions = Array.from({ length: stepCount + 1 }, (_, index) => (first + index) * step);
  return {
    ticks: positions.map((position) => (isLogarithmic ? 10 ** position : position)),
    locate: (value) => +(start + ((transform(value) / step - first) / stepCount) * (end - start)).toFixed(1),
  };
}

function formatTick(value) {
  return String(Number(value.toPrecision(6))).replace("-", "−");
}

function drawText(text, x, y, anchor, attributes = {}) {
  return createSvgElement("text", { x, y, "text-anchor": anchor, fill: "currentColor", ...attributes }, text);
}

function drawLine(x1, y1, x2, y2, attributes = { stroke: "currentColor", "stroke-opacity": 0.13 }) {
  return createSvgElement("line", { x1, y1, x2, y2, ...attributes });
}

function drawXAxis(scale, label, top, bottom) {
  const positions = scale.ticks.map(scale.locate);
  return [
    positions.map((x, index) => [
      drawLine(x, top, x, bottom),
      drawText(formatTick(scale.ticks[index]), x, bottom + 16, "middle"),
    ]),
    drawText(label, (positions[0] + positions.at(-1)) / 2, bottom + 35, "middle"),
  ];
}

/** A standalone chart has its title and a white background. */
function createChart(title, width, height, isStandalone, ...children) {
  const top = isStandalone ? -TITLE_HEIGHT : 0;
  const size = { width, height: height - top };
  const attributes = { ...size, ...CHART_FONT, viewBox: `0 ${top} ${width} ${size.height}`, role: "img" };
  return createSvgElement(
    "svg",
    { ...attributes, "aria-label": title, color: isStandalone && "#1c2128" },
    isStandalone && createSvgElement("rect", { ...size, y: top, fill: "white" }),
    isStandalone && drawText(title, 8, -8, "start", { "font-weight": "bold" }),
    children,
  );
}

function getStroke(run, method) {
  const [colour, pattern] = run.lineStyles.get(method);
  return { stroke: colour, "stroke-width": 2, "stroke-dasharray": DASH_ARRAYS.get(pattern), class: "series" };
}

function drawMarker(x, y, colour) {
  return createSvgElement("circle", { cx: x, cy: y, r: 4.5, fill: colour, class: "series" });
}

/** Lay the names out in rows from `top`, and return their elements and the height that the chart needs. */
function drawLegend(run, series, top, width) {
  let x = 8;
  let y = top;
  const elements = series.map(({ method, points }) => {
    const name = labelMethod(run, method);
    const itemWidth = measureText(name) + 40;
    if (x > 8 && x + itemWidth > width) {
      x = 8;
      y += LINE_HEIGHT;
    }
    const stroke = getStroke(run, method);
    const key = points.length === 1 ? drawMarker(x + 12, y, stroke.stroke) : drawLine(x, y, x + 20, y, stroke);
    const text = drawText(name, x + 25, y + 4, "start");
    x += itemWidth;
    return [key, text];
  });
  return { elements, height: y + LINE_HEIGHT / 2 };
}

/** Draw each of `series`, `{method, points, interval}`, as a line, or as a marker if it has one point. */
function drawXyChart(run, { title, xLabel, yLabel, series, isLogarithmic }, availableWidth, isStandalone) {
  const labels = [xLabel, ...series.map(({ method }) => labelMethod(run, method)), isStandalone ? title : ""];
  const width = Math.max(availableWidth, ...labels.map((label) => measureText(label) + 80));
  const bottom = 10 + Math.max(PLOT_HEIGHT, measureText(yLabel));
  const yValues = series.flatMap(({ points, interval = [] }) => [...points.map((point) => point[1]), ...interval]);
  const yScale = createScale(yValues, bottom, 10);
  const left = 32 + Math.max(...yScale.ticks.map((tick) => measureText(formatTick(tick))));
  const right = width - 20;
  const xScale = createScale(series.flatMap(({ points }) => points.map((point) => point[0])), left, right, isLogarithmic);
  const marks = series.map(({ method, points, interval = [null] }) => {
    const stroke = getStroke(run, method);
    // A point without an x value is a reference level across the chart.
    const positions = points.map(([x, y], index) => [
      x === null ? [left, right][index] : xScale.locate(x),
      yScale.locate(y),
    ]);
    if (points.length > 1) return createSvgElement("polyline", { points: positions.join(" "), fill: "none", ...stroke });
    const [x, y] = positions[0];
    const errorBar = !interval.includes(null) && drawLine(x, yScale.locate(interval[0]), x, yScale.locate(interval[1]), stroke);
    return [errorBar, drawMarker(x, y, stroke.stroke)];
  });
  const yAxis = yScale.ticks.map((tick) => [
    drawLine(left, yScale.locate(tick), right, yScale.locate(tick)),
    drawText(formatTick(tick), left - 6, yScale.locate(tick) + 4, "end"),
  ]);
  const yTitle = drawText(yLabel, -(bottom + 10) / 2, 14, "middle", { transform: "rotate(-90)" });
  const legend = drawLegend(run, series, bottom + 58, width);
  const xAxis = drawXAxis(xScale, xLabel, 10, bottom);
  return createChart(title, width, legend.height, isStandalone, xAxis, yAxis, yTitle, marks, legend.elements);
}

/** Draw a standalone chart of a ranking's `rows`: each method's mean and interval. */
function drawIntervalChart({ title, xLabel, rows }, minWidth) {
  const names = rows.map((row) => (row.control ? `${row.method} (control)` : row.method));
  const left = 20 + Math.max(...names.map(measureText));
  const width = Math.max(minWidth, left + measureText(xLabel) + 40);
  const bottom = LINE_HEIGHT * (rows.length + 1);
  const scale = createScale(rows.flatMap((row) => [row.mean, row.low, row.high]), left, width - 24);
  const marks = rows.map((row, index) => {
    const y = LINE_HEIGHT * (index + 1);
    const stroke = row.control ? "#8a929b" : "#0b62c4";
    return [
      drawText(names[index], left - 10, y + 4, "end"),
      drawLine(scale.locate(row.low ?? row.mean), y, scale.locate(row.high ?? row.mean), y, { stroke, "stroke-width": 2 }),
      drawMarker(scale.locate(row.mean), y, stroke),
    ];
  });
  return createChart(title, width, bottom + 46, true, drawXAxis(scale, xLabel, 6, bottom), marks);
}

/** Describe the chart of the curve `name`, from `[method, values]` pairs. */
function describeCurveChart(run, name, curves, yLabel) {
  const [title, xLabel] = run.curves.find((curve) => curve.name === name)?.labels ?? [name, "fraction of the steps"];
  const series = curves.map(([method, values]) => ({
    method,
    points: values.map((value, index) => [index / Math.max(1, values.length - 1), value]),
  }));
  return { title, term: name, xLabel, yLabel, series };
}

function describeCostChart({ metric, higherIsBetter, table }) {
  const series = decodeTable(table).map(({ method, control, mean, low, high, seconds }) =>
    control
      ? { method, points: [[null, mean], [null, mean]] }
      : { method, points: [[Math.max(seconds ?? 0, 1e-4), mean]], interval: [low, high] },
  );
  const yLabel = `${metric} (${describeDirection(higherIsBetter)})`;
  const xLabel = "seconds per sample (log scale)";
  return { title: `${metric} against cost`, term: metric, xLabel, yLabel, series, isLogarithmic: true };
}

/** Fill the visible `container` with a panel per chart. Each is drawn at its panel's width, so its text keeps its size. */
function renderCharts(run, container, charts) {
  const bodies = charts.map(() => createElement("div", { class: "chart" }));
  const panels = charts.map((chart, index) => {
    const tabulate = () => ({
      columns: ["method", chart.xLabel, chart.yLabel],
      rows: chart.series.flatMap(({ method, points }) => points.map((point) => [method, ...point])),
    });
    const buttons = [
      createExportButton("CSV", chart.title, "csv", () => formatCsv(tabulate())),
      createChartExport(chart.title, (width, isStandalone) => drawXyChart(run, chart, width, isStandalone)),
    ];
    return createPanel(createTerm(chart.term, chart.title), buttons, bodies[index]);
  });
  setChildren(container, panels);
  const widths = bodies.map((body) => body.clientWidth);
  charts.forEach((chart, index) => bodies[index].append(drawXyChart(run, chart, widths[index], false)));
}

function renderScoresView(run, section) {
  const container = section.querySelector("[data-cost-charts]");
  const costCharts = JSON.parse(container.dataset.costCharts).map(describeCostChart);
  const yLabel = `mean ${run.output} of the class`;
  const curveCharts = (run.curves ?? []).map(({ name, means }) => describeCurveChart(run, name, means, yLabel));
  renderCharts(run, container, [...curveCharts, ...costCharts]);
}
