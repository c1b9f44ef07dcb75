"use strict";

function sortBy(table, heading) {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const words = heading.classList.contains("words");
  const rows = [...table.tBodies[0].rows].sort((one, other) => {
    const [a, b] = [one, other].map((row) => row.cells[heading.cellIndex]);
    if (words) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    // What was not measured goes last, whichever way the rest is sorted.
    const missing = (a.dataset.value === undefined) - (b.dataset.value === undefined);
    return missing || sign * (a.dataset.value - b.dataset.value) || 0;
  });
  table.tBodies[0].append(...rows);
}

function filter(table, query, count) {
  const wanted = query.toLowerCase().split(/\s+/);
  const rows = [...table.tBodies[0].rows];
  for (const row of rows) {
    const text = [...row.querySelectorAll(".words")].map((cell) => cell.textContent).join(" ");
    row.hidden = !wanted.every((word) => text.toLowerCase().includes(word));
  }
  count.value = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
}

for (const table of document.querySelectorAll("table.board")) {
  for (const heading of table.tHead.rows[0].cells) {
    heading.addEventListener("click", () => sortBy(table, heading));
  }
  const box = table.closest("section").querySelector(".filter");
  const [input, count] = box.querySelectorAll("input, output");
  input.addEventListener("input", () => filter(table, input.value, count));
  filter(table, input.value, count);
  box.hidden = false;
}

for (const dot of document.querySelectorAll("svg path[aria-label]")) {
  const tip = document.createElementNS(dot.namespaceURI, "title");
  tip.textContent = dot.getAttribute("aria-label");
  dot.append(tip);
}
