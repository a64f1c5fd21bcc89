// Turns the charts of charts.py into Plotly's figures. The style sheet colours the axes, so they follow dark mode and print.

// Okabe and Ito's palette. Each series also has its own dash and symbol, so none depends on colour alone.
const COLOURS = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8c8c8c"];
const DASHES = ["solid", "dash", "dot", "dashdot", "longdash"];
const DASH_ARRAYS = { solid: "", dash: "6 4", dot: "2 2", dashdot: "6 2 2 2", longdash: "10 4" };
const SYMBOLS = { circle: "●", square: "■", diamond: "◆", "triangle-up": "▲", cross: "✚", star: "★", x: "✖", "circle-open": "○" };
const [RED, GREY] = [COLOURS[3], COLOURS[6]];
const MARGIN = { l: 64, r: 20, t: 20, b: 40 };
const [CHARACTER_WIDTH, LABEL_HEIGHT] = [7.5, 14]; // in pixels
const [MAX_WORD, MAX_LABEL_LINES] = [14, 3];

// Breaks a label at its spaces, and cuts a word only if no line can hold it.
function wrapLabel(label, characters) {
  const lines = [];
  for (const word of label.match(new RegExp(`\\S{1,${characters}}`, "gu")) ?? []) {
    if (lines.length && lines.at(-1).length + word.length < characters) lines.push(`${lines.pop()} ${word}`);
    else lines.push(word);
  }
  if (lines.length > MAX_LABEL_LINES) lines.splice(MAX_LABEL_LINES - 1, Infinity, `…${lines.at(-1)}`); // names often differ at their ends
  return lines.map(escapeHtml).join("<br>");
}

// Labels stay level. Along x, where the longest word is wider than its place, some are left out, though never the last.
function categoryTicks(categories, axis, width) {
  const place = axis === "x" ? (width - MARGIN.l - MARGIN.r) / categories.length : 0.4 * width;
  const longest = Math.min(Math.max(1, ...categories.flatMap((label) => label.split(" ").map((word) => word.length))), MAX_WORD);
  const every = axis === "x" ? Math.ceil(((longest + 1) * CHARACTER_WIDTH) / place) : 1;
  const characters = Math.max(Math.floor((every * place) / CHARACTER_WIDTH) - 1, longest);
  const places = [...categories.keys()].filter((index) => (categories.length - 1 - index) % every === 0);
  return { tickvals: places.map((index) => escapeHtml(categories[index])), ticktext: places.map((index) => wrapLabel(categories[index], characters)), tickangle: 0, range: [-0.5, categories.length - 0.5] };
}

// An axis knows how to scale its values for Plotly, and how to label them.
function makeAxis({ title, unit, scale, categories }, values, length = Infinity) {
  const positive = values.filter((value) => value > 0);
  const [min, max] = [Math.min(...positive), Math.max(...positive)];
  const layout = { title: { text: escapeHtml(title), standoff: 8 }, automargin: true, ticklabelstandoff: 3, zeroline: false };
  let factor = 1;
  if (unit === "category") {
    Object.assign(layout, { type: "category", categoryorder: "array", categoryarray: categories.map(escapeHtml) });
  } else if (scale === "log" && max / min > 20) {
    const ticks = [];
    for (let decade = Math.floor(Math.log10(min)); decade <= Math.log10(max) + 1; decade++)
      for (const digit of max / min >= 300 ? [1] : length < 400 ? [1, 3] : [1, 2, 5]) ticks.push(digit * 10 ** decade);
    Object.assign(layout, { type: "log", tickvals: ticks, ticktext: ticks.map(FORMATS[unit]) });
  } else {
    if (unit === "ms" && max >= 2000) factor = 1e-3;
    const ticksuffix = { ms: factor === 1 ? " ms" : " s", time: " s", percent: "%" }[unit] ?? "";
    Object.assign(layout, { type: "linear", ticksuffix, tickprefix: unit === "dollars" ? "$" : "", exponentformat: "none" });
    Object.assign(layout, { separatethousands: true, rangemode: scale === "fit" ? "normal" : "tozero" });
    if (unit === "number" && max >= 1 && max <= 4 && values.every(Number.isInteger)) layout.dtick = 1; // these are counts
  }
  const place = (value) => (value === null ? null : unit === "category" ? escapeHtml(value) : value * factor);
  const describe = (value) => escapeHtml(`${title ? `${title}: ` : ""}${FORMATS[unit](value)}`);
  const position = (value) => (layout.type === "log" ? Math.log10(value) : place(value)); // as an annotation takes it
  const start = layout.type === "log" || scale === "fit" ? min : Math.min(0, ...values);
  const fraction = (value) => (position(value) - position(start)) / (position(max) - position(start));
  return { layout, place, position, fraction, describe, factor };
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

// Reference lines and regions span the plot. Their labels are annotations, for which an axis makes room.
function addReferences(chart, axes, layout, width) {
  const span = (axis, from, to) => {
    const across = axis === "x" ? "y" : "x";
    return { [`${axis}0`]: from, [`${axis}1`]: to, [`${across}ref`]: "paper", [`${across}0`]: 0, [`${across}1`]: 1, layer: "below" };
  };
  const annotate = (label, place) => layout.annotations.push({ text: escapeHtml(label), showarrow: false, font: { size: 11 }, ...place });
  const hasRoomOnTheLeft = (value) => chart.x.unit !== "time" && axes.x.fraction(value) > 0.4;
  for (const { axis, value } of chart.lines) {
    const at = axes[axis].place(value);
    layout.shapes.push({ type: "line", ...span(axis, at, at), layer: "above", line: { color: GREY, dash: "dot", width: 1.5 } });
  }
  // A vertical line's label is above the plot, in the first row that has room for it.
  const [vertical, horizontal] = ["x", "y"].map((axis) => chart.lines.filter((line) => line.axis === axis && line.label));
  const taken = [];
  for (const { value, label } of vertical) {
    const length = (label.length + 1) * CHARACTER_WIDTH;
    const left = axes.x.fraction(value) * (width - MARGIN.l - MARGIN.r) - (hasRoomOnTheLeft(value) ? length : 0);
    let row = 0;
    while (taken.some((other) => other.row === row && other.left < left + length && left < other.left + other.length)) row++;
    taken.push({ row, left, length });
    annotate(label, { x: axes.x.position(value), xanchor: hasRoomOnTheLeft(value) ? "right" : "left", yref: "paper", y: 1, yanchor: "bottom", yshift: LABEL_HEIGHT * row });
  }
  layout.margin.t += LABEL_HEIGHT * Math.max(0, ...taken.map(({ row }) => row));
  // Horizontal lines may be close together, so their labels take turns at the ends, and then at the sides.
  horizontal.forEach(({ value, label }, index) => {
    const xanchor = (index + (vertical.length > 0)) % 2 ? "left" : "right";
    annotate(label, { y: axes.y.position(value), yanchor: index % 4 < 2 ? "bottom" : "top", xref: "paper", x: Number(xanchor === "right"), xanchor });
  });
  for (const { low, high, label } of chart.regions) {
    layout.shapes.push({ type: "rect", ...span("x", axes.x.place(low), axes.x.place(high)), fillcolor: "rgba(0,158,115,0.11)", line: { width: 0 } });
    const [end, xanchor] = hasRoomOnTheLeft(high) ? [high, "right"] : [low, "left"];
    annotate(label, { x: axes.x.position(end), xanchor, yref: "paper", y: 0, yanchor: "bottom" });
  }
}

function toFigure(chart, width) {
  const valuesOn = (axis) => [
    ...chart.series.flatMap((series) => series[axis]),
    ...chart.lines.filter((line) => line.axis === axis).map((line) => line.value),
    ...(axis === "x" ? chart.regions.map((region) => region.high) : []),
  ];
  const axes = { x: makeAxis(chart.x, valuesOn("x"), width), y: makeAxis(chart.y, valuesOn("y")) };
  const data = chart.heat_map ? [heatMapTrace(chart.heat_map, chart)] : chart.series.map((series) => seriesTrace(series, axes.x, axes.y));
  const layout = { xaxis: axes.x.layout, yaxis: axes.y.layout, margin: { ...MARGIN }, shapes: [], annotations: [] };
  if (chart.heat_map) layout.xaxis.showgrid = layout.yaxis.showgrid = false;
  for (const axis of ["x", "y"])
    if (chart[axis].categories.length) Object.assign(axes[axis].layout, categoryTicks([...new Set(chart[axis].categories)], axis, width));
  addReferences(chart, axes, layout, width);
  return { data, layout };
}
