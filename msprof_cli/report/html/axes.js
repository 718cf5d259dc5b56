// An axis is a list of `names` at 0, 1, 2..., or numbers in a `unit`. A range on a `log` axis is in powers of ten.

const UNITS = {
  ns: [[1, " ns"], [1e3, " us"], [1e6, " ms"], [1e9, " s"]],
  bytes: [[1, " B"], [2 ** 10, " KiB"], [2 ** 20, " MiB"], [2 ** 30, " GiB"]],
  percent: [[0.01, "%"]],
  ratio: [[1, "x"]],
};

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `12px ${getComputedStyle(document.body).fontFamily}`;
const textWidth = (text) => ruler.measureText(text).width;
const widest = (texts) => Math.max(0, ...texts.map(textWidth));

/** The text, cut in the middle if it is wider than `room` pixels. */
function fitted(text, room) {
  if (textWidth(text) <= room) return text;
  const letters = [...text];
  for (let half = Math.ceil((letters.length * room) / textWidth(text) / 2); half > 0; half--) {
    const cut = [...letters.slice(0, half), "…", ...letters.slice(-half)].join("");
    if (textWidth(cut) <= room) return cut;
  }
  return "";
}

/** Names that would be cut to the same text start instead where they part. */
function fittedApart(names, room) {
  const cut = names.map((name) => fitted(name, room));
  return names.map((name, n) => {
    const twins = names.filter((other, m) => other !== name && cut[m] === cut[n]);
    if (!twins.length) return cut[n];
    return fitted(`…${name.slice(Math.max(Math.min(...twins.map((twin) => sharedStart(name, twin))) - 1, 0))}`, room);
  });
}

/** The multiples of `step` from `low` to `high`. */
function multiples(step, low, high) {
  const first = Math.ceil(low / step - 1e-9);
  const last = Math.floor(high / step + 1e-9);
  return Array.from({ length: last - first + 1 }, (_, n) => (first + n) * step);
}

/** The smallest step of at least `least` that is 1, 2 or 5 times a power of ten. */
function roundStep(least) {
  const power = 10 ** Math.floor(Math.log10(least));
  return power * [1, 2, 5, 10].find((factor) => factor * power >= least);
}

/** The whole range of an axis: all its names, or the `values` with a margin. */
function wholeRange(axis, values) {
  if (axis.names) return [-0.5, axis.names.length - 0.5];
  if (axis.range) return axis.range[0] < axis.range[1] ? axis.range : [axis.range[0], axis.range[0] + 1];
  const places = (values.length ? values : [1]).map((value) => (axis.log ? Math.log10(value) : value));
  const low = Math.min(...places, axis.fromZero ? 0 : Infinity);
  const high = Math.max(...places);
  const margin = 0.06 * (high - low) || 0.5;
  return [axis.fromZero && low === 0 ? 0 : low - margin, high + margin];
}

/** Lays a range of an axis over the pixels from `start` to `end`. */
class Scale {
  constructor(axis, [low, high], start, end) {
    Object.assign(this, { axis, low, high, start, step: (end - start) / (high - low) });
  }

  pixel(value) {
    return this.start + ((this.axis.log ? Math.log10(value) : value) - this.low) * this.step;
  }

  place(pixel) {
    return this.low + (pixel - this.start) / this.step;
  }

  /** The range between two pixels: whole names, or numbers that a tick's digits can still tell apart. */
  between(...pixels) {
    const [low, high] = pixels.map((pixel) => this.place(pixel)).sort((a, b) => a - b);
    if (this.axis.names) return [Math.round(low) - 0.5, Math.round(high) + 0.5];
    return [low, Math.max(high, low + 1e-6 * Math.abs(low))];
  }

  /** Round values and their texts, at least `gap` pixels apart. */
  ticks(gap) {
    const { axis, low, high } = this;
    const least = gap / Math.abs(this.step);
    if (axis.hidden) return [];
    if (axis.names) return multiples(roundStep(Math.max(least, 1)), low, high).map((n) => [n, axis.names[n]]);
    const units = UNITS[axis.unit] ?? [[1, ""]];
    const unitFor = (value) => units.findLast(([size]) => size <= value * 1.0001) ?? units[0];
    const tick = (value, [size, name]) => [value, value ? `${Number((value / size).toPrecision(10))}${name}` : "0"];
    // Over a short range, a logarithmic axis reads better with even steps.
    if (axis.log && high - low > 0.7) return this.powers(least).map((value) => tick(value, unitFor(value)));
    const [first, last] = axis.log ? [10 ** low, 10 ** high] : [low, high];
    const unit = unitFor(Math.max(-first, last));
    const step = unit[0] * roundStep((axis.log ? last - last / 10 ** least : least) / unit[0]);
    return multiples(step, first, last).map((value) => tick(value, unit));
  }

  /** Ticks for a logarithmic axis, at least `least` powers of ten apart. */
  powers(least) {
    const { low, high } = this;
    const doubling = Math.log10(2);
    const every = (step) => multiples(step, low, high).map((power) => 10 ** power);
    if (this.axis.unit === "bytes") return every(doubling * roundStep(Math.max(least / doubling, 1)));
    if (least > Math.log10(3)) return every(Math.ceil(least));
    const factors = least > doubling ? [1, 3] : [1, 2, 5];
    const values = multiples(1, low - 1, high).flatMap((power) => factors.map((factor) => factor * 10 ** power));
    return values.filter((value) => value >= 10 ** low && value <= 10 ** high);
  }
}
