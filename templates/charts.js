// Draws each chart with Plotly, at the width that it has on the screen or on paper.

const PRINT_WIDTH = 680;
const plots = new Map(); // by element: its function from a width to a figure, and the series that the reader hid
let isPrinting = false;

const seriesOf = (trace) => trace.name ?? trace.meta; // a shade has no entry of its own

// The legend is HTML below the plot, so that it never takes the plot's room.
function drawLegend(plot, data) {
  const named = data.filter((trace) => trace.name);
  const { hidden } = plots.get(plot);
  const entry = (trace) => {
    const key = element("span", { className: "key", textContent: trace.type === "bar" ? "█" : "" });
    key.style.color = trace.marker.color;
    if (trace.mode?.includes("lines"))
      key.innerHTML = `<svg width="24" height="8"><path d="M0 4H24" stroke="currentColor" stroke-width="2" stroke-dasharray="${DASH_ARRAYS[trace.line.dash]}"/></svg>`;
    if (trace.mode?.includes("markers")) key.append(element("span", {}, SYMBOLS[trace.marker.symbol]));
    const button = element("button", { type: "button", ariaPressed: String(!hidden.has(trace.name)) }, key, element("span", { className: "legendtext" }, ...withWholeFlags(trace.name)));
    button.onclick = () => {
      if (!hidden.delete(trace.name)) hidden.add(trace.name);
      button.ariaPressed = String(!hidden.has(trace.name));
      Plotly.restyle(plot, { visible: !hidden.has(trace.name) }, [...data.keys()].filter((index) => seriesOf(data[index]) === trace.name));
    };
    return button;
  };
  plot.parentElement.querySelector(".legend").replaceChildren(...(named.length > 1 ? named.map(entry) : []));
}

function widthOf(plot) {
  if (isPrinting) return plot.parentElement.matches(".wide, .lead figure:only-of-type") ? PRINT_WIDTH : PRINT_WIDTH / 2 - 8;
  return plot.clientWidth || document.querySelector("main").clientWidth; // in a closed fold, it may have none
}

function drawPlot(plot) {
  const [{ figureFor, hidden }, width] = [plots.get(plot), widthOf(plot)];
  const { data, layout, caption = "" } = figureFor(width);
  const theme = {
    width,
    height: parseFloat(plot.style.height),
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12 },
    showlegend: false,
    hovermode: "closest",
    dragmode: HAS_TOUCH ? false : "zoom", // Plotly's would keep a finger from scrolling the page
  };
  for (const trace of data) trace.visible = !hidden.has(seriesOf(trace));
  plot.parentElement.querySelector(".shown").textContent = caption;
  drawLegend(plot, data);
  return Plotly.react(plot, data, { ...theme, ...layout }, { displayModeBar: false, showTips: false, doubleClick: "autosize" });
}

async function figureMaker(chart) {
  if (chart.x.unit !== "time") return (width) => toFigure(chart, width);
  let figureFor = (range, width) => toFigure(chart, width);
  if (chart.of_requests) {
    const [requests, ofRequests] = [await requestsReady, chart.of_requests === "timeline" ? timelineFigure : latencyFigure];
    figureFor = (range, width) => ofRequests(chart, requests, range, width);
  } else if (chart.tracks.length) {
    const tracks = await Promise.all(chart.tracks.map(loadTrack));
    figureFor = (range, width) => tracksFigure(chart, tracks, range, width);
  }
  return (width) => timeAxis.applyTo(figureFor(timeAxis.range, width), width);
}

// One at a time and the open ones first, so that the page can be read meanwhile. Printing cannot wait for the folded ones.
async function drawCharts() {
  const figures = [...document.querySelectorAll("figure")].map((figure) => [figure.querySelector(".chart"), embeddedJson(figure)]);
  const isFolded = ([plot]) => Boolean(plot.closest("details:not([open])"));
  const resized = new ResizeObserver((entries) => {
    for (const { target } of entries) if (!isPrinting && target.layout.width !== widthOf(target)) drawPlot(target);
  });
  for (const [, chart] of figures) if (chart.x.unit === "time") timeAxis.include(chart);
  for (const [plot, chart] of figures.sort((a, b) => isFolded(a) - isFolded(b))) {
    await nextTask();
    plots.set(plot, { figureFor: await figureMaker(chart), hidden: new Set() });
    await drawPlot(plot);
    resized.observe(plot);
    if (chart.x.unit === "time") timeAxis.attach(plot);
    else addOwnReset(plot);
    if (chart.of_requests) plot.on("plotly_click", ({ points }) => plot.dataset.dragged || openRequest(points[0].customdata));
  }
}

for (const event of ["beforeprint", "afterprint"])
  addEventListener(event, () => {
    isPrinting = event === "beforeprint";
    for (const plot of plots.keys()) drawPlot(plot);
  });
if (window.packedPlotly) runPacked(window.packedPlotly).then(drawCharts);
else document.body.classList.add("no-charts");
