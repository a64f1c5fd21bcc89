// The requests that request_data.py packs, and their sortable table.

const PAGE_ROWS = 12;
const PHASE_STYLES = {
  "in the client": [COLOURS[4], "."],
  queued: [COLOURS[1], "/"],
  "queued or prefill": [COLOURS[1], "/"],
  prefill: [COLOURS[2], "|"],
  "queued for decode": [COLOURS[4], "-"],
  "KV transfer": [COLOURS[5], "+"],
  decode: [COLOURS[0], ""],
  preempted: [RED, "x"],
  refused: [GREY, "\\"],
  failed: [GREY, "+"],
};

class Requests {
  static async load(data) {
    const requests = Object.assign(new Requests(), data);
    [requests.columns, requests.latencies, requests.phases] = await Promise.all([data.columns, data.latencies, data.phases].map(unpackArrays));
    requests.rows = Array.from(requests.columns.id.keys());
    requests.firstPhase = new Uint32Array(requests.rows.length + 1);
    requests.columns.num_phases.forEach((count, row) => (requests.firstPhase[row + 1] = requests.firstPhase[row] + count));
    return requests;
  }

  text(name, row) {
    return this.dictionaries[name][this.columns[name][row]];
  }

  missed(row) {
    return this.text("slo", row).startsWith("FAIL");
  }

  end(row) {
    return this.columns.arrival_s[row] + (this.columns.num_phases[row] ? this.phases.end_s[this.firstPhase[row + 1] - 1] : 0);
  }

  phasesOf(row) {
    const [arrival, phases] = [this.columns.arrival_s[row], []];
    for (let index = this.firstPhase[row]; index < this.firstPhase[row + 1]; index++) {
      const start = phases.at(-1)?.end ?? arrival;
      phases.push({ name: this.dictionaries.phase[this.phases.phase[index]], start, end: arrival + this.phases.end_s[index] });
    }
    return phases;
  }

  title(row) {
    return `request ${this.columns.id[row]}${this.dictionaries.class.length > 1 ? ` (${this.text("class", row)})` : ""}`;
  }
}

const describePhase = ({ name, start, end }) => `${name} for ${FORMATS.ms((end - start) * 1e3)}, from ${FORMATS.time(start)}`;

function requestDetail(requests, row) {
  const phases = requests.phasesOf(row);
  const [start, end] = [requests.columns.arrival_s[row], requests.end(row)];
  const bar = element("div", { className: "phases" });
  for (const phase of phases) {
    const style = `flex: ${(phase.end - phase.start) / (end - start || 1)}; background: ${PHASE_STYLES[phase.name][0]}`;
    bar.append(element("span", { title: describePhase(phase), style }));
  }
  const facts = { SLO: requests.text("slo", row), "Main cause": requests.text("cause", row), Error: requests.text("error", row) };
  const sentences = Object.entries(facts).filter(([, text]) => text).map(([label, text]) => `${label}: ${text}.`);
  const zoom = element("button", { type: "button" }, "Show on the charts");
  zoom.onclick = () => {
    const margin = Math.max((end - start) / 10, 0.005);
    timeAxis.zoom([start - margin, end + margin]);
    reveal(document.getElementById("timeline"), "center");
  };
  const swatch = (name) => element("span", { style: `color: ${PHASE_STYLES[name][0]}` }, "█ ");
  const share = (phase) => (end > start ? ` (${FORMATS.percent((100 * (phase.end - phase.start)) / (end - start))} of its time)` : "");
  const list = element("ul", {}, ...phases.map((phase) => element("li", {}, swatch(phase.name), describePhase(phase), share(phase))));
  return [element("p", {}, element("strong", {}, `${requests.title(row).replace("r", "R")}. `), sentences.join(" ")), bar, list, zoom];
}

function tableColumns(requests) {
  const { columns, latencies, dictionaries } = requests;
  const numeric = (label, values, format) => ({ label, key: (row) => values[row], text: (row) => format(values[row]) });
  const textual = (label, name) => ({ label, key: (row) => columns[name][row], text: (row) => requests.text(name, row) });
  return [
    numeric("id", columns.id, String),
    dictionaries.class.length > 1 && textual("class", "class"),
    dictionaries.model?.length > 1 && textual("model", "model"),
    columns.prefill_replica && numeric("prefill replica", columns.prefill_replica, FORMATS.number),
    columns.replica && numeric("replica", columns.replica, FORMATS.number),
    numeric("arrival", columns.arrival_s, FORMATS.time),
    numeric("prompt tokens", columns.prompt_tokens, FORMATS.number),
    columns.output_tokens && numeric("output tokens", columns.output_tokens, FORMATS.number),
    ...Object.entries(latencies).map(([label, values]) => numeric(label, values, FORMATS.ms)),
    columns.preemptions.some(Boolean) && numeric("preemptions", columns.preemptions, FORMATS.number),
    textual("outcome", "outcome"),
    dictionaries.slo.some(Boolean) && { ...textual("SLO", "slo"), text: (row) => requests.text("slo", row).slice(0, 4) },
  ].filter(Boolean);
}

// Returns a function that opens a request by its row.
function setUpTable(root, requests) {
  const columns = tableColumns(requests);
  const filters = {
    all: () => true,
    missed: (row) => requests.missed(row),
    preempted: (row) => requests.columns.preemptions[row] > 0,
    failed: (row) => requests.text("outcome", row) !== "ok",
  };
  const [filter, previous, next] = root.querySelectorAll("select, .controls button");
  const state = { column: columns.find(({ label }) => label === requests.sort_by) ?? columns[0], sign: -1, page: 0, open: null, rows: [] };

  function sort() {
    const keys = Float64Array.from(requests.rows, (row) => state.sign * state.column.key(row));
    keys.forEach((key, row) => Number.isNaN(key) && (keys[row] = Infinity)); // unknown values go last
    state.rows = requests.rows.filter(filters[filter.value]).sort((a, b) => keys[a] - keys[b] || a - b);
    state.page = 0;
  }

  function headerCell(column) {
    const isSorted = column === state.column;
    const button = element("button", { type: "button" }, column.label + (isSorted ? (state.sign < 0 ? " ↓" : " ↑") : ""));
    button.onclick = () => {
      Object.assign(state, { column, sign: isSorted ? -state.sign : -1 });
      sort();
      draw();
      root.querySelector("th[aria-sort] button").focus();
    };
    return element("th", { scope: "col", ariaSort: isSorted ? (state.sign < 0 ? "descending" : "ascending") : null }, button);
  }

  function bodyRows(row) {
    const cells = columns.slice(1).map((column) => {
      const cell = element("td", { className: column.label === "SLO" && requests.missed(row) ? "bad" : "" }, column.text(row));
      if (column.label === "SLO") cell.append(element("small", {}, requests.text("slo", row).slice(6)));
      cell.dataset.label = column.label;
      return cell;
    });
    const button = element("button", { type: "button", ariaExpanded: String(state.open === row) }, `#${columns[0].text(row)}`);
    const line = element("tr", {}, element("th", { scope: "row" }, button), ...cells);
    line.firstChild.dataset.label = columns[0].label;
    line.onclick = () => {
      state.open = state.open === row ? null : row;
      draw();
      root.querySelector("[aria-expanded=true]")?.focus({ preventScroll: true });
    };
    if (state.open !== row) return [line];
    return [line, element("tr", { className: "detail" }, element("td", { colSpan: columns.length }, ...requestDetail(requests, row)))];
  }

  function draw() {
    const [first, total] = [state.page * PAGE_ROWS, state.rows.length];
    const last = Math.min(first + PAGE_ROWS, total);
    root.querySelector("thead tr").replaceChildren(...columns.map(headerCell));
    root.querySelector("tbody").replaceChildren(...state.rows.slice(first, last).flatMap(bodyRows));
    root.querySelector("output").textContent = total ? `${FORMATS.number(first + 1)} to ${FORMATS.number(last)} of ${FORMATS.number(total)}` : "none";
    [previous.disabled, next.disabled] = [!first, last === total];
    fitTables();
  }

  filter.onchange = () => (sort(), draw());
  previous.onclick = () => (state.page--, draw());
  next.onclick = () => (state.page++, draw());
  filter.onchange();

  return (row) => {
    filter.value = "all";
    sort();
    Object.assign(state, { open: row, page: Math.floor(state.rows.indexOf(row) / PAGE_ROWS) });
    draw();
    reveal(root.querySelector(".detail"), "center");
  };
}

const requestsRoot = document.getElementById("requests");
const requestsReady = requestsRoot && Requests.load(embeddedJson(requestsRoot));
const tableReady = requestsReady?.then((requests) => setUpTable(requestsRoot, requests));
const openRequest = async (row) => (await tableReady)(row);
