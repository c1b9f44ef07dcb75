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

// "lora/llama-r8" finds lora--llama-r8, and "x-lora" finds xlora.
const plain = (text) => text.toLowerCase().replace(/[^\p{L}\p{N} ]/gu, "");

function filter(query, count) {
  const wanted = plain(query).split(" ").filter(Boolean);
  for (const item of document.querySelectorAll("main [data-search]")) {
    item.hidden = !wanted.every((word) => plain(item.dataset.search).includes(word));
  }
  for (const section of document.querySelectorAll("section:has([data-search])")) {
    section.hidden = !section.querySelector("[data-search]:not([hidden])");
  }
  document.body.classList.toggle("filtered", wanted.length > 0);
  const all = [...document.querySelectorAll("tr[data-search]:has(a), .study")];
  count.value = `${all.filter((item) => !item.hidden).length} of ${all.length}`;
}

for (const table of document.querySelectorAll("table.board")) {
  for (const heading of table.tHead.rows[0].cells) {
    heading.addEventListener("click", () => sortBy(table, heading));
  }
}

const box = document.querySelector(".filter");
const [input, count] = box.querySelectorAll("input, output");
input.addEventListener("input", () => filter(input.value, count));
filter(input.value, count);
box.hidden = false;

for (const button of document.querySelectorAll(".command button")) {
  button.hidden = !navigator.clipboard;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
  });
}

function closePanel() {
  if (document.querySelector(".panel:target")) location.hash = "_";
}
document.addEventListener("keydown", (event) => event.key === "Escape" && closePanel());
document.addEventListener("click", (event) => event.target.matches(".panel") && closePanel());

for (const dot of document.querySelectorAll("svg path[aria-label]")) {
  const tip = document.createElementNS(dot.namespaceURI, "title");
  tip.textContent = dot.getAttribute("aria-label");
  dot.append(tip);
}
