import { Chart } from "../run/chart.js";

const HELD_OUT = 1;
const REACH_PIXELS = 10;

/** Several lists of points on the one list of steps that a chart takes. A list has null where it lacks a step. */
function aligned(lists, field) {
  const steps = [...new Set(lists.flat().map((point) => point.step))].sort((one, other) => one - other);
  const byStep = lists.map((points) => new Map(points.map((point) => [point.step, point[field]])));
  return [steps, byStep.map((values) => steps.map((step) => values.get(step) ?? null))];
}

/** Held-out results have the colour that they have on the run's page. */
export function trainingAndHeldOut(training, heldOut, field) {
  const [steps, values] = aligned([training, heldOut], field);
  const lines = ["Training", "Held out"].map((name, hue) => ({ name, hue, values: values[hue] }));
  return [steps, lines.filter((line) => line.values.some((value) => value != null))];
}

/** Of the points at the step, and the held-out ones near the pointer, the nearest. Shift and Enter choose a held-out one. */
function picked({ plot, steps, lines }, step, event) {
  const points = lines.flatMap(({ hue, values }) => values.map((value, at) => ({ value, step: steps[at], isHeldOut: hue === HELD_OUT })));
  const drawn = points.filter(({ value }) => value != null);
  if (event.type !== "click") {
    const here = drawn.filter((point) => point.step === step);
    return event.shiftKey ? here.at(-1) : here[0];
  }
  const { left, top } = plot.over.getBoundingClientRect();
  const distance = (point) => Math.hypot(left + plot.valToPos(point.step, "x") - event.clientX, top + plot.valToPos(point.value, "y") - event.clientY);
  const near = drawn.filter((point) => point.step === step || (point.isHeldOut && distance(point) < REACH_PIXELS));
  // Where two coincide, the held-out one is drawn on top.
  return near.sort((one, other) => distance(one) - distance(other) || other.isHeldOut - one.isHeldOut)[0];
}

/** `open` is given the `step` of the point that was picked, and whether it `isHeldOut`. */
export function pickableChart(figure, unit, open) {
  const chart = new Chart(figure, unit, { onPick: (step, event) => open(picked(chart, step, event) ?? { step }) });
  return chart;
}
