// Enhancements only: the pages say everything without this script. It reads no text as markup.
"use strict";

function enableTheme(button) {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const isDark = () => (root.dataset.theme ? root.dataset.theme === "dark" : system.matches);
  const show = () => button.setAttribute("aria-pressed", isDark());
  button.addEventListener("click", () => {
    root.dataset.theme = isDark() ? "light" : "dark";
    show();
  });
  system.addEventListener("change", show);
  show();
  button.hidden = false;
}

// Where the clipboard is out of reach, the selection is left for the reader to copy.
function enableCopy(button) {
  const source = button.previousElementSibling;
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(source);
    try {
      await navigator.clipboard.writeText(source.textContent);
      button.textContent = "Copied";
    } catch {
      button.textContent = "Selected";
    }
  });
  button.addEventListener("blur", () => (button.textContent = "Copy"));
  button.hidden = false;
}

function enableHeatMap(figure) {
  const map = figure.querySelector(".map");
  const cursor = figure.querySelector(".cursor");
  const readout = figure.querySelector("output");
  const [layers, positions, errors] = ["layers", "positions", "errors"].map((name) =>
    map.dataset[name].split(" "),
  );
  const within = (list, i) => Math.max(0, Math.min(list.length - 1, Math.floor(i)));
  const meanings = { 0: "equal", inf: "not finite" };
  let row = Number(map.dataset.row ?? 0);
  let column = Number(map.dataset.column ?? 0);

  function moveTo(newRow, newColumn) {
    row = within(layers, newRow);
    column = within(positions, newColumn);
    cursor.setAttribute("x", column);
    cursor.setAttribute("y", row);
    cursor.setAttribute("visibility", "visible");
    const error = errors[row * positions.length + column];
    const meaning = meanings[error] ?? `relative error ${error}`;
    readout.textContent = `Layer ${layers[row]}, position ${positions[column]}: ${meaning}`;
  }

  const steps = {
    ArrowUp: [-1, 0],
    ArrowDown: [1, 0],
    ArrowLeft: [0, -1],
    ArrowRight: [0, 1],
    Home: [0, -Infinity],
    End: [0, Infinity],
  };
  map.addEventListener("keydown", (event) => {
    const step = steps[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    moveTo(row + step[0], column + step[1]);
  });
  map.addEventListener("pointermove", (event) => {
    const box = map.getBoundingClientRect();
    moveTo(
      ((event.clientY - box.top) / box.height) * layers.length,
      ((event.clientX - box.left) / box.width) * positions.length,
    );
  });
  map.addEventListener("focus", () => moveTo(row, column));
  map.setAttribute("role", "application"); // so that screen readers pass the arrow keys on
  map.tabIndex = 0;
  readout.hidden = false;
}

addEventListener("DOMContentLoaded", () => {
  enableTheme(document.getElementById("theme"));
  document.querySelectorAll(".copy").forEach(enableCopy);
  document.querySelectorAll(".heat").forEach(enableHeatMap);
});
