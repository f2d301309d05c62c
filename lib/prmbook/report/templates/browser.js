// Shared by the three result browsers: data loading, DOM helpers, and navigation through a filtered list.
const getById = (id) => document.getElementById(id);
const getSelectedIndex = (id) => +getById(id).value;
const getScoreColor = (score) => `hsl(${120 * Math.max(score, 0)} 70% 86%)`;

function loadData() {
  const bytes = Uint8Array.from(atob(getById("data").textContent), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function addElement(parent, tag, text = "", className = "") {
  const element = parent.appendChild(Object.assign(document.createElement(tag), { className }));
  if (className === "maths") renderMaths(element, text);
  else element.textContent = text;
  return element;
}

function addCorrectnessMark(parent, isCorrect) {
  addElement(parent, "b", isCorrect ? " ✓ right" : " ✗ wrong", isCorrect ? "right" : "wrong");
}

function addProblem(container, item) {
  for (const src of item.images ?? []) Object.assign(addElement(container, "img"), { src, alt: "The problem's image" });
  if (item.problem) addElement(container, "div", item.problem, "maths");
  if (item.gold != null) addElement(container, "div", `Gold answer: ${wrapInDelimiters(item.gold)}`, "maths");
}

function setOptions(id, names) {
  getById(id).replaceChildren(...names.map((name, index) => new Option(name, index)));
}

// `settings` are the ids of the controls that change how an item is rendered; `filters`, of those that select items.
// `describeMissingRun` returns a message if the selected settings have no results, which then replaces the list.
function initBrowser({ items, noun, settings, filters, matchesFilters, renderItem, describeMissingRun = () => "" }) {
  const controls = [...settings, ...filters].map(getById);
  let current = null;
  let listedItems = [];

  function renderCurrent() {
    getById("shown").replaceChildren();
    getById("link").hidden = !current;
    if (!current) return;
    getById("solution").selectedIndex = listedItems.indexOf(current);
    const query = new URLSearchParams({ id: current.id });
    for (const control of controls) query.set(control.id, control.type === "checkbox" ? +control.checked : control.value);
    getById("link").href = `#${query}`;
    renderItem(getById("shown"), current);
  }

  // A setting change keeps the current item even if it no longer matches. A filter change moves to the next match.
  function updateList(keepCurrent) {
    const missingRun = describeMissingRun();
    for (const id of ["previous", "solution", "next"]) getById(id).disabled = Boolean(missingRun);
    if (missingRun) {
      setOptions("solution", []);
      getById("count").textContent = `0 of ${items.length} ${noun}`;
      getById("link").hidden = true;
      getById("shown").replaceChildren();
      addElement(getById("shown"), "p", missingRun);
      return;
    }
    const matches = new Set(items.filter(matchesFilters));
    if (!current || (!keepCurrent && !matches.has(current))) {
      const start = Math.max(items.indexOf(current), 0);
      current = [...items.slice(start), ...items].find((item) => matches.has(item));
    }
    listedItems = items.filter((item) => matches.has(item) || item === current);
    setOptions("solution", listedItems.map((item) => item.id));
    const note = current && !matches.has(current) ? "; this one is outside the filter" : "";
    getById("count").textContent = `${matches.size} of ${items.length} ${noun}${note}`;
    renderCurrent();
  }

  function selectItem(index) {
    current = listedItems[(index + listedItems.length) % listedItems.length];
    updateList(true);
  }

  function restoreFromHash() {
    const query = new URLSearchParams(location.hash.slice(1));
    const linkedItem = items.find((item) => item.id === query.get("id"));
    if (!linkedItem) return;
    for (const control of controls.filter(({ id }) => query.has(id))) {
      if (control.type === "checkbox") control.checked = query.get(control.id) === "1";
      else control.selectedIndex = Math.min(Math.max(+query.get(control.id) || 0, 0), control.length - 1);
    }
    current = linkedItem;
    updateList(true);
    getById("browser").scrollIntoView();
  }

  for (const control of controls) control.onchange = () => updateList(settings.includes(control.id));
  getById("solution").onchange = () => selectItem(getSelectedIndex("solution"));
  getById("previous").onclick = () => selectItem(listedItems.indexOf(current) - 1);
  getById("next").onclick = () => selectItem(listedItems.indexOf(current) + 1);
  addEventListener("hashchange", restoreFromHash);
  updateList(false);
  restoreFromHash();
}
