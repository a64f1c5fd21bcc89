// Sliders for trying other limits. what_if.py has checked each request at every stop, so this only counts.

// `stops` has the position of each of the class's sliders. A class with no limit has no SLO, and gives null.
function classResult({ sliders, passes_from: passesFrom, counts, target }, stops) {
  const limits = sliders.map((slider, index) => ({ ...slider, stop: stops[index] })).filter((limit) => limit.stop < limit.stops.length - 1);
  if (!limits.length) return null;
  const onRequests = limits.filter((limit) => limit.passes_from === null);
  const onPercentiles = limits.filter((limit) => limit.passes_from !== null);
  // As in ClassInfo.goodput_limits_s: limits on percentiles alone lend each latency its loosest.
  const loosest = {};
  for (const { latency, stop } of onRequests.length ? onRequests : onPercentiles)
    if (latency in passesFrom) loosest[latency] = Math.max(loosest[latency] ?? 0, stop);
  const bounds = Object.entries(loosest);

  const result = { counted: 0, attained: 0, good: 0 };
  counts.counted.forEach((counted, row) => {
    const isWithin = bounds.every(([latency, stop]) => passesFrom[latency][row] <= stop);
    result.counted += isWithin ? counted : counts.counted_if_over[row];
    result.attained += isWithin ? counts.attained[row] : 0;
    result.good += isWithin ? counts.good[row] : 0;
  });
  if (!result.counted) return null;
  const meetsTarget = !onRequests.length || result.attained / result.counted >= target - 1e-12;
  const missedPercentiles = onPercentiles.filter((limit) => limit.stop < limit.passes_from).map((limit) => limit.label);
  return { ...result, missedPercentiles, target: onRequests.length ? target : null, met: meetsTarget && !missedPercentiles.length };
}

const verdictSpan = (met) => element("span", { className: met ? "good" : "bad" }, met ? "PASS" : "FAIL");

function describeClass(result) {
  if (!result) return ["no SLO"];
  const target = result.target ? ` (target ${FORMATS.percent(100 * result.target)})` : "";
  const missed = result.missedPercentiles.map((label) => `; ${label} is over its limit`).join("");
  return [verdictSpan(result.met), ` ${FORMATS.percent((100 * result.attained) / result.counted)} attainment${target}${missed}`];
}

(async () => {
  const form = document.getElementById("what-if");
  if (!form) return;
  const { classes, span_s: spanS } = embeddedJson(form);
  const reset = form.querySelector("button");
  for (const group of classes) {
    [group.passes_from, group.counts] = await Promise.all([group.passes_from, group.counts].map(unpackArrays));
    group.legend = element("legend");
    group.inputs = group.sliders.map(({ stops, declared }) => element("input", { type: "range", min: 0, max: stops.length - 1, defaultValue: declared }));
    const labels = group.sliders.map(({ label }, index) => element("label", {}, `${label}: `, element("output"), group.inputs[index]));
    form.append(element("fieldset", {}, group.legend, ...labels));
  }

  // The sliders are the only state, so the results agree with them whatever the browser restores.
  function update() {
    const results = classes.map((group) => {
      const stops = group.inputs.map((input) => Number(input.value));
      group.inputs.forEach((input, index) => (input.ariaValueText = input.previousSibling.textContent = group.sliders[index].stops[stops[index]]));
      const result = classResult(group, stops);
      group.legend.replaceChildren(...(classes.length > 1 ? [element("strong", {}, `${group.name}: `), ...describeClass(result)] : []));
      return result;
    }).filter(Boolean);
    const goodput = `goodput ${FORMATS.number(results.reduce((sum, { good }) => sum + good, 0) / (spanS ?? Infinity))}/s over the whole run`;
    const verdict = classes.length > 1 ? [verdictSpan(results.every(({ met }) => met))] : describeClass(results[0]);
    form.querySelector(".outcome").replaceChildren(...(results.length ? [...verdict, `, ${goodput}`] : ["No limit is set. Move a slider to try one."]));
    reset.disabled = classes.every(({ inputs }) => inputs.every((input) => input.value === input.defaultValue));
  }

  form.addEventListener("input", update);
  reset.addEventListener("click", () => (form.reset(), update()));
  addEventListener("pageshow", () => setTimeout(update));
  update();
})();
