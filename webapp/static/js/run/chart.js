// One figure: a uPlot of lines over steps, and a legend of the latest values or those under the pointer.
// A click or Enter picks a step, and a drag or + zooms, where the page gives `onPick` and `onZoom`.
// Each of `marks` is a dashed line at its `step`, whose `text` is the tooltip there.
import { element } from "../dom.js";
import { inUnit, tick } from "../format.js";

const SERIES_COLOURS = 7;
const DRAG_PIXELS = 5;
const STEP_TICKS = [1, 10, 100, 1e3, 1e4, 1e5, 1e6].flatMap((power) => [power, 2 * power, 5 * power]);
const resolved = new Map();
addEventListener("themechange", () => resolved.clear());

/** A canvas cannot read CSS variables, so an element resolves them. */
function colour(variable, opacity = 1) {
  if (!resolved.has(variable)) {
    const probe = document.body.appendChild(element("i", { hidden: true }));
    probe.style.color = `var(${variable})`;
    resolved.set(variable, getComputedStyle(probe).color.match(/[\d.]+/g).slice(0, 3).join(" "));
    probe.remove();
  }
  return `rgb(${resolved.get(variable)} / ${opacity})`;
}

const hueOf = (line, index) => `--series-${(line.hue ?? index) % SERIES_COLOURS}`;

/** Where lines with different steps were joined, one that lacks a step has `undefined`, and shows its last value with that value's step. */
const lastUpTo = (values, at) => values.findLastIndex((value, index) => index <= at && value !== undefined);

export class Chart {
  constructor(figure, unit = "number", { onPick, onZoom, marks = [] } = {}) {
    Object.assign(this, { figure, unit, onPick, onZoom, marks, box: figure.querySelector(".plot") });
    this.legend = element("p", { className: "legend" });
    this.box.before(this.legend);
    new ResizeObserver(() => this.box.clientWidth && this.plot?.setSize(this.size())).observe(this.box);
    addEventListener("themechange", () => this.plot?.redraw(false));
    if (onPick || onZoom) this.listen();
  }

  listen() {
    const title = this.figure.querySelector("h3").textContent;
    const keys = `Arrow keys choose a step.${this.onPick ? " Enter opens its groups." : ""}${this.onZoom ? " Plus and minus zoom." : ""}`;
    Object.assign(this.box, { tabIndex: 0, role: "application", ariaLabel: `${title}. ${keys}` });
    this.box.classList.toggle("pickable", Boolean(this.onPick));
    let downAt;
    this.box.addEventListener("pointerdown", (event) => (downAt = event.clientX));
    // In the capturing phase, since uPlot swallows the click that follows any drag, however slight.
    const click = (event) => {
      if (!this.plot || !this.steps.length || Math.abs(event.clientX - downAt) >= DRAG_PIXELS) return;
      const at = this.plot.posToIdx(event.clientX - this.plot.over.getBoundingClientRect().left);
      this.onPick?.(this.steps[at], event);
    };
    this.box.addEventListener("click", click, true);
    this.box.addEventListener("keydown", (event) => this.press(event));
    this.box.addEventListener("focus", () => this.box.matches(":focus-visible") && this.point(this.steps?.at(-1)));
    this.box.addEventListener("blur", () => this.point(null));
  }

  press(event) {
    if (!this.steps?.length || event.altKey || ((event.ctrlKey || event.metaKey) && event.key !== "Enter")) return;
    const last = this.steps.length - 1;
    const at = this.plot.valToIdx(this.chosen ?? this.steps[last]);
    const leap = Math.ceil(last / 20);
    const moves = { ArrowLeft: at - 1, ArrowRight: at + 1, PageUp: at - leap, PageDown: at + leap, Home: 0, End: last };
    const reach = { "+": 0.25, "=": 0.25, "-": 1 }[event.key] * Math.max(this.steps[last] - this.steps[0], 4);
    if (event.key in moves) this.point(this.steps[Math.min(Math.max(moves[event.key], 0), last)]);
    else if (event.key === "Enter") this.onPick?.(this.steps[at], event);
    else if (event.key === "Escape") this.onZoom?.(null);
    else if (reach) this.onZoom?.([Math.max(0, Math.floor(this.steps[at] - reach)), Math.ceil(this.steps[at] + reach)]);
    else return;
    event.preventDefault();
  }

  /** Puts the cursor on the step that the keyboard chose. Only then does a screen reader follow the legend. */
  point(step) {
    this.chosen = step;
    this.legend.ariaLive = step == null ? null : "polite";
    this.plot?.setCursor(step == null ? { left: -10, top: -10 } : { left: this.plot.valToPos(step, "x"), top: 1 });
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    if (width < DRAG_PIXELS) return;
    plot.setSelect({ width: 0, height: 0 }, false);
    this.onZoom([Math.max(0, Math.floor(plot.posToVal(left, "x"))), Math.ceil(plot.posToVal(left + width, "x"))]);
  }

  /** Each line has `name` and `values`, and perhaps `hue`, `dash`, `dotted`, `faint` and `unlisted`. `band` is its low and high values. */
  show(steps, lines, band = []) {
    if (!steps.length && !this.plot) return;
    Object.assign(this, { steps, lines, band });
    const data = [steps, ...lines.map((line) => line.values), ...band];
    const shape = JSON.stringify(lines.map((line) => [line.name, line.faint]));
    if (shape === this.shape) {
      this.plot.setData(data);
    } else {
      this.shape = shape;
      this.plot?.destroy();
      this.plot = new uPlot(this.options(), data, this.box);
    }
    this.figure.dataset.points = steps.length;
    if (this.chosen != null) requestAnimationFrame(() => this.point(this.chosen));
    this.showLegend(this.plot.cursor.idx);
  }

  size() {
    // In a closed tab it has no size, and is resized when the tab opens.
    return { width: this.box.clientWidth || 400, height: this.box.clientHeight || 200 };
  }

  options() {
    const font = `11px ${getComputedStyle(this.box).fontFamily}`;
    const axis = { font, stroke: () => colour("--muted"), ticks: { show: false }, gap: 6 };
    const grid = { stroke: () => colour("--line"), width: 1 };
    const lines = this.lines.map((line, index) => {
      const stroke = () => colour(hueOf(line, index), line.faint ? (this.steps.length > 400 ? 0.18 : 0.35) : 1);
      // Dots where values are few: a single one draws no line.
      const show = (plot, series) => plot.data[series].filter((value) => value != null).length <= (this.band.length || line.dotted ? 30 : 5);
      return { stroke, dash: line.dash, width: line.faint ? 1 : 1.75, spanGaps: true, points: { show, size: 5, fill: stroke } };
    });
    const edges = this.band.map(() => ({ stroke: "transparent", width: 1, spanGaps: true, points: { show: false } }));
    const fill = () => colour(hueOf(this.lines[0], 0), 0.14);
    const y = { ...axis, grid, size: 50, space: 28, values: (_, values) => values.map((each) => tick(each, this.unit)) };
    return {
      ...this.size(),
      padding: [8, 22, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: Boolean(this.onZoom), y: false, setScale: false, dist: DRAG_PIXELS }, points: { show: false } },
      scales: {
        x: { time: false, range: (_, low, high) => [Math.min(low, Math.max(high - 1, 0)), Math.max(high, 1)] },
        y: { range: (_, low, high) => this.range(low, high) },
      },
      axes: [{ ...axis, size: 24, grid: { show: false }, incrs: STEP_TICKS }, this.unit === "count" ? { ...y, incrs: STEP_TICKS } : y],
      series: [{}, ...lines, ...edges],
      bands: edges.length ? [{ series: [lines.length + 2, lines.length + 1], fill }] : [],
      hooks: {
        draw: [(plot) => this.drawMarks(plot)],
        setCursor: [(plot) => this.showLegend(plot.cursor.idx)],
        setSelect: [(plot) => this.zoomToSelection(plot)],
      },
    };
  }

  drawMarks(plot) {
    const { ctx, bbox, scales } = plot;
    const shown = this.marks.filter(({ step }) => step >= scales.x.min && step <= scales.x.max);
    ctx.save();
    Object.assign(ctx, { strokeStyle: colour("--muted"), lineWidth: devicePixelRatio });
    ctx.setLineDash([4 * devicePixelRatio, 3 * devicePixelRatio]);
    ctx.beginPath();
    for (const { step } of shown) {
      const x = Math.round(plot.valToPos(step, "x", true)) + 0.5;
      ctx.moveTo(x, bbox.top);
      ctx.lineTo(x, bbox.top + bbox.height);
    }
    ctx.stroke();
    ctx.restore();
    this.figure.dataset.marks = shown.map(({ step }) => step).join(" ");
  }

  range(low, high) {
    if (low == null || (low === 0 && high === 0)) return [0, 1];
    const [from, to] = uPlot.rangeNum(low, high, 0.1, true);
    if (this.unit === "number") return [from, to];
    return [0, this.unit === "share" && high <= 1 ? Math.min(to, 1) : to];
  }

  showLegend(pointed) {
    const at = pointed ?? this.steps.findLastIndex((_, index) => this.lines.some((line) => line.values[index] != null));
    const entries = this.lines.flatMap((line, index) => {
      if (line.unlisted) return [];
      const swatch = element("i");
      swatch.style.background = `var(${hueOf(line, index)})`;
      swatch.style.opacity = line.faint ? 0.35 : 1;
      if (line.dash) swatch.style.mask = `repeating-linear-gradient(90deg, #000 0 ${line.dash[0] / 2}px, transparent 0 ${line.dash[0] / 2 + 2}px)`;
      const last = lastUpTo(line.values, at);
      const earlier = last >= 0 && last < at ? [element("small", {}, `at ${this.steps[last]}`)] : [];
      return element("span", {}, swatch, line.name, element("strong", {}, inUnit(line.values[last], this.unit)), ...earlier);
    });
    const [low, high] = this.band.map((edge) => edge[at]);
    if (low != null) entries.push(element("span", {}, `${inUnit(low, this.unit)} to ${inUnit(high, this.unit)}`));
    // A thinned curve may lack a mark's own step.
    const changes = this.marks.filter(({ step }) => pointed != null && this.plot.valToIdx(step) === pointed);
    this.box.title = changes.map(({ step, text }) => `After step ${step}: ${text}`).join("\n");
    this.legend.replaceChildren(...entries, element("span", {}, at in this.steps ? `step ${this.steps[at]}` : ""));
  }
}
