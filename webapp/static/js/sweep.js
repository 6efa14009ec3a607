// A sweep's curves: for each variant that is ticked, its mean over seeds within a band of one standard deviation.
import { element } from "./dom.js";
import { inUnit } from "./format.js";
import { Chart } from "./run/chart.js";
import { read } from "./run/read.js";

const RELOAD_MS = 5000;
const COLOURS = 7;
const DASHES = [undefined, [8, 4], [2, 3], [14, 4]];
const results = () => document.getElementById("sweep-results");
const ticks = () => [...results().querySelectorAll(".charted input")];

/** Its lines come in threes: a mean, and the low and the high edge of its band. */
class SpreadChart extends Chart {
  options() {
    const options = super.options();
    options.bands = [];
    for (let mean = 1; mean <= this.lines.length; mean += 3) {
      const { stroke } = options.series[mean];
      for (const edge of [mean + 1, mean + 2]) Object.assign(options.series[edge], { stroke: "transparent", points: { show: false } });
      options.bands.push({ series: [mean + 2, mean + 1], fill: () => stroke().replace(/\/ [\d.]+/, "/ 0.13") });
    }
    return options;
  }

  showLegend(pointed) {
    super.showLegend(pointed);
    const values = this.legend.querySelectorAll("strong");
    this.lines.filter((line) => !line.unlisted).forEach(({ std, count }, at) => {
      const last = count.findLastIndex((each, index) => each != null && index <= (pointed ?? Infinity));
      if (last < 0) return;
      values[at].after(element("small", {}, `${std[last] == null ? "" : `± ${inUnit(std[last], this.unit)}, `}n=${count[last]}`));
    });
  }
}

function paint(chart) {
  if (!chart.curves) return;
  const ticked = ticks().filter((tick) => tick.checked).map((tick) => Number(tick.value));
  const curves = chart.curves.filter(({ variant, steps }) => ticked.includes(variant) && steps.length);
  const [steps, ...columns] = curves.length ? uPlot.join(curves.map((each) => [each.steps, each.mean, each.std, each.count])) : [[]];
  const lines = curves.flatMap(({ variant, name }, at) => {
    const [values, std, count] = columns.slice(3 * at, 3 * at + 3);
    const edge = (sign) => ({ name: `${name} ${sign}`, unlisted: true, values: values.map((mean, step) => mean == null ? mean : mean + sign * (std[step] ?? 0)) });
    const dash = DASHES[Math.floor(variant / COLOURS) % DASHES.length];
    return [{ name, values, std, count, dash, hue: variant, dotted: chart.figure.dataset.metric === "held_out" }, edge(-1), edge(1)];
  });
  chart.box.dataset.empty = "No run has this so far.";
  chart.show(steps, lines);
}

/** Goes on until it has read the curves of a sweep that has ended. */
async function follow(chart) {
  const hasEnded = !results().hasAttribute("hx-get");
  const isWanted = !document.hidden || !chart.curves;
  const answer = isWanted && (await read(`sweeps/${results().dataset.sweep}/curves/`, { metric: chart.figure.dataset.metric }));
  if (answer) paint(Object.assign(chart, { curves: answer.variants }));
  if (!answer || !hasEnded) setTimeout(() => follow(chart), RELOAD_MS);
}

const charts = [...document.querySelectorAll("[data-metric]")].map((figure) => new SpreadChart(figure, figure.dataset.unit));
charts.forEach(follow);
for (const tick of ticks()) {
  tick.style.accentColor = `var(--series-${tick.value % COLOURS})`;
  tick.addEventListener("change", () => charts.forEach(paint));
}
