// Charts as SVG, from the data that charts.py prepares.

const SERIES = ["#4a6fa5", "#e08e2b", "#2a9d8f", "#d1495b", "#8663b5", "#8c6a4f", "#d574b4", "#5fb0d6", "#9aa83a", "#556070"];

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

const label = (x, y, text, style = "") => shape("text", { x, y, class: style }, text);
const line = (points, attributes) => shape("polyline", { points: points.join(" "), ...attributes });
const rectangle = (x, y, width, height, attributes) => shape("rect", { x, y, width, height, ...attributes });
/** Over what is faster, so that colour is not the only sign of it. */
const stripes = (d) => shape("path", { class: "stripes", d });
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

/** A shade runs from 0 (pale) to 1, and a signed one also down to -1. */
function colour(shade, signed) {
  const hue = !signed ? "more" : shade > 0 ? "slower" : "faster";
  return `color-mix(in srgb, var(--${hue}) ${100 * Math.abs(shade)}%, var(--pale))`;
}

/** Left and right go through all the stops in turn. Up and down go to the nearest on another line. */
function nextStop(stops, from, key) {
  if (!from) return stops[0];
  const [x, y] = from;
  const distance = (stop) => Math.hypot(stop[0] - x, stop[1] - y);
  const nearest = (some) => some.reduce((best, stop) => (distance(stop) < distance(best) ? stop : best), some[0]);
  if (key === "ArrowUp") return nearest(stops.filter((stop) => stop[1] < y - 1)) ?? from;
  if (key === "ArrowDown") return nearest(stops.filter((stop) => stop[1] > y + 1)) ?? from;
  // Marks that lie on one another would hold the keys for ever.
  const apart = [...new Map(stops.map((stop) => [String(stop), stop])).values()];
  return apart[apart.indexOf(nearest(apart)) + (key === "ArrowLeft" ? -1 : 1)] ?? from;
}

const KEYS_HELP = "Chart. The arrow keys move between its marks, Enter opens one, and Escape zooms out.";

/**
 * A picture that follows its width. A subclass has `height`, `marks()`, `tipAt(x, y)` for the text at a pixel, and
 * `stops()` for the pixels that the arrow keys visit. It may act on a click or Enter in `activate(x, y)`.
 */
class Chart {
  constructor(host, data) {
    this.data = data;
    this.legend = element("div", { className: "legend" });
    this.svg = shape("svg", { height: this.height, tabindex: 0, role: "application", "aria-label": KEYS_HELP });
    const tip = element("div", { className: "tip", role: "status", hidden: true });
    const cursor = element("div", { className: "cursor", hidden: true });
    this.stage = element("div", { className: "stage" }, this.svg, tip, cursor);
    this.svg.onclick = (event) => {
      if (!this.wasDragged && event.detail < 2) this.activate?.(...this.pointer(event));
    };
    this.svg.onkeydown = (event) => this.press(event, tip, cursor);
    this.svg.onblur = () => (tip.hidden = cursor.hidden = true);
    host.append(this.legend, this.stage);
    this.svg.onpointermove = this.svg.onpointerup = (event) => this.showTip(tip, ...this.pointer(event));
    // A finger leaves as soon as it has tapped.
    this.svg.onpointerleave = (event) => (tip.hidden ||= event.pointerType !== "touch");
    this.svg.onpointercancel = () => (tip.hidden = true);
    new ResizeObserver(() => this.fit()).observe(this.stage);
  }

  fit() {
    const width = Math.max(this.stage.clientWidth, 200);
    if (width === this.width) return;
    this.width = width;
    this.svg.setAttribute("viewBox", `0 0 ${width} ${this.height}`);
    this.draw();
  }

  draw() {
    this.svg.replaceChildren(...this.marks());
  }

  press(event, tip, cursor) {
    if (event.key.startsWith("Arrow")) this.stop = nextStop(this.stops(), this.stop, event.key);
    else if (event.key === "Enter" && this.stop) this.activate?.(...this.stop);
    else if (event.key === "Escape") this.zoomOut();
    else return;
    event.preventDefault();
    cursor.hidden = tip.hidden = !this.stop || !event.key.startsWith("Arrow");
    if (cursor.hidden) return;
    [cursor.style.left, cursor.style.top] = this.stop.map((pixel) => `${pixel}px`);
    this.showTip(tip, ...this.stop);
  }

  pointer(event) {
    const corner = this.svg.getBoundingClientRect();
    return [event.clientX - corner.left, event.clientY - corner.top];
  }

  showTip(tip, x, y) {
    const lines = (this.tipAt(x, y) ?? "").split("\n").filter(Boolean);
    tip.replaceChildren(...lines.map((text) => element("div", {}, text)));
    tip.hidden = !lines.length;
    tip.style.left = `${Math.max(x + 14 + tip.offsetWidth < this.width ? x + 14 : x - 14 - tip.offsetWidth, 0)}px`;
    tip.style.top = `${y < this.height / 2 ? y + 14 : y - 14 - tip.offsetHeight}px`;
  }
}

class Icicle extends Chart {
  constructor(host, data) {
    super(host, data);
    this.whole = this.focus = { name: data.whole, size: 0, children: [] };
    linkTree(this.focus, data.boxes);
    // A box must hold its children, even where they overlap in time.
    for (const box of [this.focus, ...data.boxes].reverse()) {
      box.size = Math.max(box.size, box.children.reduce((sum, child) => sum + child.size, 0));
      box.children.sort((a, b) => b.size - a.size);
    }
  }

  get height() {
    return 380;
  }

  zoom(box) {
    this.focus = box;
    this.draw();
  }

  marks() {
    const { focus } = this;
    const trail = (box) => (box ? [...trail(box.parent), box] : []);
    const crumb = (box) => element("button", { className: "crumb", onclick: () => this.zoom(box) }, box.name);
    this.legend.replaceChildren(...trail(focus).map(crumb));
    const levels = (box) => 1 + Math.max(0, ...box.children.map(levels));
    const roots = focus.parent ? [focus] : focus.children;
    const columns = Math.min(Math.max(...roots.map(levels)), Math.floor(this.width / 80), 8);
    this.placed = [];
    const place = (boxes, column, top) => {
      for (const box of boxes.filter(({ size }) => size > 0)) {
        const [width, height] = [this.width / columns, (this.height * box.size) / focus.size];
        const hidesMore = column === columns - 1 && box.children.length > 0;
        this.placed.push({ box, left: column * width, top, width, height, hidesMore });
        if (!hidesMore) place(box.children, column + 1, top);
        top += height;
      }
    };
    place(roots, 0, 0);
    return this.placed.map((placed) => this.box(placed));
  }

  box({ box, left, top, width, height, hidesMore }) {
    const fill = colour(box.shade, this.data.signed);
    const group = shape("g", { class: "box", "aria-label": box.name }, rectangle(left, top, width, height, { fill }));
    if (box.shade < 0) group.append(stripes(`M${left} ${top}h${width}v${height}H${left}z`));
    const texts = [box.name, hidesMore ? `${box.text} ▸` : box.text].slice(0, Math.floor(height / 15));
    const firstLine = top + Math.min(height / 2, 11);
    group.append(...texts.map((text, n) => label(left + 5, firstLine + 14 * n, fitted(text, width - 8))));
    return group;
  }

  boxAt(x, y) {
    const inColumn = this.placed.filter(({ left, width }) => x >= left && x < left + width);
    return inColumn.find(({ top, height }) => y >= top && y < top + height)?.box;
  }

  activate(x, y) {
    const box = this.boxAt(x, y);
    if (box && !box.children.length && modules.has(box.label)) goTo(box.label);
    else if (box) this.zoom(box === this.focus ? box.parent : box);
  }

  zoomOut() {
    this.zoom(this.whole);
  }

  stops() {
    return this.placed.map(({ left, top, width, height }) => [left + width / 2, top + height / 2]);
  }

  tipAt(x, y) {
    const box = this.boxAt(x, y);
    return box && `${box.name}\n${box.tip}`;
  }
}

/** A chart with two axes, which zooms to what is dragged over. A subclass draws its marks in `inside()`. */
class Framed extends Chart {
  zoomed = {};
  /** Pixels that are kept free on the right, for text. */
  spare = 0;

  constructor(host, data) {
    super(host, data);
    this.reset = element("button", { className: "reset", onclick: () => this.zoomOut() }, "Zoom out");
    this.stage.append(this.reset);
    this.svg.classList.add("framed");
    this.svg.ondblclick = this.reset.onclick;
    this.svg.onpointerdown = (event) => event.button === 0 && this.drag(event);
  }

  zoom(ranges) {
    this.zoomed = ranges;
    this.draw();
  }

  zoomOut() {
    this.zoom({});
  }

  /** A drag along one axis leaves the other as it is. */
  drag(press) {
    const { left, top, right, bottom } = this.frame;
    const within = ([x, y]) => [clamp(x, left + 0.01, right - 0.01), clamp(y, top + 0.01, bottom - 0.01)];
    const [x0, y0] = within(this.pointer(press));
    const band = shape("path", { class: "band" });
    const ranges = {};
    const follow = (event) => {
      const [x1, y1] = within(this.pointer(event));
      const [wide, tall] = [x1 - x0, y1 - y0].map((length) => Math.abs(length) > 8);
      ranges.x = wide ? this.x.between(x0, x1) : this.zoomed.x;
      ranges.y = tall ? this.y.between(y0, y1) : this.zoomed.y;
      const [xa, xb] = wide ? [x0, x1] : [left, right];
      const [ya, yb] = tall ? [y0, y1] : [top, bottom];
      band.setAttribute("d", `M${xa} ${ya}H${xb}V${yb}H${xa}Z`);
      if (wide || tall) this.svg.append(band);
      else band.remove();
    };
    this.svg.setPointerCapture(press.pointerId);
    this.svg.addEventListener("pointermove", follow);
    this.svg.onlostpointercapture = () => {
      this.svg.removeEventListener("pointermove", follow);
      this.wasDragged = band.isConnected;
      if (this.wasDragged) this.zoom(ranges);
    };
  }

  /** The values that an axis must reach, if it has no range of its own. */
  values() {
    return [];
  }

  marks() {
    const { x, y } = this.data;
    const range = (side) => this.zoomed[side] ?? wholeRange(this.data[side], this.values(side));
    const [top, right] = [8, this.width - 2];
    const bottom = this.height - (x.hidden ? 0 : x.title ? 42 : 24);
    this.y = y.names ? new Scale(y, range("y"), top, bottom) : new Scale(y, range("y"), bottom, top);
    const yTicks = this.y.ticks(y.names ? 13 : 28);
    const yRoom = Math.min(widest(yTicks.map(([, text]) => text)), 0.45 * this.width);
    const left = yRoom + (y.title ? 30 : 10);
    this.x = new Scale(x, range("x"), left, right - this.spare);
    this.frame = { left, top, right, bottom };
    this.reset.hidden = !this.zoomed.x && !this.zoomed.y;

    const marks = [];
    const yTexts = fittedApart(yTicks.map(([, text]) => text), yRoom);
    for (const [n, [value]] of yTicks.entries()) {
      const at = this.y.pixel(value);
      marks.push(label(left - 8, at, yTexts[n], this.moduleAt?.(value) ? "y tick linked" : "y tick"));
      marks.push(line([[left, at], [right, at]], { class: "y rule" }));
    }
    const xRoom = Math.min(widest(x.names ?? this.x.ticks(50).map(([, text]) => text)), 140);
    for (const [value, text] of this.x.ticks(xRoom + 12)) {
      const at = this.x.pixel(value);
      const shown = x.names ? fitted(text, xRoom) : text;
      const half = textWidth(shown) / 2;
      marks.push(label(clamp(at, half, this.width - half), bottom + 14, shown, "x tick"));
      if (!x.names) marks.push(line([[at, top], [at, bottom]], { class: "x rule" }));
    }
    if (x.title) marks.push(label((left + right) / 2, bottom + 34, x.title, "title"));
    if (y.title) marks.push(shape("text", { class: "title", transform: `translate(8 ${bottom / 2}) rotate(-90)` }, y.title));
    // An inner picture with the same coordinates clips what a zoom pushes out of the frame.
    const [width, height] = [right - left, bottom + 4];
    return [...marks, shape("svg", { x: left, width, height, viewBox: `${left} 0 ${width} ${height}` }, ...this.inside())];
  }
}

class Bars extends Framed {
  spare = widest(this.data.bars.map(({ text }) => text)) + 6;

  get height() {
    return 25 * this.data.bars.length + 32;
  }

  inside() {
    const { x, y } = this;
    return this.data.bars.flatMap(({ from, to, text, tone }, row, bars) => {
      const [left, right] = [x.pixel(from), x.pixel(to)].sort((a, b) => a - b);
      const bar = rectangle(left, y.pixel(row - 0.38), Math.max(right - left, 1), 0.76 * y.step, { class: `mark ${tone}` });
      const toNext = row + 1 < bars.length ? [row + 0.38, row + 0.62] : [];
      const link = line(toNext.map((place) => [x.pixel(to), y.pixel(place)]), { class: "link" });
      return [bar, link, label(right + 5, y.pixel(row), text, "value")];
    });
  }

  moduleAt(row) {
    return moduleNamedIn(this.data.y.names[row] ?? "");
  }

  activate(_, y) {
    const name = this.moduleAt(Math.round(this.y.place(y)));
    if (name) goTo(name);
  }

  stops() {
    return this.data.bars.map(({ from, to }, row) => [this.x.pixel((from + to) / 2), this.y.pixel(row)]);
  }

  tipAt(_, y) {
    const row = Math.round(this.y.place(y));
    return this.data.bars[row] && `${this.data.y.names[row]}\n${this.data.bars[row].text}`;
  }
}

class Cells extends Framed {
  constructor(host, data) {
    super(host, data);
    const { title, ends: [low, high] } = data.colourKey;
    const stops = multiples(0.05, 0, 1).map((part) => colour(low.shade + part * (high.shade - low.shade), data.signed));
    const ramp = element("i", { className: "ramp", style: `background: linear-gradient(to right, ${stops})` });
    this.legend.append(element("span", {}, element("b", {}, title), ` ${low.text}`, ramp, high.text));
    if (low.shade < 0) this.stage.after(element("p", { className: "note" }, "Striped cells went down, and plain ones up."));
  }

  get height() {
    return clamp(this.data.y.names.length, 2, 40) * 24 + 50;
  }

  /** All cells of a shade are one path, since an element for each would be slow. */
  inside() {
    const { x, y, data } = this;
    // A cell keeps two pixels, and strong shades are drawn last, so that one odd cell among thousands shows.
    const [width, height] = [x.step, y.step].map((step) => (step > 6 ? step - 1 : Math.max(step, 2)));
    const outlines = new Map();
    const labels = [];
    for (const row of multiples(1, y.low, y.high)) {
      for (const column of multiples(1, x.low, x.high)) {
        const [shade, text] = [data.shades[row][column], data.texts[row][column]];
        if (shade === null) continue;
        const outline = `M${x.pixel(column - 0.5)} ${y.pixel(row - 0.5)}h${width}v${height}h${-width}z`;
        outlines.set(shade, (outlines.get(shade) ?? "") + outline);
        if (width > 30 && height > 14) labels.push(label(x.pixel(column), y.pixel(row), text, "figure"));
      }
    }
    const shades = [...outlines.keys()].sort((a, b) => Math.abs(a) - Math.abs(b));
    const path = (shade) => shape("path", { class: "cells", d: outlines.get(shade), fill: colour(shade, data.signed) });
    const faster = shades.filter((shade) => shade < 0).map((shade) => outlines.get(shade));
    const paths = [...shades.map(path), stripes(faster.join(""))];
    return widest(labels.map((text) => text.textContent)) < width ? [...paths, ...labels] : paths;
  }

  stops() {
    const { x, y } = this;
    return multiples(1, y.low, y.high).flatMap((row) => multiples(1, x.low, x.high).map((n) => [x.pixel(n), y.pixel(row)]));
  }

  tipAt(x, y) {
    const { data, frame } = this;
    if (x < frame.left || y < frame.top || y >= frame.bottom) return undefined;
    const [column, row] = [Math.round(this.x.place(x)), Math.round(this.y.place(y))];
    const text = data.texts[row]?.[column];
    return text && `${text}\n${data.x.title} ${data.x.names[column]}\n${data.y.title} ${data.y.names[row]}`;
  }
}

/** Marks at points, of which the nearest gives the tip. */
class Dotted extends Framed {
  dots = this.data.dots;

  at(dot) {
    return [this.x.pixel(dot.x), this.y.pixel(dot.y)];
  }

  stops() {
    const { left, right } = this.frame;
    return this.dots.map((dot) => this.at(dot)).filter(([x]) => x >= left && x <= right);
  }

  tipAt(x, y) {
    const distances = this.dots.map((dot) => Math.hypot(this.x.pixel(dot.x) - x, this.y.pixel(dot.y) - y));
    const least = Math.min(20, ...distances);
    return this.dots[distances.indexOf(least)]?.tip;
  }
}

/** Each tone has a shape of its own. */
function eventMark(tone, cx, cy, r) {
  if (tone === "bad") return shape("path", { class: "cross", d: `M${cx - 5} ${cy - 5}l10 10m0 -10l-10 10` });
  if (tone === "odd") return shape("path", { class: "mark odd", d: `M${cx - r - 1} ${cy + r}h${2 * r + 2}L${cx} ${cy - r - 1}z` });
  return shape("circle", { cx, cy, r: tone === "muted" ? r / 2 + 1 : r, class: `mark ${tone}` });
}

class Lanes extends Dotted {
  constructor(host, data) {
    super(host, data);
    for (const [tone, words] of Object.entries(data.legend)) {
      this.legend.append(element("span", {}, shape("svg", { width: 18, height: 14 }, eventMark(tone, 8, 7, 5)), words));
    }
  }

  get height() {
    const lanes = this.data.y.names.length;
    return lanes * (lanes <= 16 ? 34 : 14) + 18;
  }

  /** From an event that waits to where the other lane stands still. Bowed, so that it does not pass for a link. */
  arc(dot, lane) {
    const own = this.dots.filter(({ y }) => y === lane);
    const end = own.find(({ tone }) => tone === "bad") ?? own.find(({ tone }) => tone === "waiting") ?? own.at(-1);
    const [[fromX, fromY], [toX, toY]] = [this.at(dot), this.at(end ?? { ...dot, y: lane })];
    const bow = Math.min(fromX, toX) - Math.min(8 + Math.abs(toY - fromY) / 4, 1.8 * this.x.step);
    const d = `M${fromX} ${fromY}Q${bow} ${(fromY + toY) / 2} ${toX} ${toY}`;
    return shape("path", { class: end?.tone === "bad" ? "awaited" : "awaited indirect", d });
  }

  inside() {
    const { x, y, frame } = this;
    const atFault = new Set(this.dots.filter((dot) => dot.tone === "bad").map((dot) => dot.y));
    const width = frame.right - frame.left;
    const marks = [...atFault].map((lane) => rectangle(frame.left, y.pixel(lane - 0.5), width, y.step, { class: "faulty" }));
    for (const link of new Set(this.dots.map((dot) => dot.link).filter((link) => link !== null))) {
      const partners = this.dots.filter((dot) => dot.link === link);
      marks.push(line(partners.map((dot) => this.at(dot)), { class: "link" }));
    }
    for (const dot of this.dots) marks.push(...dot.awaits.map((lane) => this.arc(dot, lane)));
    const r = clamp(Math.min(x.step, y.step) / 4, 3, 6);
    const hasRoom = x.step > 50;
    for (const dot of this.dots) {
      const [cx, cy] = this.at(dot);
      marks.push(eventMark(dot.tone, cx, cy, r));
      if (!dot.label || y.step <= 24) continue;
      // What is at fault is named at any width, under its mark, where no other label is in the way.
      if (dot.tone === "bad") {
        const text = fitted(dot.label, width - 30);
        marks.push(label(clamp(cx + 7, frame.left, frame.right - textWidth(text)), cy + 11, text, "event fault"));
      } else if (hasRoom) marks.push(label(cx + 7, cy - 10, fitted(dot.label, 1.15 * x.step), "event"));
    }
    return marks;
  }
}

class Points extends Dotted {
  hidden = new Set();

  constructor(host, data) {
    super(host, data);
    this.show();
    if (data.legend) this.legend.append(...data.series.map((name) => this.toggle(name)));
  }

  get height() {
    return this.data.height;
  }

  colour(name) {
    return SERIES[this.data.series.indexOf(name) % SERIES.length];
  }

  show() {
    this.dots = this.data.dots.filter((dot) => dot.y !== null && !this.hidden.has(dot.series));
  }

  toggle(name) {
    const swatch = element("i", { style: `background: ${this.colour(name)}` });
    const button = element("button", { ariaPressed: "true" }, swatch, name);
    button.onclick = () => {
      if (!this.hidden.delete(name)) this.hidden.add(name);
      button.ariaPressed = String(!this.hidden.has(name));
      this.show();
      this.draw();
    };
    return button;
  }

  values(side) {
    const bounds = (this.data.bounds ?? []).flatMap(({ points }) => points.map(([x, y]) => ({ x, y })));
    return [...this.dots, ...bounds].flatMap((dot) => (this.data.diagonal ? [dot.x, dot.y] : dot[side]));
  }

  /** A rule at each mark that has room for its label, and a ring around the peak. */
  landmarks() {
    const { data, frame } = this;
    const drawn = [];
    let free = frame.left;
    for (const [at, text] of data.marks ?? []) {
      const x = this.x.pixel(at);
      if (x < free) continue;
      drawn.push(line([[x, frame.top], [x, frame.bottom]], { class: "link" }));
      drawn.push(label(x + 4, frame.bottom - 9, text, "event"));
      free = x + textWidth(text) + 12;
    }
    if (!data.peak) return drawn;
    const [x, y, text] = data.peak;
    const [cx, cy] = this.at({ x, y });
    const left = cx + 9 + textWidth(text) < frame.right ? cx + 9 : cx - 9 - textWidth(text);
    return [...drawn, shape("circle", { cx, cy, r: 5, class: "mark bad" }), label(left, cy - 6, text, "event fault")];
  }

  inside() {
    const { data, dots } = this;
    const marks = [];
    if (data.diagonal) {
      const ends = [this.x.low, this.x.high].map((power) => this.at({ x: 10 ** power, y: 10 ** power }));
      marks.push(line(ends, { class: "link diagonal" }));
    }
    for (const { name, points } of data.bounds ?? []) {
      const corners = points.map(([x, y]) => this.at({ x, y }));
      const [right, top] = corners.at(-1);
      marks.push(line(corners, { class: "link bound" }), label(right - textWidth(name), top - 8, name, "event"));
    }
    for (const name of data.joined ? data.series.filter((name) => !this.hidden.has(name)) : []) {
      const own = data.dots.filter((dot) => dot.series === name);
      // A missing value breaks the line.
      const pen = (n) => (n > 0 && own[n - 1].y !== null ? "L" : "M");
      const moves = own.map((dot, n) => (dot.y === null ? "" : pen(n) + this.at(dot)));
      marks.push(shape("path", { class: "series", d: moves.join(""), stroke: this.colour(name) }));
    }
    marks.push(...this.landmarks());
    for (const dot of data.bare ? [] : dots) {
      const [cx, cy] = this.at(dot);
      marks.push(shape("circle", { cx, cy, r: 3.5, class: "point", fill: this.colour(dot.series) }));
    }
    return marks;
  }
}

const CHARTS = { bars: Bars, cells: Cells, icicle: Icicle, lanes: Lanes, points: Points };
