// Spans in time, from the data that strips.py prepares.

const LINE_HEIGHT = 18;
const THIN = 2;

/** As words.py writes it. */
function duration(ns) {
  const [size, unit] = UNITS.ns.findLast(([least]) => ns >= least * 0.9995) ?? UNITS.ns[0];
  const scaled = ns / size;
  return scaled.toFixed(size === 1 || scaled >= 99.95 ? 0 : scaled < 9.995 ? 2 : 1) + unit;
}

/** As much of a name's start as fits, with its instance's number. */
function opening(name, room) {
  if (textWidth(name) <= room) return name;
  const ending = `…${name.match(/#\d+$/) ?? ""}`;
  const letters = [...name].slice(0, room / 4);
  while (letters.length && textWidth(letters.join("") + ending) > room) letters.pop();
  return letters.length ? letters.join("") + ending : "";
}

class Strips extends Framed {
  /** For each strip, the time that is drawn at 0. */
  origins = [];
  chosen = [];

  constructor(host, data) {
    super(host, data);
    const { line, start, length, busy, key, name, tone } = data.spans;
    this.spans = line.map((own, n) => ({
      line: own,
      strip: data.lines[own].strip,
      start: start[n],
      end: start[n] + length[n],
      busy: Math.min(busy[n], length[n]),
      key: key[n],
      name: data.names[name[n]],
      tone: data.tones[tone[n]],
    }));
    this.kernels = element("div", { className: "kernels" });
    host.append(this.kernels);
  }

  activate(x, y) {
    const span = this.spanAt(x, y);
    if (span?.key >= 0) this.choose(span);
  }

  stops() {
    const { frame, y } = this;
    const inView = (span) => this.edges(span).map((edge) => clamp(edge, frame.left, frame.right));
    const visible = this.spans.map((span) => [...inView(span), span.line]).filter(([left, right]) => right - left >= THIN);
    return visible.map(([left, right, line]) => [(left + right) / 2, y.pixel(line)]);
  }

  get height() {
    return LINE_HEIGHT * this.data.lines.length + 32;
  }

  zoom({ x }) {
    if (!x) {
      [this.origins, this.chosen] = [[], []];
      this.kernels.replaceChildren();
    }
    super.zoom({ x });
  }

  /** Sets the same call of a module on each strip under this one, and lists the kernels of all its calls. */
  choose(span) {
    const calls = (strip) => this.spans.filter((other) => other.key === span.key && other.strip === strip);
    const progress = (calls(span.strip).indexOf(span) + 0.5) / calls(span.strip).length;
    const strips = [...new Set(this.data.lines.map(({ strip }) => strip))];
    const partners = strips.map(calls).map((own) => own[Math.floor(progress * own.length)]);
    this.origins = partners.map((partner) => (partner ?? span).start);
    this.chosen = partners.filter(Boolean);
    const longest = Math.max(1, ...this.chosen.map(({ start, end }) => end - start));
    this.zoom({ x: [-0.1 * longest, 1.1 * longest] });

    const holds = (outer, inner) =>
      inner.strip === outer.strip && inner.line >= outer.line && inner.start >= outer.start && inner.end <= outer.end;
    const within = this.spans.filter((inner) => inner.key >= 0 && this.chosen.some((outer) => holds(outer, inner)));
    const keys = new Set(within.map(({ key }) => key));
    const rows = this.data.details.keys.flatMap((key, row) => (keys.has(key) ? [row] : []));
    const table = element("div");
    this.kernels.replaceChildren(element("h3", {}, `Kernels of ${span.name} and its like, over the whole step`), table);
    new Grid(table, nested(this.data.details, rows));
  }

  edges({ strip, start, end }) {
    return [start, end].map((time) => this.x.pixel(time - (this.origins[strip] ?? 0)));
  }

  /** A module's colour follows its key, so it is the same on each strip. */
  paint({ tone, key }) {
    return tone === "module" && key >= 0 ? `module hue${(key >> 1) % 7}` : tone;
  }

  /** All spans of a colour are one path. Those too thin to draw fill their pixel from below, by their share of it. */
  inside() {
    const { frame, y } = this;
    const [outlines, slivers, marks] = [new Map(), new Map(), []];
    const add = (paint, left, width, line, share) => {
      const height = Math.max(share * (LINE_HEIGHT - 2), 1);
      const outline = `M${left.toFixed(1)} ${y.pixel(line + 0.5) - 1}h${width.toFixed(1)}v${-height}H${left.toFixed(1)}z`;
      outlines.set(paint, (outlines.get(paint) ?? "") + outline);
    };
    for (const span of this.spans) {
      const [left, right] = this.edges(span).map((edge) => clamp(edge, frame.left, frame.right));
      const busyShare = span.busy / (span.end - span.start || 1);
      if (right - left >= THIN) {
        const width = right - left - (right - left > 4 ? 0.7 : 0);
        if (busyShare < 1) add(`${this.paint(span)} pale`, left, width, span.line, 1);
        add(this.paint(span), left, width, span.line, busyShare);
      } else if (right > left) {
        const place = Math.floor(left / THIN) * THIN;
        const sliver = slivers.get(`${span.line} ${place}`) ?? { span, place, width: 0 };
        sliver.width += (right - left) * busyShare;
        slivers.set(`${span.line} ${place}`, sliver);
      }
      if (right - left > 40) marks.push(label(left + 3, y.pixel(span.line), opening(span.name, right - left - 6), "span"));
      if (this.chosen.includes(span)) {
        marks.push(rectangle(left, y.pixel(span.line - 0.5), right - left, LINE_HEIGHT, { class: "chosen" }));
      }
    }
    for (const { span, place, width } of slivers.values()) {
      add(this.paint(span), place, THIN, span.line, Math.min(width / THIN, 1));
    }
    this.data.lines.forEach(({ heading }, line) => {
      if (heading) marks.push(label(frame.left, y.pixel(line), fitted(heading, 0.88 * (frame.right - frame.left)), "heading"));
    });
    return [...[...outlines].map(([paint, d]) => shape("path", { class: `spans ${paint}`, d })), ...marks];
  }

  spanAt(x, y) {
    const line = Math.round(this.y.place(y));
    const distance = (span) => Math.max(this.edges(span)[0] - x, x - this.edges(span)[1], 0);
    const near = this.spans.filter((span) => span.line === line && x >= this.frame.left && distance(span) < THIN);
    return near.sort((a, b) => distance(a) - distance(b))[0];
  }

  tipAt(x, y) {
    const span = this.spanAt(x, y);
    const total = this.data.lines[Math.round(this.y.place(y))]?.total;
    if (!span) return total;
    const when = `${duration(span.end - span.start)}, from ${duration(span.start)}`;
    return `${span.name}\n${when}${span.busy < span.end - span.start ? `\nof which the device works ${duration(span.busy)}` : ""}`;
  }
}

CHARTS.strips = Strips;
