// What the panels are built from. Strings only ever become text nodes.

const SVG = "http://www.w3.org/2000/svg";
const SAMPLES = 60;

function build(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export function element(tag, attributes, ...children) {
  return build(document.createElement(tag), attributes, children);
}

function shape(tag, attributes, ...children) {
  return build(document.createElementNS(SVG, tag), attributes, children);
}

// Changes only what differs, so that focus and selected text outlast a refresh.
export function show(id, ...children) {
  patch(document.getElementById(id), element("div", {}, ...children));
}

function patch(parent, wanted) {
  const nodes = [...wanted.childNodes];
  nodes.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old.cloneNode().isEqualNode(node.cloneNode())) patch(old, node);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
}

export const badge = (tone, text) => element("span", { class: `badge ${tone}` }, text);
export const note = (text) => element("p", { class: "note" }, text);

// A column is its heading, its class, and a function from a row to its cell.
export function table(columns, rows, rowClass = () => "") {
  const heading = ([title, kind]) => element("th", { class: kind, scope: "col" }, title);
  const cells = (row) => columns.map(([, kind, cell]) => element("td", { class: kind }, cell(row)));
  return element(
    "table",
    {},
    element("thead", {}, element("tr", {}, columns.map(heading))),
    element("tbody", {}, rows.map((row) => element("tr", { class: rowClass(row) }, cells(row)))),
  );
}

// One page of a long list. A button's `data-turn` names the list that it turns.
export class Pager {
  constructor(name, size) {
    Object.assign(this, { name, size, page: 0 });
  }

  show(rows, render) {
    const last = Math.max(0, Math.ceil(rows.length / this.size) - 1);
    this.page = Math.max(0, Math.min(this.page, last));
    const start = this.page * this.size;
    const shown = rows.slice(start, start + this.size);
    const button = (text, step, off) =>
      element("button", { "data-turn": this.name, value: step, ...(off && { disabled: "" }) }, text);
    const controls = element(
      "div",
      { class: "pager" },
      `${start + 1} to ${start + shown.length} of ${rows.length}`,
      button("Previous", -1, this.page === 0),
      button("Next", 1, this.page === last),
    );
    return [render(shown), last > 0 && controls];
  }
}

// The recent rates of one counter.
export class Series {
  rates = [];

  add(rate) {
    this.rates = [...this.rates.slice(1 - SAMPLES), rate];
  }

  count(total, time) {
    if (time > this.time) this.add(Math.max(0, total - this.total) / (time - this.time));
    Object.assign(this, { total, time });
  }

  get latest() {
    return this.rates.at(-1);
  }

  plot() {
    const top = Math.max(...this.rates) || 1;
    const step = 100 / Math.max(1, this.rates.length - 1);
    const points = this.rates
      .map((rate, n) => `${(n * step).toFixed(1)},${(19 - (17 * rate) / top).toFixed(1)}`)
      .join(" ");
    return shape(
      "svg",
      { class: "plot", viewBox: "0 0 100 20", preserveAspectRatio: "none", "aria-hidden": "true" },
      this.rates.length > 1 && [
        shape("polygon", { points: `0,20 ${points} 100,20` }),
        shape("polyline", { points }),
      ],
    );
  }
}

export function amount(value) {
  if (value === undefined) return "–";
  let power = 0;
  for (; value >= 999.5 && power < 4; power++) value /= 1000;
  return `${Number(value.toFixed(value < 99.95 ? 1 : 0))}${["", "k", "M", "G", "T"][power]}`;
}

export function age(seconds) {
  const units = [[86400, "d"], [3600, "h"], [60, "min"]];
  const [size, unit] = units.find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.max(0, Math.floor(seconds / size))} ${unit}`;
}

export function few(items, most) {
  const rest = items.length - most;
  return items.slice(0, most).join(", ") + (rest > 0 ? ` +${rest}` : "");
}
