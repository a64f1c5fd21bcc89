// Helpers for the other scripts, and the behaviour that every page has: links, folds, commands to copy, and tables that fit.

function element(tag, properties = {}, ...children) {
  const created = Object.assign(document.createElement(tag), properties);
  created.append(...children);
  return created;
}

const escapeHtml = (text) => element("span", { textContent: text }).innerHTML;
const nextTask = () => new Promise((resolve) => setTimeout(resolve));
const embeddedJson = (parent) => JSON.parse(parent.querySelector(":scope > script").textContent);

// These follow formatting.py.
const numberFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const countFormat = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const known = (format) => (value) => (value === null || !Number.isFinite(value) ? "–" : format(value));
const FORMATS = {
  number: known((value) => (Math.abs(value) >= 99.95 ? countFormat : numberFormat).format(value)),
  ms: known((ms) => (Math.abs(ms) >= 999.5 ? `${FORMATS.number(ms / 1000)} s` : `${FORMATS.number(+ms.toFixed(2))} ms`)),
  time: known((seconds) => `${+seconds.toFixed(3)} s`),
  percent: known((value) => (value >= 99.95 && value < 100 ? ">99.9%" : value > 0 && value < 0.05 ? "<0.1%" : `${+value.toFixed(1)}%`)),
  dollars: known((value) => `$${FORMATS.number(value)}`),
  category: String,
};

async function gunzip(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
}

const runPacked = async (base64) => document.head.append(element("script", { text: new TextDecoder().decode(await gunzip(base64)) }));

// The inverse of packing.pack_array.
const ARRAYS = { uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, float32: Float32Array, float64: Float64Array };
async function unpackArray({ dtype, data }) {
  const [packed, size] = [new Uint8Array(await gunzip(data)), ARRAYS[dtype].BYTES_PER_ELEMENT];
  const [bytes, count] = [new Uint8Array(packed.length), packed.length / size];
  for (let byte = 0; byte < size; byte++) for (let index = 0; index < count; index++) bytes[index * size + byte] = packed[byte * count + index];
  return new ARRAYS[dtype](bytes.buffer);
}
const unpackArrays = async (packed) =>
  Object.fromEntries(await Promise.all(Object.entries(packed).map(async ([name, array]) => [name, await unpackArray(array)])));

// Opens the folds that hide an element, and its own.
function reveal(target, block = "start") {
  for (let inner = target.querySelector(":scope > .fold") ?? target; inner; inner = inner.parentElement) if (inner.matches("details")) inner.open = true;
  target.scrollIntoView({ block });
}

function setUpFolds() {
  const follow = (hash) => {
    const target = document.getElementById(hash.slice(1));
    if (target) reveal(target);
  };
  follow(location.hash);
  addEventListener("hashchange", () => follow(location.hash));
  for (const link of document.querySelectorAll(".parts a")) link.onclick = () => follow(link.hash); // the hash may be this already
  const openedForPrint = [];
  addEventListener("beforeprint", () => document.querySelectorAll(".fold:not([open])").forEach((fold) => ((fold.open = true), openedForPrint.push(fold))));
  addEventListener("afterprint", () => openedForPrint.splice(0).forEach((fold) => (fold.open = false)));
}

// A browser would break a flag at its hyphens. A number stays with its flag too.
const FLAG = /(?<![\w-])(--[a-z][a-z0-9-]{0,39}(?: \d{1,12}(?!\S*\w))?)/;
const withWholeFlags = (text) => text.split(FLAG).map((part, index) => (index % 2 ? element("span", { className: "flag" }, part) : part));

function keepFlagsWhole() {
  for (const parent of document.querySelectorAll("main :not(script, .command *)"))
    for (const text of [...parent.childNodes].filter((node) => node instanceof Text && FLAG.test(node.data))) text.replaceWith(...withWholeFlags(text.data));
}

function addCopyButton(command) {
  const [text, button] = [command.querySelector("pre"), element("button", { type: "button", ariaLive: "polite" }, "Copy")];
  button.onclick = async () => {
    let isCopied = true;
    try {
      await navigator.clipboard.writeText(command.dataset.command);
    } catch {
      getSelection().selectAllChildren(text); // a page that is served over plain HTTP has no clipboard
      isCopied = document.execCommand("copy");
    }
    button.textContent = isCopied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  };
  command.append(button);
}

// A report may be sent without the folder around it, so a link checks for its page before leaving this one.
function pageExists(href) {
  return new Promise((resolve) => {
    const settle = (exists) => () => (probe.remove(), resolve(exists));
    const probe = element("link", { rel: "preload", as: "script", href, onload: settle(true), onerror: settle(false) });
    document.head.append(probe);
  });
}

function setUpLinks() {
  const isInItsFolder = decodeURIComponent(location.pathname).endsWith(document.body.dataset.path);
  for (const link of document.querySelectorAll("a[data-page]")) {
    const fallback = document.getElementById(link.hash.slice(1));
    if (isInItsFolder) link.href = link.dataset.page;
    link.addEventListener("click", async (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      if (await pageExists(link.dataset.page)) return location.assign(link.dataset.page);
      const text = ` The full report, ${decodeURIComponent(link.dataset.page)}, was not sent with this file.`;
      const parent = fallback ?? link.parentElement;
      if (!parent.querySelector(".missing")) parent.append(element("small", { className: "missing" }, text));
      if (fallback) reveal(fallback);
    });
  }
}

// A table that is wider than the screen is laid out as one block for each row.
function fitTables() {
  for (const table of document.querySelectorAll("table")) {
    table.classList.remove("stacked");
    table.classList.toggle("stacked", table.offsetWidth > table.parentElement.clientWidth + 1);
  }
}

setUpLinks();
keepFlagsWhole();
document.querySelectorAll(".command").forEach(addCopyButton);
fitTables();
setUpFolds();
addEventListener("resize", fitTables);
addEventListener("toggle", fitTables, true);
