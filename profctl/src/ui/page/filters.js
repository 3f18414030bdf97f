// The filters in force, and the menu of those that could be added.

import { actionable, byId, make } from "./dom.js";
import { change, read } from "./state.js";

/** @typedef {{key: string, values: {term: string, shown: string, percent: number}[]}} Facet */

const menu = /** @type {HTMLSelectElement} */ (byId("facets"));

/** A stack has one pattern of each kind, and any number of values for a label. @param {string} term */
export function addFilter(term) {
  const kind = /^(focus|ignore)=/.exec(term)?.[0];
  const kept = read().filters.filter((other) => other !== term && !(kind && other.startsWith(kind)));
  change({ filters: [...kept, term], zoom: "" });
}

/** @param {string[]} filters */
export function showFilters(filters) {
  const chips = filters.map((term) =>
    actionable(make("button", { title: `Remove ${term}` }, `× ${term}`), () =>
      change({ filters: filters.filter((other) => other !== term) }),
    ),
  );
  byId("filters").replaceChildren(...chips);
}

/** @param {Facet[]} facets */
export function showFacets(facets) {
  const groups = facets.map(({ key, values }) => {
    const options = values.map(
      ({ term, shown, percent }) => new Option(`${shown}  (${percent.toFixed(1)}%)`, term),
    );
    return make("optgroup", { label: key }, ...options);
  });
  menu.replaceChildren(new Option("+ Filter", ""), ...groups);
  menu.hidden = facets.length === 0;
}

menu.onchange = () => menu.value && addFilter(menu.value);
