"use strict";

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const RESULT_LINK = 'a[href^="#result-"]';

// The view lives in the address's query, and the open panel in its fragment.
const view = new URLSearchParams(location.search);

function remember(key, values) {
  view.delete(key);
  for (const value of values) if (value) view.append(key, value);
  showAddress(location.hash);
}

function showAddress(fragment) {
  const address = new URL(location.href);
  address.search = view;
  address.hash = fragment;
  history.replaceState(null, "", address);
}

function sortBy(heading, order) {
  const body = heading.closest("table").tBodies[0];
  const sign = order === "descending" ? -1 : 1;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const words = heading.classList.contains("words");
  const rows = [...body.rows].sort((one, other) => {
    const [a, b] = [one, other].map((row) => row.cells[heading.cellIndex]);
    if (words) return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    // What was not measured goes last, whichever way the rest is sorted.
    const missing = (a.dataset.value === undefined) - (b.dataset.value === undefined);
    return missing || sign * (a.dataset.value - b.dataset.value) || 0;
  });
  body.append(...rows);
}

function setUpSorting() {
  for (const heading of all("table.board th")) {
    const key = `sort-${heading.closest("section").id}`;
    const name = heading.textContent;
    if (view.get(key) === name) sortBy(heading, "ascending");
    if (view.get(key) === `-${name}`) sortBy(heading, "descending");
    heading.addEventListener("click", () => {
      const down = heading.getAttribute("aria-sort") === "ascending";
      sortBy(heading, down ? "descending" : "ascending");
      remember(key, [down ? `-${name}` : name]);
    });
  }
}

// "lora/llama-r8" finds lora--llama-r8, and "x-lora" finds xlora.
const plain = (text) => text.toLowerCase().replace(/[^\p{L}\p{N} ]/gu, "");
const [input, count] = all(".filter input, .filter output");

function filter(query) {
  const wanted = plain(query).split(" ").filter(Boolean);
  for (const item of all("main [data-search]")) {
    item.hidden = !wanted.every((word) => plain(item.dataset.search).includes(word));
  }
  for (const section of all("section:has([data-search])")) {
    section.hidden = !section.querySelector("[data-search]:not([hidden])");
    const gone = all("tr[hidden] td:first-child a", section).map((link) => `${link.textContent},`);
    for (const dot of all("svg path[aria-label]", section)) {
      const about = dot.getAttribute("aria-label");
      dot.classList.toggle("faint", gone.some((name) => about.startsWith(name)));
    }
  }
  const results = all("tr[data-search]:has(a), .study");
  const shown = results.filter((item) => !item.hidden).length;
  count.value = `${shown} of ${results.length}`;
  document.getElementById("no-match").hidden = !wanted.length || shown > 0;
  input.value = query;
}

function setUpFilter() {
  filter(view.get("filter") ?? "");
  input.closest(".filter").hidden = false;
  input.addEventListener("input", () => {
    filter(input.value);
    remember("filter", [input.value]);
  });
}

// What a picked row shows, by label: its conditions, its cells, and then its config.
function factsOf(row) {
  const panel = document.querySelector(row.querySelector(RESULT_LINK).hash);
  const headings = all("th", row.closest("table")).map((heading) => heading.textContent);
  const figures = [...row.cells].map((cell, place) => {
    const aside = cell.querySelector("small")?.textContent;
    return [headings[place], aside ? `${cell.firstChild.textContent}(${aside})` : cell.textContent];
  });
  const config = (panel.querySelector("pre")?.textContent ?? "").split("\n").filter(Boolean);
  return {
    figures: new Map([["Measured on", panel.querySelector("p").textContent], ...figures.slice(1)]),
    config: new Map(config.map((line) => line.split(/: (.*)/, 2))),
  };
}

function showSideBySide(rows) {
  const section = document.getElementById("picked");
  const table = section.querySelector("table");
  const facts = rows.map(factsOf);
  table.replaceChildren();
  const head = table.createTHead().insertRow();
  for (const content of ["", ...rows.map((row) => row.querySelector(RESULT_LINK).cloneNode(true))]) {
    head.appendChild(document.createElement("th")).append(content);
  }
  const body = table.createTBody();
  for (const part of ["figures", "config"]) {
    for (const label of new Set(facts.flatMap((each) => [...each[part].keys()]))) {
      const values = facts.map((each) => each[part].get(label) ?? "-");
      const differ = new Set(values).size > 1;
      if (label === "Measured on") section.querySelector(".warning").hidden = !differ;
      if (!differ && (part === "config" || label === "Measured on")) continue;
      const line = body.insertRow();
      for (const text of [label, ...values]) line.insertCell().textContent = text;
    }
  }
  const bar = document.querySelector(".picks");
  bar.firstChild.textContent = `See ${rows.length} side by side`;
  section.hidden = bar.hidden = !rows.length;
}

function setUpPicking() {
  const boxes = all(`main td:first-child ${RESULT_LINK}`).map((link) => {
    const box = Object.assign(document.createElement("input"), { type: "checkbox" });
    box.value = `${link.closest("section").id}:${link.textContent}`;
    box.checked = view.getAll("pick").includes(box.value);
    box.setAttribute("aria-label", `Pick ${link.textContent}`);
    link.before(box);
    return box;
  });
  const picked = () => boxes.filter((box) => box.checked);
  const show = () => showSideBySide(picked().map((box) => box.closest("tr")));
  const changed = () => {
    show();
    remember("pick", picked().map((box) => box.value));
  };
  for (const box of boxes) box.addEventListener("change", changed);
  document.querySelector(".picks button").addEventListener("click", () => {
    for (const box of boxes) box.checked = false;
    changed();
  });
  show();
}

function keepFocusIn(panel, event) {
  const stops = all("a, button:not([hidden])", panel);
  const [edge, other] = event.shiftKey ? [stops[0], stops.at(-1)] : [stops.at(-1), stops[0]];
  if (event.key === "Tab" && document.activeElement === edge) {
    event.preventDefault();
    other.focus();
  }
}

function setUpPanels() {
  const targetOf = (place) => document.getElementById(place.hash.slice(1));
  const follow = () => {
    const target = targetOf(location);
    for (const panel of all(".panel[open]")) if (panel !== target) panel.close();
    if (target?.matches(".panel:not([open])")) target.showModal();
  };
  for (const panel of all(".panel")) {
    panel.addEventListener("keydown", (event) => keepFocusIn(panel, event));
    panel.addEventListener("close", () => targetOf(location) === panel && showAddress(""));
  }
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    const target = link && targetOf(link);
    if (event.target.matches(".panel, .close")) {
      event.preventDefault();
      event.target.closest(".panel").close();
    } else if (target?.matches(".panel")) {
      event.preventDefault();
      showAddress(link.hash);
      follow();
    } else if (target?.hidden) {
      filter("");
      remember("filter", []);
    }
  });
  addEventListener("hashchange", follow);
  document.body.classList.add("scripted");
  follow();
}

setUpSorting();
setUpFilter();
setUpPicking();
setUpPanels();

for (const button of all(".command button")) {
  button.hidden = !navigator.clipboard;
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(button.previousElementSibling.textContent);
    button.textContent = "Copied";
  });
}

for (const dot of all("svg path[aria-label]")) {
  const tip = document.createElementNS(dot.namespaceURI, "title");
  tip.textContent = dot.getAttribute("aria-label");
  dot.append(tip);
}
