// Keeps the Metrics tab to the charts that have something to show.
// A metric that was never measured has none, and one with the same value at every step is folded away.
import { setText } from "../dom.js";
import { read } from "./read.js";

const isMeasured = (value) => (typeof value === "object" ? Object.values(value ?? {}).some(isMeasured) : value !== undefined);
/** A line that a step does not list counts as 0 there. */
const keyOf = (value) => JSON.stringify(typeof value === "object" ? Object.entries(value).filter(([, each]) => each).sort() : value);

export class Folding {
  constructor(run) {
    const panel = document.getElementById("metrics");
    this.fold = document.getElementById("steady");
    this.entries = [...panel.querySelectorAll("[data-metric]")].map((figure, order) => {
      figure.style.order = order;
      return { figure, metric: figure.dataset.metric, home: figure.parentElement, values: new Set() };
    });
    for (const step of run.steps) this.note(step);
    this.arrange();
    if (run.steps.length >= run.status.step) return;
    const observer = new IntersectionObserver((seen) => {
      if (!seen.at(-1).isIntersecting) return;
      observer.disconnect();
      this.readWholeRun(run.id);
    });
    observer.observe(panel);
  }

  /** The page came with only the ends of a long run. A thinned curve keeps any spike between them. */
  async readWholeRun(id) {
    for (const entry of this.entries.filter(({ values }) => values.size < 2)) {
      const curve = await read(`runs/${id}/curves/${entry.metric}/`, { points: 10 });
      const counts = curve?.lines.map((line) => new Set(line.values.filter((value) => value != null)).size) ?? [2];
      const isSporadic = curve?.absent === 0 && curve.lines.some(({ values }) => values.includes(null) && values.some(Boolean));
      entry.count = isSporadic ? 2 : Math.max(0, ...counts);
      this.arrange();
    }
  }

  note(step) {
    for (const entry of this.entries) {
      const value = step[entry.metric];
      entry.isMeasured ||= isMeasured(value);
      if (value != null && entry.values.size < 2) entry.values.add(keyOf(value));
    }
  }

  arrange() {
    const folded = [];
    for (const { figure, home, values, isMeasured, count = 0 } of this.entries) {
      figure.hidden = !isMeasured && !count;
      const isSteady = !figure.hidden && Math.max(values.size, count) < 2;
      const place = isSteady ? this.fold.lastElementChild : home;
      if (figure.parentElement !== place) place.append(figure);
      if (isSteady) folded.push(figure.querySelector("h3").textContent);
    }
    for (const { home } of this.entries) home.parentElement.hidden = !home.querySelector("figure:not([hidden])");
    this.fold.hidden = !folded.length;
    setText("steady-names", folded.join(", "));
    document.getElementById("no-metrics").hidden = this.entries.some(({ figure }) => !figure.hidden);
  }
}
