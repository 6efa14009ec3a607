// The curves of several runs, each run in its own colour.
import { LazyChart } from "./lazy_chart.js";
import { read } from "./read.js";
import { Zoom } from "./zoom.js";

const SMOOTH_FROM_STEPS = 30;
const DASHES = [undefined, [8, 4], [2, 3], [14, 4]];
const runs = JSON.parse(document.getElementById("overlaid").textContent)
  .map((run, hue) => ({ ...run, hue }))
  .filter((run) => run.trains);
const marks = runs.flatMap((run) => run.marks);
const zoom = new Zoom(() => charts.forEach((chart) => chart.reload()));

async function load(metric) {
  const curves = await Promise.all(runs.map((run) => read(`runs/${run.id}/curves/${metric}/`, { ...zoom.query, points: 600 })));
  return curves.includes(null) ? null : curves;
}

function paint(chart, curves) {
  const names = [...new Set(curves.flatMap((curve) => curve.lines.map((line) => line.name)))];
  const lines = curves.flatMap(({ metric, count, steps, lines: own }, at) =>
    own.flatMap(({ name, values, smoothed }) => {
      if (!values.some((value) => value != null)) return [];
      const { hue, name: run } = runs[at];
      const line = { steps, values, hue, name: name ? `${run} · ${name}` : run, dash: DASHES[names.indexOf(name) % DASHES.length] };
      if (metric.startsWith("held_out")) return [{ ...line, dotted: true }];
      if (count < SMOOTH_FROM_STEPS) return [line];
      // Several runs' raw values would hide each other, so they recede behind their averages.
      return [...(name ? [] : [{ ...line, faint: true, unlisted: true }]), { ...line, values: smoothed }];
    }),
  );
  const [steps, ...columns] = lines.length ? uPlot.join(lines.map((line) => [line.steps, line.values])) : [[]];
  chart.box.dataset.empty = "No run has this so far.";
  chart.show(steps, lines.map((line, at) => ({ ...line, values: columns[at] })));
}

const charts = [...document.querySelectorAll("[data-metric]")].map(
  (figure) => new LazyChart(figure, { load: () => load(figure.dataset.metric), paint, marks, onZoom: (range) => zoom.set(range) }),
);

document.getElementById("add-chart").addEventListener("submit", (event) => {
  event.preventDefault();
  const figure = document.querySelector(`[data-metric="${event.target.metric.value}"]`);
  figure.hidden = false;
  figure.parentElement.append(figure);
});
