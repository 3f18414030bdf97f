// Zoom and search, inside the SVG file. Positions are percentages of the whole graph.
(() => {
  const SLACK = 0.0005;
  const button = /** @type {Element} */ (document.getElementById("search"));
  const boxes = [...document.querySelectorAll("#boxes svg")].map((element) => {
    const [left, width, top] = ["x", "width", "y"].map((name) =>
      parseFloat(element.getAttribute(name) ?? ""),
    );
    return { element, left, width, top, name: (element.firstChild?.textContent ?? "").split("\n")[0] };
  });

  /** @typedef {(typeof boxes)[number]} Box */

  /** @param {Box} inner @param {Box} outer */
  const holds = (outer, inner) =>
    outer.left - SLACK <= inner.left && inner.left + inner.width <= outer.left + outer.width + SLACK;

  /** @param {Box} target */
  function zoom(target) {
    for (const box of boxes) {
      const isCaller = box.top < target.top && holds(box, target);
      const isInside = box.top >= target.top && holds(target, box);
      box.element.setAttribute("display", isCaller || isInside ? "inline" : "none");
      box.element.setAttribute("x", `${isCaller ? 0 : ((box.left - target.left) * 100) / target.width}%`);
      box.element.setAttribute("width", `${isCaller ? 100 : (box.width * 100) / target.width}%`);
    }
  }

  function search() {
    const words = (prompt("Highlight the functions whose names contain:") ?? "").toLowerCase();
    /** @param {Box} box */
    const matches = (box) => box.name.toLowerCase().includes(words);
    boxes.forEach((box) => box.element.classList.toggle("dim", !matches(box)));
    let [share, end] = [0, 0];
    for (const box of boxes.filter(matches).sort((a, b) => a.left - b.left)) {
      share += Math.max(0, box.left + box.width - Math.max(end, box.left));
      end = Math.max(end, box.left + box.width);
    }
    button.textContent = words ? `Search (${share.toFixed(1)}% of what is drawn)` : "Search";
  }

  boxes.forEach((box) => box.element.addEventListener("click", () => zoom(box)));
  button.addEventListener("click", search);
})();
