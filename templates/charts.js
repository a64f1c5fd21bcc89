// Draws the charts of charts.py with Plotly. The style sheet colours the axes, so they follow dark mode and print.

// Okabe and Ito's palette. Each series also has its own dash and symbol, so none depends on colour alone.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8c8c8c"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const DASH_ARRAYS = { solid: "", dash: "6 4", dot: "2 2", dashdot: "6 2 2 2", longdash: "10 4" };
const SYMBOLS = { circle: "●", square: "■", diamond: "◆", "triangle-up": "▲", cross: "✚", star: "★", x: "✖", "circle-open": "○" };
const [RED, GREY] = [COLOURS[3], COLOURS[6]];
const PRINT_WIDTH = 680;

const plotlyReady = (async () => {
  if (!window.packedPlotly) return false;
  document.head.append(element("script", { text: new TextDecoder().decode(await gunzip(window.packedPlotly)) }));
  return true;
})();

// An axis knows how to scale its values for Plotly, and how to label them.
function makeAxis({ title, unit, scale, categories }, values) {
  const positive = values.filter((value) => value > 0);
  const [min, max] = [Math.min(...positive), Math.max(...positive)];
  const layout = { title: { text: escapeHtml(title), standoff: 8 }, automargin: true, zeroline: false };
  let factor = 1;
  if (unit === "category") {
    Object.assign(layout, { type: "category", categoryorder: "array", categoryarray: categories.map(escapeHtml) });
  } else if (scale === "log" && max / min > 20) {
    const ticks = [];
    for (let decade = Math.floor(Math.log10(min)); decade <= Math.log10(max) + 1; decade++)
      for (const digit of max / min < 300 ? [1, 2, 5] : [1]) ticks.push(digit * 10 ** decade);
    Object.assign(layout, { type: "log", tickvals: ticks, ticktext: ticks.map(FORMATS[unit]) });
  } else {
    if (unit === "ms" && max >= 2000) factor = 1e-3;
    const ticksuffix = { ms: factor === 1 ? " ms" : " s", time: " s", percent: "%" }[unit] ?? "";
    Object.assign(layout, { type: "linear", ticksuffix, tickprefix: unit === "dollars" ? "$" : "", exponentformat: "none" });
    Object.assign(layout, { separatethousands: true, rangemode: scale === "fit" ? "normal" : "tozero" });
  }
  const place = (value) => (value === null ? null : unit === "category" ? escapeHtml(value) : value * factor);
  const describe = (value) => escapeHtml(`${title ? `${title}: ` : ""}${FORMATS[unit](value)}`);
  return { layout, place, describe, factor };
}

function seriesTrace(series, x, y) {
  const color = COLOURS[series.style % COLOURS.length];
  const hover = (index) =>
    [escapeHtml(series.name), escapeHtml(series.notes[index] ?? ""), x.describe(series.x[index]), y.describe(series.y[index])];
  const trace = {
    name: series.name,
    mode: series.mode + (series.labels.length ? "+text" : ""),
    x: series.x.map(x.place),
    y: series.y.map(y.place),
    text: series.labels.map(escapeHtml),
    textposition: "top right",
    cliponaxis: !series.labels.length,
    hovertext: series.x.map((_, index) => hover(index).filter(Boolean).join("<br>")),
    hoverinfo: "text",
    customdata: series.ids,
    line: { color, dash: DASHES[series.style % DASHES.length], width: 2 },
    marker: { color, symbol: series.symbol ?? Object.keys(SYMBOLS)[series.style % 6], size: series.size ?? 8 },
  };
  if (series.x_low?.length) {
    const distance = (ends) => ends.map((end, index) => (end === null ? 0 : Math.abs(end - series.x[index]) * x.factor));
    trace.error_x = { symmetric: false, array: distance(series.x_high), arrayminus: distance(series.x_low), color, thickness: 1.5 };
  }
  return trace;
}

function heatMapTrace({ values, labels, notes }, chart) {
  const escapeAll = (rows) => rows.map((row) => row.map(escapeHtml));
  const [x, y] = escapeAll([chart.x.categories, chart.y.categories]);
  const cells = { x, y, z: values, text: escapeAll(labels), texttemplate: "%{text}", hovertext: escapeAll(notes) };
  return { type: "heatmap", ...cells, hoverinfo: "text", colorscale: "Cividis", showscale: false, xgap: 2, ygap: 2 };
}

// Reference lines and regions span the plot. An invisible point makes the axis include each line.
function addReferences(chart, axes, data, layout) {
  const span = (axis, from, to) => {
    const across = axis === "x" ? "y" : "x";
    return { [`${axis}0`]: from, [`${axis}1`]: to, [`${across}ref`]: "paper", [`${across}0`]: 0, [`${across}1`]: 1, layer: "below" };
  };
  for (const { axis, value, label } of chart.lines) {
    const at = axes[axis].place(value);
    const place = { textposition: "end", textangle: 0, xanchor: "right", yanchor: "bottom" };
    const text = { text: escapeHtml(label), ...place, font: { size: 11, color: GREY } };
    layout.shapes.push({ type: "line", ...span(axis, at, at), layer: "above", line: { color: GREY, dash: "dot", width: 1.5 }, label: text });
    const anchor = data.find((trace) => trace.x.length) ?? { x: [], y: [] };
    data.push({ x: [anchor.x[0]], y: [anchor.y[0]], [axis]: [at], mode: "markers", opacity: 0, hoverinfo: "skip" });
  }
  for (const { low, high, label } of chart.regions) {
    const text = { text: escapeHtml(label), textposition: "bottom right", font: { size: 11, color: COLOURS[2] } };
    const ends = span("x", axes.x.place(low), axes.x.place(high));
    layout.shapes.push({ type: "rect", ...ends, fillcolor: "rgba(0,158,115,0.11)", line: { width: 0 }, label: text });
  }
}

function toFigure(chart) {
  const valuesOn = (axis) => [
    ...chart.series.flatMap((series) => series[axis]),
    ...chart.lines.filter((line) => line.axis === axis).map((line) => line.value),
  ];
  const axes = { x: makeAxis(chart.x, valuesOn("x")), y: makeAxis(chart.y, valuesOn("y")) };
  const data = chart.heat_map ? [heatMapTrace(chart.heat_map, chart)] : chart.series.map((series) => seriesTrace(series, axes.x, axes.y));
  const layout = { xaxis: axes.x.layout, yaxis: axes.y.layout, shapes: [] };
  if (chart.heat_map) layout.xaxis.showgrid = layout.yaxis.showgrid = false;
  addReferences(chart, axes, data, layout);
  return { data, layout };
}

// The legend is HTML below the plot, so that it never takes the plot's room.
function drawLegend(plot, data) {
  const named = data.filter((trace) => trace.name);
  const entry = (trace) => {
    const key = element("span", { className: "key", textContent: trace.type === "bar" ? "█" : "" });
    key.style.color = trace.marker.color;
    if (trace.mode?.includes("lines"))
      key.innerHTML = `<svg width="24" height="8"><path d="M0 4H24" stroke="currentColor" stroke-width="2" stroke-dasharray="${DASH_ARRAYS[trace.line.dash]}"/></svg>`;
    if (trace.mode?.includes("markers")) key.append(element("span", {}, SYMBOLS[trace.marker.symbol]));
    const button = element("button", { type: "button", ariaPressed: "true" }, key, element("span", { className: "legendtext" }, trace.name));
    button.onclick = () => {
      button.ariaPressed = String(button.ariaPressed !== "true");
      Plotly.restyle(plot, { visible: button.ariaPressed === "true" }, [data.indexOf(trace)]);
    };
    return button;
  };
  plot.parentElement.querySelector(".legend").replaceChildren(...(named.length > 1 ? named.map(entry) : []));
}

function plotFigure(plot, { data, layout }) {
  const theme = {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12 },
    margin: { l: 64, r: 20, t: 20, b: 40 },
    showlegend: false,
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger should scroll the page
  };
  drawLegend(plot, data);
  return Plotly.react(plot, data, { ...theme, ...layout }, { displayModeBar: false, responsive: true, showTips: false, doubleClick: "autosize" });
}

// Past half an hour, times read as hours and minutes.
function clockTicks([start, end]) {
  const minutes = [1, 2, 5, 10, 15, 30, 60, 120, 240, 360, 720, 1440].find((step) => step * 60 * 7 >= end - start);
  if (end <= 1800 || end - start < 180) return {};
  const [step, tickvals] = [60 * (minutes ?? 1440 * Math.ceil((end - start) / 7 / 86400)), []];
  for (let time = Math.ceil(start / step) * step; time <= end; time += step) tickvals.push(time);
  const twoDigits = (count) => String(Math.floor(count)).padStart(2, "0");
  return { tickvals, ticktext: tickvals.map((time) => `${twoDigits(time / 3600)}:${twoDigits((time / 60) % 60)}`) };
}

// All charts over time show one range. Each is a function of it, so that zooming in can bring more detail.
const timeCharts = {
  range: null, // the whole run
  plots: new Map(),

  async add(plot, figureFor) {
    this.plots.set(plot, figureFor);
    await this.draw(plot);
    plot.on("plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) this.zoom(null);
      else if (Object.keys(change).some((key) => key.startsWith("xaxis.range"))) this.zoom([...plot.layout.xaxis.range]);
    });
  },

  draw(plot) {
    const range = this.range ?? [0, Number(plot.closest("[data-end]")?.dataset.end ?? embeddedJson(plot.parentElement).series[0].x.at(-1))];
    const figure = this.plots.get(plot)(range);
    Object.assign(figure.layout.xaxis, { range: [...range], autorange: false }, clockTicks(range));
    figure.layout.yaxis.fixedrange = true;
    return plotFigure(plot, figure);
  },

  zoom(range) {
    this.range = range;
    document.getElementById("reset-zoom")?.toggleAttribute("disabled", !range);
    for (const plot of this.plots.keys()) this.draw(plot);
  },
};

// One at a time, so that the page can be read and scrolled meanwhile.
async function drawCharts() {
  for (const figure of document.querySelectorAll("figure:has(> script)")) {
    await nextTask();
    const [chart, plot] = [embeddedJson(figure), figure.querySelector(".chart")];
    if (chart.x.unit === "time") await timeCharts.add(plot, () => toFigure(chart));
    else await plotFigure(plot, toFigure(chart));
  }
}

// Plotly's sizes are in pixels, so the charts are laid out again for the paper.
function resizeCharts(widthOf) {
  for (const plot of document.querySelectorAll(".js-plotly-plot")) {
    const width = widthOf(plot.parentElement);
    Plotly.relayout(plot, { width, height: width && plot.clientHeight, autosize: !width });
  }
}

addEventListener("beforeprint", () => resizeCharts((figure) => (figure.matches(".wide, .lead figure:only-of-type") ? PRINT_WIDTH : PRINT_WIDTH / 2 - 8)));
addEventListener("toggle", ({ target }) => target.open && target.querySelectorAll(".js-plotly-plot").forEach((plot) => Plotly.Plots.resize(plot)), true);
addEventListener("afterprint", () => resizeCharts(() => null));
document.getElementById("reset-zoom")?.addEventListener("click", () => timeCharts.zoom(null));
plotlyReady.then((isReady) => (isReady ? drawCharts() : document.body.classList.add("no-charts")));
