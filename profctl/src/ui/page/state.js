// The view lives in the address, so that it can be bookmarked, shared and gone back to.

/** @typedef {[number, number]} Span Unix milliseconds. */

/** @param {string | null} text @returns {Span | null} */
function span(text) {
  const [, start, end] = /^(\d{1,15})-(\d{1,15})$/.exec(text ?? "") ?? [];
  return end ? [Number(start), Number(end)] : null;
}

export function read() {
  const fields = new URLSearchParams(location.hash.slice(1));
  return {
    /** What the timeline covers. */
    range: span(fields.get("range")),
    /** The part of it that is shown, and the part that this is compared with. */
    span: span(fields.get("span")),
    base: span(fields.get("base")),
    filters: fields.getAll("filters"),
    frames: fields.get("frames") ?? "mixed",
    mode: fields.get("mode") ?? "",
    tasks: fields.has("tasks"),
    sort: fields.get("sort") ?? "self",
    zoom: fields.get("zoom") ?? "",
    selected: fields.get("selected") ?? "",
    search: fields.get("search") ?? "",
  };
}

/** @typedef {ReturnType<typeof read>} State */

/** @param {Partial<State>} changes @param {boolean} isStep Whether the Back button undoes it. */
export function change(changes, isStep = true) {
  const fields = new URLSearchParams(location.hash.slice(1));
  for (const [name, value] of Object.entries(changes)) {
    fields.delete(name);
    const values =
      name === "filters" ? (changes.filters ?? []) : [Array.isArray(value) ? value.join("-") : value];
    values.forEach((each) => each && fields.append(name, String(each)));
  }
  if (isStep) location.hash = `${fields}`;
  else location.replace(`#${fields}`);
}
