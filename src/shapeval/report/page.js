// Starts the page, and renders the view that the address selects.

const VIEW_RENDERERS = {
  summary: renderSummaryView,
  scores: renderScoresView,
  classes: renderClassesView,
  samples: renderSamplesView,
};
const renderedKeys = new Map();

/** Return whether the address, apart from `ignoredParameters`, or the width has changed since `part` was rendered. */
function needsRendering(part, ignoredParameters) {
  const key = `${innerWidth} ${buildAddress(clearParameters(ignoredParameters))}`;
  const hasChanged = renderedKeys.get(part) !== key;
  renderedKeys.set(part, key);
  return hasChanged;
}

/** Show the selected view of `run`, and return its section. */
function renderView(run) {
  const tabs = [...document.querySelectorAll("nav [data-view]")];
  const view = readChoice("view", tabs.map((tab) => tab.dataset.view));
  for (const tab of tabs) tab.ariaCurrent = tab.dataset.view === view ? "page" : null;
  const runSelect = document.querySelector("[name=run]");
  if (runSelect) runSelect.value = run.name;
  for (const element of document.querySelectorAll(".run-heading")) {
    element.hidden = view === "comparison" || Number(element.dataset.run) !== run.index;
  }
  const sections = [...document.querySelectorAll(".view")];
  const section = sections.find(({ dataset }) => dataset.view === view && Number(dataset.run ?? run.index) === run.index);
  for (const other of sections) other.classList.toggle("active", other === section);
  for (const details of section.querySelectorAll(".more-scores")) details.open = readParameters().has("more");
  if (needsRendering("view", VIEWER_PARAMETERS)) VIEW_RENDERERS[view]?.(run, section);
  return section;
}

/** Bind the links of the template. Their `data-filters` select samples, and their `data-changes` anything else. */
function bindTemplateLinks(section) {
  for (const link of [...document.querySelectorAll("nav a"), ...section.querySelectorAll("[data-changes], [data-filters]")]) {
    const { changes, filters, view } = link.dataset;
    if (view) bindLink(link, { view });
    else bindLink(link, filters ? selectSamples(JSON.parse(filters)) : JSON.parse(changes));
  }
}

/** If rendering has removed or hidden the `focused` element, focus its replacement or else the view. */
function restoreFocus(focused, section) {
  if (focused === document.body || focused.checkVisibility() || viewer.contains(focused)) return;
  const container = viewer.open ? viewer : section;
  const candidates = [...container.querySelectorAll("[data-focus-key]")];
  const replacement = candidates.find((element) => element.dataset.focusKey === focused.dataset.focusKey);
  (replacement ?? container).focus({ preventScroll: true });
}

function renderPage() {
  const run = getCurrentRun();
  const focused = document.activeElement;
  const opacity = readOpacity(run);
  updateTooltip(null);
  document.documentElement.style.setProperty("--map-opacity", opacity / 100);
  viewer.querySelector("[name=opacity]").value = opacity;
  const section = renderView(run);
  bindTemplateLinks(section);
  if (needsRendering("viewer", ["opacity"])) renderViewer(run);
  restoreFocus(focused, section);
}

function initializePage() {
  initializeColourBars();
  initializeTerms();
  initializeExports();
  initializeViewer();
  for (const form of document.querySelectorAll("form[data-resets]")) bindForm(form, form.dataset.resets.split(" "));
  for (const summary of document.querySelectorAll("details.more-scores > summary")) {
    summary.addEventListener("click", (event) => {
      event.preventDefault();
      navigate({ more: summary.parentNode.open ? null : 1 }, { replace: true });
    });
  }
  document.querySelector("nav form")?.addEventListener("input", () => {
    if (document.querySelector(".view.active").dataset.view === "comparison") navigate({ view: "summary" }, { replace: true });
  });
  addEventListener("hashchange", renderPage);
  addEventListener("resize", renderPage);
  addEventListener("pageshow", renderPage);
  renderPage();
}

initializePage();
