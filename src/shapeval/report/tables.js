// Panels, sortable tables and pagination.

const TEXT_COLLATOR = new Intl.Collator("en", { numeric: true });

function createPanel(title, buttons, ...children) {
  const exports = createElement("div", { class: "exports" }, buttons);
  const header = createElement("header", {}, createElement("h3", {}, title), exports);
  return createElement("article", { class: "panel" }, header, children);
}

function createNote(...children) {
  return createElement("p", { class: "muted" }, children);
}

/** Sort a copy of `rows` by `getKey`, stably. Rows without a key come last in both directions. */
function sortRows(rows, getKey, isDescending) {
  const keyed = rows.map((row) => ({ row, key: getKey(row) }));
  const present = keyed.filter(({ key }) => !isMissing(key));
  const compare = typeof present[0]?.key === "string" ? TEXT_COLLATOR.compare : (first, second) => first - second;
  present.sort((first, second) => (isDescending ? -1 : 1) * compare(first.key, second.key));
  return [...present, ...keyed.filter(({ key }) => isMissing(key))].map(({ row }) => row);
}

/** Split an order such as `-confidence` into its `field` and its direction. */
function parseOrder(order) {
  return { field: order.replace(/^-/, ""), isDescending: order.startsWith("-") };
}

/** Describe the header of a column that sorts by `field`, where `order` is the value of `parameter`. */
function describeSort(parameter, order, field) {
  const directions = new Map([[field, "ascending"], [`-${field}`, "descending"]]);
  return { direction: directions.get(order), changes: { [parameter]: order === field ? `-${field}` : field } };
}

function createHeaderCell({ title, term, className, sort }) {
  let content = term ? createTerm(term, title) : title;
  if (sort) {
    const attributes = { class: term && "term", "data-term": term, "data-focus-key": `sort ${title}` };
    content = createLink(sort.changes, attributes, title);
  }
  return createElement("th", { scope: "col", class: className, "aria-sort": sort?.direction }, content);
}

/** Each of `columns` has a `title` and a function `render(row)`, and may have a `term`, a `className` and a `sort`. */
function createTable(columns, rows) {
  const bodyRows = rows.map((row) =>
    createElement(
      "tr",
      { class: "item" },
      columns.map(({ className, render }, index) => createElement(index ? "td" : "th", { class: className }, render(row))),
    ),
  );
  const header = createElement("thead", {}, createElement("tr", {}, columns.map(createHeaderCell)));
  const table = createElement("table", {}, header, createElement("tbody", {}, bodyRows));
  return createElement("div", { class: "scroll" }, table);
}

/**
 * Render the first of `items` with `renderItems`, and a button that shows more and focuses the first new `.item`.
 * The number shown is stored in `parameter`.
 */
function createPagedList(parameter, pageSize, items, renderItems) {
  const shownCount = Math.min(items.length, readInteger(parameter, 0) || pageSize);
  const showMore = () => {
    navigate({ [parameter]: shownCount + pageSize }, { replace: true });
    const list = document.querySelector(`.view.active [data-list=${parameter}]`);
    list.querySelectorAll(".item")[shownCount].querySelector("a").focus();
  };
  const text = `Show more (${shownCount.toLocaleString("en")} of ${items.length.toLocaleString("en")} shown)`;
  const button = shownCount < items.length && createElement("button", { type: "button", class: "more", click: showMore }, text);
  return createElement("div", { "data-list": parameter }, renderItems(items.slice(0, shownCount)), button);
}
