// The table of functions or of their changes, and one function's callers, callees and lines.

import { actionable, byId, make, swatch } from "./dom.js";
import { addFilter } from "./filters.js";
import { change } from "./state.js";

/** @typedef {import("./state.js").State} State */
/** @typedef {{id: string, name: string, detail: string, place: string, colour: string}} Label */
/** @typedef {{percent: number, amount: string, margin: number | null}} Weight */
/** @typedef {{label: Label, self: Weight, cumul: Weight, recursion: string | null, state: string | null}} Row */
/** @typedef {{rows: Row[], more: number}} Rows */
/** @typedef {{rows: {label: Label, cells: string[], verdict: string}[], more: number}} Changes */
/** @typedef {{name: string, exactName: string, module: string, place: string, callers: Rows, callees: Rows, lines: Rows}} Details */

/** @param {Weight} weight */
function weightCell({ percent, amount, margin }) {
  const title = margin === null ? "" : `±${margin.toFixed(1)} points, with 95% confidence`;
  const parts = [make("span", { class: "muted" }, amount), make("b", {}, `${percent.toFixed(1)}%`)];
  const cell = make("td", { class: "weight", title }, ...parts);
  cell.style.setProperty("--share", `${percent}%`);
  return cell;
}

/** @param {Label} label @param {string | null} recursion @param {string | null} state */
function nameCell({ name, detail, place, colour }, recursion, state = null) {
  const texts = [state, recursion && `↻ ${recursion}`];
  const badge = texts.flatMap((text) => (text ? [make("span", { class: "badge" }, text)] : []));
  const where = make("span", { class: "muted" }, ` ${detail}`);
  return make("td", { title: [name, place, recursion].join("\n") }, swatch(colour), name, where, ...badge);
}

/** @param {Label} label @param {State} state @param {HTMLElement} row */
function selectable(label, state, row) {
  row.setAttribute("aria-selected", String(label.id === state.selected));
  return actionable(row, () => change({ selected: label.id }));
}

/** @param {HTMLElement[]} headings @param {HTMLElement[]} rows @param {number} more */
function table(headings, rows, more) {
  const note = rows.length === 0 ? "None." : more > 0 ? `${more} more; search narrows them.` : "";
  const rest = note
    ? [make("tr", {}, make("td", { class: "muted", colspan: `${headings.length}` }, note))]
    : [];
  return make(
    "table",
    {},
    make("thead", {}, make("tr", {}, ...headings)),
    make("tbody", {}, ...rows, ...rest),
  );
}

/** @param {string} name */
const heading = (name) => make("th", {}, name);

/** @param {string} name @param {string} sort @param {State} state */
function sorter(name, sort, state) {
  const cell = state.sort === sort ? make("th", { "aria-sort": "descending" }, `${name} ▾`) : heading(name);
  return actionable(cell, () => change({ sort }));
}

/** @param {HTMLElement[]} headings @param {Rows} rows @param {State} state */
function weights(headings, { rows, more }, state, showsRecursion = false) {
  const lines = rows.map((row) => {
    const name = nameCell(row.label, showsRecursion ? row.recursion : null, row.state);
    return selectable(row.label, state, make("tr", {}, weightCell(row.self), weightCell(row.cumul), name));
  });
  return table(headings, lines, more);
}

/** @param {Rows} functions @param {State} state */
export function showFunctions(functions, state) {
  const headings = [sorter("Self", "self", state), sorter("Cumulative", "cumul", state), heading("Function")];
  byId("functions").replaceChildren(weights(headings, functions, state, true));
}

/** @param {Changes} changes @param {State} state */
export function showChanges({ rows, more }, state) {
  const lines = rows.map(({ label, cells, verdict }) => {
    const numbers = [...cells, verdict].map((cell) => make("td", {}, cell));
    return selectable(label, state, make("tr", { class: verdict }, ...numbers, nameCell(label, null)));
  });
  const [now, other] = state.sort === "cumul" ? ["cumulative", "self"] : ["self", "cumul"];
  const last = actionable(heading(`Function, by ${now} time ⇄`), () => change({ sort: other }));
  const shown = table([...["Before", "After", "Change", "", ""].map(heading), last], lines, more);
  shown.className = "changes";
  byId("functions").replaceChildren(shown);
}

/** @param {Details | null} details @param {State} state */
export function showDetails(details, state) {
  if (!details) {
    const hint = "Choose a function, in the graph or the table, to see its callers, callees and lines.";
    return byId("details").replaceChildren(make("p", { class: "muted" }, hint));
  }
  const pattern = `^${details.exactName.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")}$`;
  const { module } = details;
  const actions = [
    ["Focus", "Only the stacks that have it", `focus=${pattern}`],
    ["Ignore", "Only the stacks without it", `ignore=${pattern}`],
  ];
  if (module) {
    actions.push(
      ["Only module", `Only the stacks that have ${module}`, `focus-module=${module}`],
      ["Without module", `Only the stacks without ${module}`, `ignore-module=${module}`],
    );
  }
  const buttons = actions.map(([name, title, term]) =>
    actionable(make("button", { title }, name), () => addFilter(term)),
  );
  const place = make("span", { class: "muted spacer", title: details.place }, details.place);
  /** @param {string} name */
  const headings = (name) => ["Self", "Cumulative", name].map(heading);
  const lines = details.lines.rows.map(({ label, self, cumul }) =>
    make("tr", {}, weightCell(self), weightCell(cumul), make("td", { title: label.place }, label.detail)),
  );
  byId("details").replaceChildren(
    make("div", { class: "bar" }, make("h2", {}, details.name), place, ...buttons),
    weights(headings("Called from"), details.callers, state),
    weights(headings("Calls"), details.callees, state),
    table(headings("Lines"), lines, details.lines.more),
  );
}
