// Draws a rescore's old and new means.
import { Chart } from "./run/chart.js";

const charts = new Map();

function draw() {
  const means = JSON.parse(document.getElementById("rescored-steps")?.textContent ?? "[]");
  for (const figure of document.querySelectorAll("[data-held-out]")) {
    const { heldOut } = figure.dataset;
    if (!charts.has(heldOut)) charts.set(heldOut, new Chart(figure));
    const own = means.filter((each) => String(each.held_out) === heldOut);
    charts.get(heldOut).show(own.map((each) => each.step), [
      { name: "As stored", values: own.map((each) => each.before), hue: 6 },
      { name: "Rescored", values: own.map((each) => each.after), hue: 0 },
    ]);
  }
}

draw();
document.addEventListener("htmx:afterSwap", draw);
