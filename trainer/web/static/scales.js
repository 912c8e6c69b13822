// An axis: the range of values that it covers, its ticks, and where a value lies on it.

// Returns round values between `low` and `high`, about `count` of them.
function roundValues(low, high, count, least = 0) {
  const rough = (high - low) / count;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(least, power * [1, 2, 5, 10].find((each) => each * power >= 0.85 * rough));
  const first = Math.ceil(low / step);
  const length = clamp(Math.floor(high / step + 1e-9) - first + 1, 0, 50);
  return Array.from({ length }, (_, i) => Number(((first + i) * step).toPrecision(12)));
}

function logValues(low, high, count) {
  const decades = Math.log10(high / low);
  if (decades < 1) return roundValues(low, high, count);
  if (decades > count / 1.5) return roundValues(Math.log10(low), Math.log10(high), count, 1).map((each) => Number(`1e${each}`));
  const powers = roundValues(Math.floor(Math.log10(low)), Math.ceil(Math.log10(high)), 50, 1);
  const digits = decades > count / 3 ? [1, 3] : [1, 2, 5];
  return powers.flatMap((power) => digits.map((digit) => Number(`${digit}e${power}`))).filter((each) => each >= low && each <= high);
}

function tickText(value) {
  const size = Math.abs(value);
  if (size >= 1e9 || (size && size < 1e-4)) return value.toExponential();
  return value.toLocaleString("en", { maximumSignificantDigits: 12 });
}

// An axis is { title, range, isLog, isWhole, isReversed, ticks, names }. With `names`, its values are their positions.
class Scale {
  constructor(axis, values) {
    this.axis = axis;
    this.forward = axis.isLog ? Math.log10 : (value) => value;
    this.backward = axis.isLog ? (value) => 10 ** value : (value) => value;
    this.range = axis.range?.map(this.forward) ?? (axis.names ? [-0.5, axis.names.length - 0.5] : this.rangeAround(values));
  }

  rangeAround(values) {
    const [low, high] = ends(values.filter(this.holds).map(this.forward));
    if (low > high) return [0, 1];
    const margin = high - low > 1e-9 * Math.abs(high) ? 0.05 * (high - low) : 0.1 * Math.abs(high) || 1;
    return [this.axis.fromZero ? 0 : low - margin, high + margin];
  }

  holds = (value) => Number.isFinite(value) && (value > 0 || !this.axis.isLog);

  spread(start, end) {
    this.pixels = this.axis.isReversed ? [end, start] : [start, end];
  }

  place(value) {
    const share = (this.forward(value) - this.range[0]) / (this.range[1] - this.range[0]);
    return this.pixels[0] + share * (this.pixels[1] - this.pixels[0]);
  }

  valueAt(pixel) {
    const share = (pixel - this.pixels[0]) / (this.pixels[1] - this.pixels[0]);
    return this.backward(this.range[0] + share * (this.range[1] - this.range[0]));
  }

  // Returns pairs of a value and its text.
  ticks(count, longestName) {
    const { names, ticks, isLog, isWhole } = this.axis;
    if (names) return shortened(names, longestName).map((name, i) => [i, name]);
    const [low, high] = this.range.map(this.backward);
    const values = ticks ?? (isLog ? logValues(low, high, count) : roundValues(low, high, count, isWhole ? 1 : 0));
    return values.map((value) => [value, tickText(ticks ? Number(value.toPrecision(4)) : value)]);
  }
}
