// The charts of single requests: a latency by arrival, and the timeline.

const MAX_DOTS = 1000;
const TIMELINE_ROWS = 80;
const MAX_TIMELINE_ROWS = 500; // when preempted requests need more
const PIXELS_PER_PEAK = 4;

const evenSample = (rows, count) => (rows.length <= count ? rows : Array.from({ length: count }, (_, i) => rows[Math.floor((i * rows.length) / count)]));

// An even sample, and at each time the slowest request and the slowest miss.
function withPeaks(requests, rows, latency, columnS) {
  const slowest = new Map();
  for (const row of rows) {
    const key = 2 * Math.floor(requests.columns.arrival_s[row] / columnS) + requests.missed(row);
    if (!(latency[slowest.get(key)] >= latency[row])) slowest.set(key, row);
  }
  return [...new Set([...evenSample(rows, MAX_DOTS), ...slowest.values()])];
}

function latencyFigure(chart, requests, [from, to], width) {
  const [arrivals, latency] = [requests.columns.arrival_s, requests.latencies[chart.y.title]];
  const inRange = requests.rows.filter((row) => arrivals[row] >= from && arrivals[row] <= to);
  const known = inRange.filter((row) => latency[row] >= 0);
  const columnS = roundUp(((to - from) * PIXELS_PER_PEAK) / plotWidth(width));
  const shown = withPeaks(requests, known, latency, columnS);
  const series = (name, style, symbol, verdict) => {
    const rows = shown.filter((row) => requests.text("slo", row).slice(0, 4) === verdict);
    const points = { x: rows.map((row) => arrivals[row]), y: rows.map((row) => latency[row]) };
    const notes = rows.map((row) => requests.title(row) + requests.text("slo", row).slice(4));
    return { name, style, symbol, size: 5, mode: "markers", labels: [], ids: rows, notes, ...points };
  };
  const all = [series("no SLO", 6, "circle-open", ""), series("PASS", 0, "circle", "PASS"), series("FAIL", 3, "x", "FAIL")];
  const caption = [
    all[2].x.length ? "Each point is a request, and a cross missed one of its limits." : "Each point is a request.",
    shown.length < known.length && `These are ${FORMATS.number(shown.length)} of ${FORMATS.number(known.length)}, with the slowest in each ${duration(columnS)}. Zoom in for more.`,
    known.length < inRange.length && `This latency is unknown for ${FORMATS.number(inRange.length - known.length)} more.`,
  ];
  const figure = toFigure({ ...chart, x: { ...chart.x, title: "arrival" }, series: all.filter(({ x }) => x.length) }, width);
  return { ...figure, caption: caption.filter(Boolean).join(" ") };
}

function timelineFigure(chart, requests, [from, to]) {
  const overlapping = requests.rows.filter((row) => requests.columns.arrival_s[row] <= to && requests.end(row) >= from);
  const preemptionsOf = (row) => requests.phasesOf(row).filter(({ name, start, end }) => name === "preempted" && start <= to && end >= from);
  const preempted = overlapping.filter((row) => requests.columns.preemptions[row] > 0 && preemptionsOf(row).length);
  const chosen = new Set(evenSample(preempted, MAX_TIMELINE_ROWS));
  for (const rows of [overlapping.filter((row) => requests.missed(row)), overlapping])
    for (const row of evenSample(rows.filter((other) => !chosen.has(other)), Math.max(TIMELINE_ROWS - chosen.size, 0))) chosen.add(row);
  const rows = [...chosen].sort((a, b) => a - b);
  const bars = rows.flatMap((row, y) => requests.phasesOf(row).map((phase) => ({ ...phase, row, y })));
  const pointsOf = (items) => ({
    y: items.map(({ y }) => y),
    customdata: items.map(({ row }) => row),
    hovertext: items.map((item) => escapeHtml(`${requests.title(item.row)}: ${describePhase(item)}`)),
    hoverinfo: "text",
  });
  const data = Object.entries(PHASE_STYLES).map(([name, [color, shape]]) => {
    const items = bars.filter((bar) => bar.name === name);
    const marker = { color, line: { width: 0 }, pattern: { shape, size: 5, solidity: 0.25, fillmode: "overlay" } };
    const extent = { base: items.map(({ start }) => start), x: items.map(({ start, end }) => end - start), width: 0.8 };
    return { type: "bar", orientation: "h", name, marker, ...extent, ...pointsOf(items) };
  });
  // These phases can be too short to see as bars.
  const marks = { preemption: ["preempted", "start", "x", RED], refusal: ["refused", "end", "square", GREY], failure: ["failed", "end", "diamond", GREY] };
  for (const [name, [phase, edge, symbol, color]] of Object.entries(marks)) {
    const items = bars.filter((bar) => bar.name === phase);
    data.push({ name, mode: "markers", marker: { color, symbol, size: 7 }, x: items.map((item) => item[edge]), ...pointsOf(items) });
  }

  const count = (some) => FORMATS.number(some.reduce((sum, row) => sum + preemptionsOf(row).length, 0));
  const caption = [
    `${FORMATS.number(rows.length)} of the ${FORMATS.number(overlapping.length)} requests in this range`,
    preempted.length ? `, with ${count(rows)} of its ${count(preempted)} preemptions.` : ".",
    rows.length < overlapping.length ? " Preempted requests and misses come first; zoom in for the rest." : "",
  ].join("");
  const ticks = evenSample([...rows.keys()], 12);
  const yaxis = { title: { text: chart.y.title }, range: [rows.length, -1], tickvals: ticks, ticktext: ticks.map((y) => String(requests.columns.id[rows[y]])), showgrid: false, zeroline: false };
  return { caption, data: data.filter(({ x }) => x.length), layout: { barmode: "overlay", xaxis: makeAxis(chart.x, []).layout, yaxis } };
}
