// Reduces the tracks of tracks.py to the range that is shown. Rows are drawn as they are where there is room for them.

const PIXELS_PER_POINT = { peak: 2, mean: 8, events: 3 };

async function loadTrack(track) {
  const { ticks, values, lows = values, weights } = await unpackArrays(track.arrays);
  const starts = new Float64Array(ticks.length);
  ticks.reduce((sum, count, row) => ((starts[row] = (sum + count) * track.tick_s), sum + count), 0);
  return { ...track, starts, values, lows, weights };
}

// How many of the sorted values are below this one.
function countBelow(sorted, value) {
  let [low, high] = [0, sorted.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (sorted[middle] < value) low = middle + 1;
    else high = middle;
  }
  return low;
}

// The rows that are in force at some time from `from` until `to`, as their first and their end.
const rowsBetween = ({ starts }, from, to) => [Math.max(countBelow(starts, from) - 1, 0), countBelow(starts, to)];

function pointOf({ values, lows, weights, unit, kind }, [first, end], from, to) {
  let [low, high, sum, count] = [Infinity, -Infinity, 0, 0];
  for (let row = first; row < end; row++) {
    const weight = weights?.[row] ?? 1;
    if (!weight) continue;
    low = Math.min(low, lows[row]);
    high = Math.max(high, values[row]);
    sum += weight * values[row];
    count += weight;
  }
  const value = kind === "mean" ? sum / count : high;
  return count ? { from, to, value: value * unit, low: low * unit, high: high * unit, count } : { from, to, value: null };
}

const inGroups = (first, end, size) =>
  Array.from({ length: Math.ceil((end - first) / size) }, (_, index) => [first + index * size, first + (index + 1) * size]);
const duration = (seconds) => FORMATS.ms(seconds * 1e3);
const finest = (track) => `${duration(track.tick_s)}, the finest that this page holds`;

// Each gives the points of a range, and a sentence on what they stand for.
const REDUCERS = {
  peak(track, [from, to], maxPoints) {
    const [[first, end], column] = [rowsBetween(track, from, to), roundUp((to - from) / maxPoints)];
    const meaning = (length) => `A line is the peak in each ${length}, and its shade reaches down to the lowest value.`;
    if (track.is_binned ? column <= track.tick_s : end - first <= 2 * maxPoints) {
      const points = inGroups(first, end, 1).map((rows) => pointOf(track, rows, track.starts[rows[0]], track.starts[rows[1]] ?? timeAxis.end));
      return [points, track.is_binned ? meaning(finest(track)) : "Every change is drawn."];
    }
    const columns = inGroups(Math.floor(from / column), Math.ceil(to / column), 1).map(([low, high]) => [Math.max(low * column, from), Math.min(high * column, to)]);
    return [columns.map((ends) => pointOf(track, rowsBetween(track, ...ends), ...ends)), meaning(duration(column))];
  },

  mean(track, [from, to], maxPoints) {
    const [first, end] = rowsBetween(track, from, to);
    const size = Math.ceil((end - first) / maxPoints);
    const groups = inGroups(first - (first % size), end, size).map(([low, high]) => [low, Math.min(high, track.starts.length)]);
    const points = groups.map((rows) => pointOf(track, rows, rows[0] * track.tick_s, rows[1] * track.tick_s));
    if (size === 1) return [points, `The line is the mean over each ${finest(track)}.`];
    return [points, `The line is the mean over each ${duration(size * track.tick_s)}, and its shade spans the lowest and the highest ${duration(track.tick_s)} in that time.`];
  },

  events(track, [from, to], maxPoints) {
    const [{ starts }, points] = [track, []];
    const [bin, end] = [track.is_binned ? track.tick_s : 0, countBelow(starts, to)];
    for (let first = countBelow(starts, from - bin), next; first < end; first = next) {
      next = Math.min(countBelow(starts, starts[first] + (to - from) / maxPoints), end);
      points.push(pointOf(track, [first, next], starts[first], starts[next - 1] + bin));
    }
    return [points, points.some(({ count }) => count > 1) ? `A cross may stand for several ${track.name}.` : ""];
  },
};

function trackTraces(track, points, unit) {
  const [color, format] = [COLOURS[track.style], FORMATS[unit]];
  const describe = ({ from, to, value, low, high, count }) => {
    const when = from === to ? `at ${FORMATS.time(from)}` : `from ${FORMATS.time(from)} to ${FORMATS.time(to)}`;
    const range = track.kind === "mean" ? `mean ${format(value)}, between ${format(low)} and ${format(high)}` : `peak ${format(high)}, lowest ${format(low)}`;
    const what = track.kind === "events" ? FORMATS.number(count) : low === high ? format(value) : range;
    return `${track.name && `${track.name}: `}${what}<br>${when}`;
  };
  const trace = { name: track.name, hoverinfo: "text", marker: { color, symbol: "x", size: 7 }, line: { color, dash: "solid", width: 1.5 } };
  if (track.kind === "events")
    return [{ ...trace, mode: "markers", x: points.map(({ from }) => from), y: points.map(({ value }) => value), hovertext: points.map(describe) }];
  const stairs = (some, valueOf) => ({ x: some.flatMap(({ from, to }) => [from, to]), y: some.flatMap((point) => [valueOf(point), valueOf(point)]) });
  const [lows, highs] = [stairs(points, ({ low }) => low ?? 0), stairs(points, ({ high }) => high ?? 0)];
  const outline = { x: [...highs.x, ...lows.x.reverse()], y: [...highs.y, ...lows.y.reverse()] };
  const shade = { meta: track.name, ...outline, mode: "none", fill: "toself", fillcolor: `${color}33`, hoverinfo: "skip" };
  const line = { ...trace, mode: "lines", ...stairs(points, ({ value }) => value), hovertext: points.map(describe).flatMap((text) => [text, text]) };
  return points.some(({ low, high }) => low < high) ? [shade, line] : [line];
}

function tracksFigure(chart, tracks, [from, to], width) {
  const regions = chart.regions.map(({ low, high, label }) => ({ low: Math.max(low, from), high: Math.min(high, to), label }));
  const { layout } = toFigure({ ...chart, regions: regions.filter(({ low, high }) => low < high) }, width);
  const reduced = tracks.map((track) => REDUCERS[track.kind](track, [from, to], plotWidth(width) / PIXELS_PER_POINT[track.kind]));
  const data = tracks.flatMap((track, index) => trackTraces(track, reduced[index][0], chart.y.unit));
  const highest = Math.max(...data.map(({ y }) => Math.max(0, ...y)));
  const isLevel = tracks[0].kind === "peak";
  if (isLevel && chart.y.unit === "percent") layout.yaxis.range = [0, 1.05 * Math.max(highest, 100)]; // so that only a full cache looks full
  else if (isLevel && highest <= 4) layout.yaxis.dtick = 1; // these are counts
  const lines = tracks.filter(({ kind }) => kind !== "events").length;
  const sentences = [...new Set(reduced.map(([, sentence]) => sentence).filter(Boolean))].map((sentence) => {
    const names = tracks.filter(({ kind }, index) => kind !== "events" && reduced[index][1] === sentence).map(({ name }) => `“${name}”`);
    return names.length && names.length < lines ? `For ${names.join(" and ")}, ${sentence[0].toLowerCase()}${sentence.slice(1)}` : sentence;
  });
  return { data, layout: { ...layout, hovermode: "x" }, caption: sentences.join(" ") };
}
