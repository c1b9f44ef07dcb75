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
  history.replaceState(history.state, "", address);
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

// An experiment may have two rows: one beside PEFT's figures, and one in the first leaderboard.
// They have the same key, so that every control treats them as one.
const ROWS = "main section:not(#history) tr[data-search]";
const nameOf = (row) => (row.cells[0].querySelector("a") ?? row.cells[0]).textContent;

function keyOf(row) {
  const section = row.closest("section").id;
  const isOfASweep = section === "sweeps";
  const name = isOfASweep ? row.querySelector(RESULT_LINK).hash : nameOf(row);
  return `${section === "published" ? "group-1" : section}:${name}`;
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
    const gone = all("tr[hidden]", section).map((row) => `${nameOf(row)},`);
    for (const dot of all("svg path[aria-label]", section)) {
      const about = dot.getAttribute("aria-label");
      dot.classList.toggle("faint", gone.some((name) => about.startsWith(name)));
    }
  }
  const countOf = (items) => new Set(items.map((item) => item.id || keyOf(item))).size;
  const results = all(`${ROWS}, .study`);
  const shown = countOf(results.filter((item) => !item.hidden));
  count.value = `${shown} of ${countOf(results)}`;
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

function cellsOf(row) {
  const headings = all("th", row.closest("table")).map((heading) => heading.textContent);
  return [...row.cells].slice(1).map((cell) => {
    const aside = cell.querySelector("small")?.textContent;
    const text = aside ? `${cell.firstChild.textContent}(${aside})` : cell.textContent;
    return [headings[cell.cellIndex], text];
  });
}

// What the rows of one picked experiment show, by label: conditions, cells, warnings and config.
function factsOf(rows) {
  const link = rows.map((row) => row.cells[0].querySelector(RESULT_LINK)).find(Boolean);
  const facts = { name: link?.cloneNode(true) ?? nameOf(rows[0]), figures: new Map(), config: new Map() };
  const panel = link && document.querySelector(link.hash);
  if (panel) facts.figures.set("Measured on", panel.querySelector("p").textContent);
  for (const [label, text] of rows.flatMap(cellsOf)) facts.figures.set(label, text);
  if (!panel) return facts;
  const warnings = all(".warning", panel).map((warning) => warning.textContent);
  if (warnings.length) facts.figures.set("Warnings", warnings.join(" "));
  const config = (panel.querySelector("pre")?.textContent ?? "").split("\n").filter(Boolean);
  facts.config = new Map(config.map((line) => line.split(/: (.*)/, 2)));
  return facts;
}

function showSideBySide(keys) {
  const section = document.getElementById("picked");
  const table = section.querySelector("table");
  const facts = keys.map((key) => factsOf(all(ROWS).filter((row) => keyOf(row) === key)));
  table.replaceChildren();
  const head = table.createTHead().insertRow();
  for (const content of ["", ...facts.map((each) => each.name)]) {
    head.appendChild(document.createElement("th")).append(content);
  }
  const conditions = new Set(facts.map((each) => each.figures.get("Measured on")).filter(Boolean));
  section.querySelector(".warning").hidden = conditions.size < 2;
  const body = table.createTBody();
  for (const part of ["figures", "config"]) {
    for (const label of new Set(facts.flatMap((each) => [...each[part].keys()]))) {
      const values = facts.map((each) => each[part].get(label) ?? "-");
      if (label === "Measured on" && conditions.size < 2) continue;
      if (part === "config" && new Set(values).size < 2) continue;
      const line = body.insertRow();
      for (const text of [label, ...values]) line.insertCell().textContent = text;
    }
  }
  const bar = document.querySelector(".picks");
  bar.firstChild.textContent = `See ${keys.length} side by side`;
  section.hidden = bar.hidden = !keys.length;
}

function setUpPicking() {
  const boxes = all(ROWS).map((row) => {
    const box = Object.assign(document.createElement("input"), { type: "checkbox" });
    box.value = keyOf(row);
    box.checked = view.getAll("pick").includes(box.value);
    box.setAttribute("aria-label", `Pick ${nameOf(row)}`);
    row.cells[0].prepend(box);
    return box;
  });
  const picked = () => [...new Set(boxes.filter((box) => box.checked).map((box) => box.value))];
  const show = () => showSideBySide(picked());
  const changed = () => {
    show();
    remember("pick", picked());
  };
  for (const box of boxes) {
    box.addEventListener("change", () => {
      for (const twin of boxes) if (twin.value === box.value) twin.checked = box.checked;
      changed();
    });
  }
  document.querySelector(".picks button").addEventListener("click", () => {
    for (const box of boxes) box.checked = false;
    changed();
  });
  show();
}

function keepFocusIn(panel, event) {
  const stops = all("a, button:not([hidden]), .scroll", panel);
  const [edge, other] = event.shiftKey ? [stops[0], stops.at(-1)] : [stops.at(-1), stops[0]];
  if (event.key === "Tab" && document.activeElement === edge) {
    event.preventDefault();
    other.focus();
  }
}

function setUpPanels() {
  const targetOf = (place) => document.getElementById(place.hash.slice(1));
  const follow = () => {
    // Back brings an older address. The picks and the filter on the screen stay, so it gets those.
    showAddress(location.hash);
    const target = targetOf(location);
    const closing = all(".panel[open]").filter((panel) => panel !== target);
    for (const panel of closing) panel.close();
    if (target?.matches(".panel:not([open])")) target.showModal();
    if (closing.length && target?.matches("section") && !history.state?.wasLeftForAPanel) {
      // A link in the panel led here. Closing it has sent the focus back to the row that opened it.
      target.tabIndex = -1;
      target.focus({ preventScroll: true });
      target.scrollIntoView();
    }
  };
  const leave = () => (history.state?.isPanel ? history.back() : showAddress(""));
  for (const panel of all(".panel")) {
    panel.addEventListener("keydown", (event) => keepFocusIn(panel, event));
    panel.addEventListener("close", () => targetOf(location) === panel && leave());
  }
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a");
    const target = link && targetOf(link);
    if (event.target.matches(".panel, .close")) {
      event.preventDefault();
      event.target.closest(".panel").close();
    } else if (target?.matches(".panel")) {
      event.preventDefault();
      // A panel is a step in the history, so that Back closes it.
      history.replaceState({ ...history.state, wasLeftForAPanel: true }, "");
      history.pushState({ isPanel: true }, "", link.hash);
      follow();
    } else if (target?.hidden) {
      filter("");
      remember("filter", []);
    }
  });
  addEventListener("popstate", follow);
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
