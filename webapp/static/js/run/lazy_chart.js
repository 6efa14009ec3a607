// A chart that fetches and draws only while it is near the screen. One that `isEager` always does.
import { Chart } from "./chart.js";

const RETRY_MS = 3000;
const MARGIN = "300px";

export class LazyChart {
  isStale = true;

  /** `load` gives the data, or null if that failed. `paint` is given the chart and the data. */
  constructor(figure, { load, paint, ...handlers }) {
    Object.assign(this, { figure, load, paint, chart: new Chart(figure, figure.dataset.unit, handlers) });
    const notice = (entries) => {
      this.isNear = entries.at(-1).isIntersecting;
      this.draw();
    };
    new IntersectionObserver(notice, { rootMargin: MARGIN }).observe(figure);
  }

  reload() {
    this.isStale = true;
    this.draw();
  }

  async draw() {
    if (!(this.isNear || this.isEager) || this.isLoading) return;
    if (this.isStale) {
      Object.assign(this, { isStale: false, isLoading: true });
      const data = await this.load();
      this.isLoading = false;
      if (!data) return void setTimeout(() => this.reload(), RETRY_MS);
      Object.assign(this, { data, isChanged: true });
      if (this.isStale) queueMicrotask(() => this.draw());
    }
    if (this.isChanged) this.paint(this.chart, this.data);
    this.isChanged = false;
  }
}
