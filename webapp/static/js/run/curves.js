// The figures of the run page. Each fetches its own curve, thinned by the server, and adds new steps to it.
import { Folding } from "./folding.js";
import { LazyChart } from "./lazy_chart.js";
import { read } from "./read.js";
import { Zoom } from "./zoom.js";

const SMOOTH_FROM_STEPS = 10;
const MOST_ADDED = 500;
const isHeldOut = (metric) => metric.startsWith("held_out");
const hasValues = (line) => line.values.some((value) => value != null);

export class RunCurves {
  /** The latest steps, of which a curve that is on its way may lack some. */
  arrived = [];

  constructor(run) {
    this.run = run;
    this.zoom = new Zoom(() => this.reload());
    this.marks = [...document.querySelectorAll("[data-change]")].map((row) => ({
      step: Number(row.dataset.change),
      text: [...row.querySelectorAll("code")].map((line) => line.textContent).join("; "),
    }));
    this.charts = [...document.querySelectorAll("[data-metric]")].map((figure) => this.chartOf(figure));
    this.charts[0].isEager = this.charts[1].isEager = true;
    this.folding = new Folding(run);
    document.querySelector("[data-metric=environment_reward]").hidden = run.environments.length < 2 || this.charts[0].figure.dataset.metric === "loss";
    this.revealHeldOut(run.evaluations.length > 0);
  }

  chartOf(figure) {
    const { metric } = figure.dataset;
    return new LazyChart(figure, {
      marks: this.marks,
      load: async () => {
        const curve = await read(`runs/${this.run.id}/curves/${metric}/`, this.zoom.query);
        if (!curve || isHeldOut(metric)) return curve;
        curve.added = 0;
        for (const step of this.arrived) this.extend(curve, step);
        return curve;
      },
      paint: (chart, curve) => chart.show(curve.steps, this.linesOf(figure, curve), curve.band),
      onZoom: (range) => this.zoom.set(range),
      onPick: (step, { ctrlKey, metaKey }) => {
        const url = `/runs/${this.run.id}/rollouts/?${isHeldOut(metric) ? "eval_step" : "step"}=${step}`;
        if (ctrlKey || metaKey) open(url);
        else location.assign(url);
      },
    });
  }

  linesOf(figure, { metric, lines, count }) {
    if (metric === "held_out") return [{ ...lines[0], name: "Reward", hue: 1 }];
    if ("smooth" in figure.dataset) {
      const faint = count >= SMOOTH_FROM_STEPS;
      const average = { name: "Smoothed", values: lines[0].smoothed, hue: 0 };
      return [{ ...lines[0], name: metric === "loss" ? "Loss" : "Reward", faint }, ...(faint ? [average] : [])];
    }
    if (!("series" in figure.dataset)) return lines;
    // An environment has one colour in every figure.
    const hueOf = (name) => (metric.includes("environment") ? this.run.environments.indexOf(name) : undefined);
    return lines.filter(hasValues).map((line) => ({ ...line, hue: hueOf(line.name) }));
  }

  revealHeldOut(hasResults) {
    document.getElementById("held-out-environments-chart").hidden = !hasResults || this.run.environments.length < 2;
  }

  addStep(step) {
    this.arrived = [...this.arrived.filter((each) => each.step < step.step).slice(-MOST_ADDED), step];
    this.folding.note(step);
    for (const chart of this.charts) {
      const curve = chart.data;
      if (!curve || chart.isStale || isHeldOut(curve.metric) || !this.extend(curve, step)) continue;
      chart.isChanged = true;
      // From time to time the server thins and smooths it anew, so that it never grows large.
      if (curve.added > Math.min(curve.count / 3 + 10, MOST_ADDED)) chart.isStale = true;
    }
  }

  addEvaluation() {
    this.revealHeldOut(true);
    for (const chart of this.charts) if (isHeldOut(chart.figure.dataset.metric)) chart.isStale = true;
  }

  /** False if the step is not the curve's to show, or is there already. */
  extend(curve, step) {
    if (!this.zoom.has(step.step) || step.step <= (curve.steps.at(-1) ?? 0)) return false;
    const value = step[curve.metric] ?? null;
    const named = new Map(typeof value === "number" ? [["", value]] : Object.entries(value ?? {}));
    for (const name of named.keys()) {
      if (curve.lines.some((line) => line.name === name)) continue;
      curve.lines.push({ name, values: curve.steps.map(() => curve.absent), smoothed: [] });
    }
    curve.steps.push(step.step);
    curve.count += 1;
    curve.added += 1;
    for (const { name, values, smoothed } of curve.lines) {
      const own = named.has(name) ? named.get(name) : named.size ? curve.absent : null;
      const mean = smoothed.findLast((each) => each != null) ?? own;
      values.push(own);
      smoothed.push(own == null ? null : mean + (own - mean) / Math.min(curve.count, curve.span));
    }
    return true;
  }

  draw() {
    this.folding.arrange();
    for (const chart of this.charts) chart.draw();
  }

  reload() {
    this.arrived = [];
    for (const chart of this.charts) chart.reload();
  }
}
