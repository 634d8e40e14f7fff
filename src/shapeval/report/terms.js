// Shows the definition of a term, score or method when its element is hovered, focused or tapped.

const TOOLTIP_MARGIN = 8;
const tooltip = document.getElementById("tooltip");
let tooltipAnchor = null;

/** Look `term` up in the run that `element` belongs to, then in the other runs, then in the general terms. */
function findDefinition(term, element = null) {
  const run = DATA.runs[element?.closest("[data-run]")?.dataset.run ?? getCurrentRun().index];
  const glossaries = [run.glossary, ...DATA.runs.map((other) => other.glossary), DATA.terms];
  return glossaries.flat().find(([name]) => name === term)?.[1];
}

function createTerm(term, text = term) {
  return createElement("span", { class: "term", tabindex: 0, "data-term": term }, text);
}

/** Mark the first occurrence of each term in the text of `element`. A control's name is also an ordinary word. */
function markTerms(element, run) {
  const names = [...run.glossary, ...DATA.terms].map(([name]) => name).filter((name) => !run.controls.includes(name));
  const alternatives = names
    .sort((first, second) => second.length - first.length)
    .map((name) => name.replace(/[.*+?^${}()|[\]\\]/g, "\\$&"));
  const parts = element.textContent.split(new RegExp(`(?<![\\w@-])(${alternatives.join("|")})(?![\\w@-])`));
  const isFirstMatch = (part, index) => index % 2 === 1 && parts.indexOf(part) === index;
  setChildren(element, parts.map((part, index) => (isFirstMatch(part, index) ? createTerm(part) : part)));
}

function positionTooltip() {
  if (!tooltipAnchor) return;
  const anchorBox = tooltipAnchor.getBoundingClientRect();
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - TOOLTIP_MARGIN;
  const below = anchorBox.bottom + TOOLTIP_MARGIN;
  const above = anchorBox.top - TOOLTIP_MARGIN - tooltip.offsetHeight;
  tooltip.style.left = `${Math.max(TOOLTIP_MARGIN, Math.min(anchorBox.left, maxLeft))}px`;
  tooltip.style.top = `${below + tooltip.offsetHeight > innerHeight ? above : below}px`;
}

/** Show the definition of the term that contains `target`, or hide the tooltip if there is none. */
function updateTooltip(target) {
  tooltipAnchor?.removeAttribute("aria-describedby");
  tooltipAnchor = target?.closest?.("[data-term]") ?? null;
  const definition = tooltipAnchor && findDefinition(tooltipAnchor.dataset.term, tooltipAnchor);
  tooltip.togglePopover(false);
  if (!definition) return;
  tooltipAnchor.setAttribute("aria-describedby", tooltip.id);
  tooltip.textContent = definition;
  tooltip.togglePopover(true);
  positionTooltip();
}

function initializeTerms() {
  for (const element of document.querySelectorAll("[data-run] .prose")) {
    markTerms(element, DATA.runs[element.closest("[data-run]").dataset.run]);
  }
  for (const type of ["mouseover", "focusin"]) document.addEventListener(type, (event) => updateTooltip(event.target));
  document.addEventListener("scroll", positionTooltip, { capture: true, passive: true });
  document.addEventListener("keydown", (event) => event.key === "Escape" && updateTooltip(null));
}
