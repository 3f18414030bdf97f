// The flame graph. Only the rows in sight are drawn, so a stack can be any depth.

import { blank, byId, make, showTip, swatch } from "./dom.js";
import { change } from "./state.js";

/** @typedef {[id: string, label: number, depth: number, left: number, width: number, colour: string, numbers: string]} Box */
/** @typedef {{name: string, id: string | null, place: string | null, matches: boolean}} Label */
/** @typedef {{boxes: Box[], labels: Label[], legend: [string, string][]}} Flame */

const ROW = 19;
const canvas = /** @type {HTMLCanvasElement} */ (byId("flame"));
const scroller = byId("scroller");

/** @type {Box[][]} */
let rows = [];
/** @type {Label[]} */
let labels = [];
let view = { zoom: "", selected: "", search: "" };
let zoomDepth = 0;

/** @param {Flame} flame @param {typeof view} state */
export function showFlame(flame, state) {
  const hasMoved = state.zoom !== view.zoom;
  [rows, labels, view] = [[], flame.labels, state];
  flame.boxes.forEach((box) => (rows[box[2]] ??= []).push(box));
  zoomDepth = flame.boxes.find(([id]) => id === state.zoom)?.[2] ?? 0;
  byId("depths").style.height = `${rows.length * ROW}px`;
  byId("unzoom").hidden = zoomDepth === 0;
  byId("legend").replaceChildren(
    ...flame.legend.map(([meaning, colour]) => make("span", {}, swatch(colour), meaning)),
  );
  if (hasMoved) scroller.scrollTop = Math.max(0, zoomDepth - 3) * ROW;
  draw();
}

function draw() {
  canvas.style.height = `${scroller.clientHeight}px`;
  const { pen, width, height, ink } = blank(canvas);
  const character = pen.measureText("m").width;
  const first = Math.floor(scroller.scrollTop / ROW);
  for (const [, number, depth, left, part, colour] of rows.slice(first, first + height / ROW + 2).flat()) {
    const [label, x, y, wide] = [
      labels[number],
      left * width,
      depth * ROW - scroller.scrollTop,
      part * width,
    ];
    const isFaded = view.search ? !label.matches : depth < zoomDepth;
    pen.globalAlpha = isFaded ? 0.4 : 1;
    pen.fillStyle = colour;
    pen.fillRect(x, y, wide > 3 ? wide - 1 : wide, ROW - 1);
    pen.globalAlpha = 1;
    if (label.id === view.selected && wide > 3) {
      pen.strokeStyle = ink;
      pen.strokeRect(x + 0.5, y + 0.5, wide - 2, ROW - 2);
    }
    const room = Math.floor((wide - 8) / character);
    if (room < 2) continue;
    pen.fillStyle = isFaded ? ink : "#1b1f27";
    const text = label.name.length > room ? `${label.name.slice(0, room - 1)}…` : label.name;
    pen.fillText(text, x + 4, y + 13, wide - 6);
  }
}

/** @param {MouseEvent} event */
function boxAt(event) {
  const x = event.offsetX / canvas.clientWidth;
  const row = rows[Math.floor((event.offsetY + scroller.scrollTop) / ROW)];
  return row?.find(([, , , left, width]) => left <= x && x < left + width);
}

canvas.onmousemove = (event) => {
  const box = boxAt(event);
  canvas.style.cursor = box ? "pointer" : "";
  showTip(event, box ? [labels[box[1]].name, labels[box[1]].place ?? "", box[6]] : []);
};
canvas.onmouseleave = (event) => showTip(event, []);
canvas.onclick = (event) => {
  const box = boxAt(event);
  if (box) change({ zoom: box[2] === 0 ? "" : box[0], selected: labels[box[1]].id ?? "" });
};
byId("unzoom").onclick = () => change({ zoom: "" });
scroller.onscroll = draw;
new ResizeObserver(draw).observe(scroller);
