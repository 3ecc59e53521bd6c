// The table of classes, with search and sorting. There may be very many, so it draws only the first matches.
// Labels and names come from the user's data, so they are set with textContent and never parsed as HTML.
const classes = JSON.parse(document.getElementById("data").textContent);
const [search, count, more] = ["search", "count", "more"].map((id) => document.getElementById(id));
const table = document.getElementById("classes");
const FIRST_ROWS = 15;

// Each column's value for a class. A ratio is NaN where it would divide by zero.
const columns = {
  label: (i) => classes.label[i],
  rows: (i) => classes.rows[i],
  predicted: (i) => classes.predicted[i],
  precision: (i) => classes.right[i] / classes.predicted[i],
  recall: (i) => classes.right[i] / classes.rows[i],
  f1: (i) => (2 * classes.right[i]) / (classes.rows[i] + classes.predicted[i]),
};
const order = classes.label.map((_, i) => i);
let shown = FIRST_ROWS;
let searchable = null; // Each class's label and name in lower case, built at the first search.

function matches() {
  const query = search.value.trim().toLowerCase();
  if (!query) return order;
  searchable ??= classes.label.map((label, i) => `${label} ${classes.name[i]}`.toLowerCase());
  return order.filter((i) => searchable[i].includes(query));
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function rowOf(i) {
  const percent = (value) => (Number.isNaN(value) ? "" : `${(100 * value).toFixed(1)}%`);
  const label = element("td", "");
  label.append(element("bdi", classes.label[i]), " ", element("bdi", classes.name[i], "name"));
  const counts = [columns.rows, columns.predicted].map((column) => column(i).toLocaleString("en"));
  const ratios = [columns.precision, columns.recall, columns.f1].map((column) => percent(column(i)));
  const row = element("tr", "");
  row.append(label, ...[...counts, ...ratios].map((text) => element("td", text, "number")));
  return row;
}

function draw() {
  const found = matches();
  table.tBodies[0].replaceChildren(...found.slice(0, shown).map(rowOf));
  count.textContent = `${Math.min(shown, found.length)} of ${found.length.toLocaleString("en")}`;
  more.hidden = found.length <= shown;
}

function sortBy(heading) {
  const ascending = heading.getAttribute("aria-sort") !== "ascending";
  for (const other of table.querySelectorAll("th")) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const values = classes.label.map((_, i) => columns[heading.dataset.column](i));
  const compare = (a, b) => (ascending ? 1 : -1) * ((a > b) - (a < b));
  // Classes without a value come last. Among equals, those with most rows come first: the data is in
  // that order, so comparing the indices does it.
  const isMissing = (i) => Number.isNaN(values[i]);
  order.sort((i, j) => isMissing(i) - isMissing(j) || compare(values[i], values[j]) || i - j);
  draw();
}

search.addEventListener("input", () => {
  shown = FIRST_ROWS;
  draw();
});
more.addEventListener("click", () => {
  shown += 100;
  draw();
});
for (const heading of table.querySelectorAll("th")) heading.addEventListener("click", () => sortBy(heading));
draw();
