// Draws each figure in the page's colours, and again when the reader's theme changes.
(() => {
  function draw(element) {
    const style = getComputedStyle(document.body);
    const colour = (name) => style.getPropertyValue(`--${name}`).trim();
    const { data, layout } = JSON.parse(element.nextElementSibling.textContent);
    const axis = { gridcolor: colour("rule"), zerolinecolor: colour("faint"), zeroline: false, automargin: true };
    const theme = {
      paper_bgcolor: colour("page"),
      plot_bgcolor: colour("page"),
      font: { family: style.fontFamily, size: 12, color: colour("faint") },
      margin: { l: 48, r: 12, t: 12, b: 40 },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
      dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger should scroll the page
      xaxis: { ...axis, ...layout.xaxis },
      yaxis: { ...axis, ...layout.yaxis },
    };
    Plotly.react(element, data, { ...layout, ...theme }, { displayModeBar: false, responsive: true });
  }

  // One at a time, so that the verdict and the tables can be read and scrolled meanwhile.
  async function drawAll() {
    for (const element of document.querySelectorAll(".chart")) {
      await new Promise((resume) => setTimeout(resume));
      draw(element);
    }
  }

  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawAll);
  drawAll();
})();
