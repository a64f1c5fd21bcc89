// The axis that all charts over time share, and the ways to zoom a chart.

const HAS_TOUCH = matchMedia("(any-pointer: coarse)").matches;
const TIME_MARGIN = { l: 76, r: 20, t: 16, b: 36 }; // fixed, so that the plots line up
const [MIN_RANGE_S, MIN_DRAG_PIXELS] = [0.002, 12];
const CLOCK_FROM_S = 1800; // in a longer run, times read as hours and minutes
const CLOCK_STEPS_S = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 14400, 21600, 43200, 86400];

const plotWidth = (width) => Math.max(width - TIME_MARGIN.l - TIME_MARGIN.r, MIN_DRAG_PIXELS); // a frame can be narrower than the margins
const roundUp = (value) => [1, 2, 5, 10].map((digit) => digit * 10 ** Math.floor(Math.log10(value))).find((round) => round >= value);

function timeTicks([from, to], width, asClock) {
  const pixels = (asClock ? 70 : 60) + (to - from < 10 ? 25 : 0);
  const least = ((to - from) * pixels) / Math.min(plotWidth(width), 10 * pixels);
  const step = asClock && least > 1 ? (CLOCK_STEPS_S.find((round) => round >= least) ?? 86400 * Math.ceil(least / 86400)) : roundUp(least);
  const decimals = Math.max(0, -Math.floor(Math.log10(step)));
  const tickvals = [];
  for (let count = Math.ceil(from / step); count * step <= to; count++) tickvals.push(+(count * step).toFixed(decimals));
  const twoDigits = (count) => String(Math.floor(count)).padStart(2, "0");
  const seconds = (time) => (step < 60 ? `:${(time % 60).toFixed(decimals).padStart(decimals ? decimals + 3 : 2, "0")}` : "");
  const clock = (time) => `${twoDigits(time / 3600)}:${twoDigits((time / 60) % 60)}${seconds(time)}`;
  const plain = (time) => `${time.toLocaleString("en", { maximumFractionDigits: decimals })} s`;
  const title = { text: asClock ? `time, in hours${step < 60 ? ", minutes and seconds" : " and minutes"}` : "time", standoff: 4 };
  return { tickvals, ticktext: tickvals.map(asClock ? clock : plain), tickangle: 0, title };
}

function addControls(plot, ...children) {
  const controls = element("span", { className: "zoom" }, ...children);
  plot.parentElement.querySelector(".heading").append(controls);
  return controls;
}

// A chart that is not over time zooms by itself.
function addOwnReset(plot) {
  const reset = element("button", { type: "button", hidden: true }, "Reset zoom");
  reset.onclick = () => ((reset.hidden = true), drawPlot(plot));
  addControls(plot, reset);
  plot.on("plotly_relayout", (change) => (reset.hidden = !Object.keys(change).some((key) => key.includes(".range["))));
}

// Each chart is a function of the range, so that zooming in brings more detail.
const timeAxis = {
  end: Number(document.body.dataset.end),
  zoomed: null,
  controls: new Map(), // by plot

  get range() {
    return this.zoomed ?? [0, this.end];
  },

  include(chart) {
    for (const series of chart.series) this.end = Math.max(this.end, series.x.at(-1) ?? 0);
  },

  applyTo(figure, width) {
    const { xaxis, yaxis } = figure.layout;
    Object.assign(xaxis, { range: [...this.range], autorange: false, automargin: false }, timeTicks(this.range, width, this.end > CLOCK_FROM_S));
    Object.assign(yaxis, { fixedrange: true, automargin: false });
    figure.layout.margin = { ...TIME_MARGIN };
    return figure;
  },

  // The range is kept within the run.
  zoom([from, to]) {
    const length = Math.max(to - from, MIN_RANGE_S);
    const start = Math.max(Math.min(from, this.end - length), 0);
    this.zoomed = length < this.end * (1 - 1e-9) ? [start, start + length] : null;
    for (const plot of this.controls.keys()) (this.updateControls(plot), drawPlot(plot));
  },

  // Each end moves by this share of the range.
  move(start, end) {
    const [from, to] = this.range;
    this.zoom([from + start * (to - from), to + end * (to - from)]);
  },

  updateControls(plot) {
    for (const control of this.controls.get(plot).children) if (control.title !== "Zoom in") control.hidden = control.matches("button") === !this.zoomed;
  },

  attach(plot) {
    const button = (text, title, onclick) => element("button", { type: "button", title, ariaLabel: title, onclick }, text);
    const controls = [
      element("small", {}, "Drag sideways to zoom."),
      button("Reset zoom", "Reset zoom", () => this.zoom([0, this.end])),
      button("‹", "Earlier", () => this.move(-0.5, -0.5)),
      button("›", "Later", () => this.move(0.5, 0.5)),
      button("−", "Zoom out", () => this.move(-0.5, 0.5)),
      button("+", "Zoom in", () => this.move(0.25, -0.25)),
    ];
    this.controls.set(plot, addControls(plot, ...controls));
    this.updateControls(plot);
    plot.on("plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) this.zoom([0, this.end]);
      else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) this.zoom(plot.layout.xaxis.range);
    });
    if (HAS_TOUCH) this.zoomByDragging(plot);
    if (String(plot.layout.xaxis.range) !== String(this.range)) drawPlot(plot); // another was zoomed while this was drawn
  },

  // The browser keeps vertical drags for scrolling (touch-action), and then cancels the pointer.
  zoomByDragging(plot) {
    const brush = element("div", { className: "brush" });
    const pixelOf = (event) => Math.min(Math.max(event.clientX - plot.getBoundingClientRect().left - TIME_MARGIN.l, 0), plotWidth(plot.clientWidth));
    plot.addEventListener("pointerdown", (down) => {
      const [start, drag] = [pixelOf(down), new AbortController()];
      const ends = (event) => [start, pixelOf(event)].sort((a, b) => a - b);
      const on = (type, listener) => addEventListener(type, listener, { signal: drag.signal });
      const stop = () => (drag.abort(), brush.remove());
      delete plot.dataset.dragged;
      on("pointermove", (event) => {
        const [left, right] = ends(event);
        if (right - left < MIN_DRAG_PIXELS) return brush.remove();
        plot.dataset.dragged = true;
        Object.assign(brush.style, { left: `${TIME_MARGIN.l + left}px`, width: `${right - left}px` });
        plot.append(brush);
      });
      on("pointercancel", stop);
      on("pointerup", (event) => {
        const [from, to] = this.range;
        if (brush.isConnected) this.zoom(ends(event).map((pixel) => from + ((to - from) * pixel) / plotWidth(plot.clientWidth)));
        stop();
      });
    });
  },
};
