// Building the page. Text only ever goes in as text, since names come from the programs that were profiled.

/** @param {string} id */
export const byId = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children
 */
export function make(tag, attributes, ...children) {
  const element = document.createElement(tag);
  Object.entries(attributes).forEach(([name, value]) => element.setAttribute(name, value));
  element.append(...children);
  return element;
}

/** @param {HTMLElement} element @param {() => void} act */
export function actionable(element, act) {
  element.tabIndex = 0;
  element.onclick = act;
  element.onkeydown = (event) => {
    if (event.key === "Enter" && element.tagName !== "BUTTON") act();
  };
  return element;
}

/** @param {string} colour */
export function swatch(colour) {
  const element = make("span", { class: "swatch" });
  element.style.background = colour;
  return element;
}

/** Clears a canvas, and makes a unit one CSS pixel. @param {HTMLCanvasElement} canvas */
export function blank(canvas) {
  const { width, height } = canvas.getBoundingClientRect();
  [canvas.width, canvas.height] = [width, height].map((size) => Math.round(size * devicePixelRatio));
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  const style = getComputedStyle(canvas);
  pen.font = `12px ${style.fontFamily}`;
  return { pen, width, height, ink: style.color };
}

/** Without lines it is hidden. @param {MouseEvent} event @param {string[]} lines */
export function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = lines.length === 0;
  tip.replaceChildren(...lines.map((line) => make("div", {}, line.slice(0, 600))));
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - 580))}px`;
  tip.style.top = `${event.clientY + 18}px`;
}
