// Sliders that judge the run's requests again under other limits.
(() => {
  const root = document.getElementById("what-if");
  if (!root) return;
  const { classes, spanS, labels, sampled } = JSON.parse(root.querySelector("script").textContent);
  const outcome = root.querySelector(".outcome");
  const STEPS = 400; // the last step of a slider is no limit

  const round = (value) => Number(value.toPrecision(3)).toLocaleString("en");
  const spell = (ms) => (ms === Infinity ? "no limit" : ms >= 1000 ? `${round(ms / 1000)} s` : `${round(ms)} ms`);
  const add = (parent, tag, properties) => parent.appendChild(Object.assign(document.createElement(tag), properties));

  function decode(base64) {
    const text = atob(base64);
    const bytes = new Uint8Array(text.length);
    for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
    return new Float32Array(bytes.buffer);
  }

  function countGood({ latencies, limits }) {
    const bounds = limits.map(Math.fround);
    let good = 0;
    for (let row = 0; row < latencies.length; row += bounds.length) {
      let column = 0;
      while (column < bounds.length && latencies[row + column] <= bounds[column]) column++;
      good += column === bounds.length;
    }
    return good;
  }

  function update() {
    const total = (count) => classes.reduce((sum, own) => sum + count(own), 0);
    const good = total(countGood);
    const attainment = (good + total((own) => own.cancelledInTime)) / total((own) => own.counted);
    const basis = sampled ? `, on a sample of ${sampled.toLocaleString("en")} requests` : "";
    outcome.textContent = `Goodput ${round(good / spanS)}/s at ${(100 * attainment).toFixed(1)}% attainment${basis}`;
  }

  function addSlider(parent, own, column) {
    let [least, most] = [Infinity, -Infinity];
    for (let index = column; index < own.latencies.length; index += labels.length) {
      if (own.latencies[index] > 0) least = Math.min(least, own.latencies[index]);
      if (own.latencies[index] > 0) most = Math.max(most, own.latencies[index]);
    }
    const ends = [least, most, own.limits[column]].filter(Number.isFinite);
    if (!ends.length) return;
    const low = Math.min(...ends) / 1.2;
    const range = Math.log((Math.max(...ends) * 1.2) / low);
    const label = add(parent, "label", { textContent: `${labels[column]}: ` });
    const shown = add(label, "output", { textContent: spell(own.limits[column]) });
    const slider = add(label, "input", { type: "range", min: 0, max: STEPS });
    slider.value = Math.min((STEPS * Math.log(own.limits[column] / low)) / range, STEPS);
    slider.addEventListener("input", () => {
      const limit = Number((low * Math.exp((range * slider.value) / STEPS)).toPrecision(3));
      own.limits[column] = Number(slider.value) === STEPS ? Infinity : limit;
      shown.textContent = spell(own.limits[column]);
      update();
    });
  }

  for (const own of classes) {
    own.latencies = decode(own.latencies);
    own.limits = own.limits.map((limit) => limit ?? Infinity);
    const group = add(root, "fieldset");
    if (classes.length > 1) add(group, "legend", { textContent: own.name });
    labels.forEach((_, column) => addSlider(group, own, column));
  }
  update();
})();
