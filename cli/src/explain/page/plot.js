// Draws a range of the timeline's columns, and reads values off it. Everything is placed in shares of
// the width, so that a drawing also fits the paper that it is printed on.

const [TOP, BOTTOM] = [36, 236];
// The fewest columns that a zoom shows.
const NARROWEST = 8;

// A series comes as differences. They are summed as integers, as one huge block would leave an error.
function sums(differences) {
  let sum = 0n;
  return Float64Array.from(differences.split(","), (step) => Number((sum += BigInt(step))));
}

// The first place from `from` up to `to` that has the most.
function highest(values, from, to) {
  let best = from;
  for (let at = from + 1; at < to; at += 1) if (values[at] > values[best]) best = at;
  return best;
}

class Plot {
  constructor(svg, data) {
    Object.assign(this, { svg, data });
    this.of = Object.fromEntries(Object.entries(data.columns).map(([key, text]) => [key, sums(text)]));
    this.length = this.of.most.length;
    this.series = data.series.map((series) => ({ ...series, values: this.of[series.key] }));
    this.marks = data.marks.map((mark) => ({ ...mark, column: this.columnOf(mark.operation) }));
    [this.from, this.to] = [0, this.length];
    // Two runs that are compared have one scale, until either is zoomed.
    this.sharedCeiling = 0;
  }

  get span() {
    return this.to - this.from;
  }

  // The last column is the end, which comes after the last operation.
  columnOf(operation) {
    return operation > this.data.operations ? this.length - 1 : Math.floor(operation / this.data.stride);
  }

  // The first and the last of these columns.
  operations(from, to) {
    const { stride, operations } = this.data;
    return [from * stride, to * stride - 1].map((operation) => Math.min(operation, operations));
  }

  share(column) {
    return (column - this.from) / this.span;
  }

  show(from, span) {
    const width = clamp(Math.round(span), Math.min(NARROWEST, this.length), this.length);
    this.from = clamp(Math.round(from + (span - width) / 2), 0, this.length - width);
    this.to = this.from + width;
  }

  get marksOnView() {
    return this.marks.filter(({ column }) => this.from <= column && column < this.to);
  }

  // The bytes at the top of the range on view. A device or a request far above the job would flatten it.
  ceiling() {
    const most = Math.max(1, ...this.series.map(({ values }) => values[highest(values, this.from, this.to)]));
    const wanted = [this.data.capacity, ...this.marksOnView.map(({ level, request }) => level + request)];
    return 1.03 * Math.max(most, ...wanted.filter((bytes) => bytes <= 2 * most));
  }

  least(from, to) {
    let least = Infinity;
    for (let at = from; at < to; at += 1) least = Math.min(least, this.of.most[at] - this.of.spread[at]);
    return least;
  }

  // A step for each pixel or column, whichever is wider, in a box of 1 by 1.
  steps(from, to, value, ceiling) {
    const [span, pixels] = [to - from, Math.max(1, this.svg.clientWidth)];
    const steps = Math.min(span, pixels);
    const edge = (step) => from + Math.floor((step * span) / steps);
    let path = "";
    for (let step = 0; step < steps; step += 1) {
      const y = 1 - value(edge(step), edge(step + 1)) / ceiling;
      path += `${step ? "V" : "M0,"}${y}H${(edge(step + 1) - from) / span}`;
    }
    return path;
  }

  // The whole history, small.
  drawOverview(path) {
    const most = (from, to) => this.of.most[highest(this.of.most, from, to)];
    set(path, { d: `${this.steps(0, this.length, most, most(0, this.length) || 1)}V1H0Z` });
  }

  draw() {
    const { svg, from, to } = this;
    svg.replaceChildren();
    const { capacity } = this.data;
    const ceiling = Math.max(this.ceiling(), this.span === this.length ? this.sharedCeiling : 0);
    const y = (bytes) => BOTTOM - (BOTTOM - TOP) * Math.min(1, bytes / ceiling);

    this.drawAxes(ceiling, y);
    const curves = add(svg, "svg", { y: TOP, height: BOTTOM - TOP, viewBox: "0 0 1 1", preserveAspectRatio: "none" });
    for (const { key, values, isArea } of this.series) {
      const line = this.steps(from, to, (a, b) => values[highest(values, a, b)], ceiling);
      const areas = key === "most" ? [line, this.steps(from, to, (a, b) => this.least(a, b), ceiling)] : [line];
      if (isArea) for (const area of areas) add(curves, "path", { d: `${area}V1H0Z`, class: `area ${key}` });
      add(curves, "path", { d: line, class: `curve ${key}` });
    }
    if (capacity !== null && capacity <= ceiling) {
      add(svg, "line", { x2: "100%", y1: y(capacity), y2: y(capacity), class: "capacity" });
      add(svg, "text", { x: 6, y: y(capacity) + 14, class: "label" }, `device: ${size(capacity)}`);
    }
    for (const mark of this.marksOnView) this.drawMark(mark, y);
    this.cursor = add(svg, "rect", { y: TOP, height: BOTTOM - TOP, class: "cursor" });
  }

  drawAxes(ceiling, y) {
    const { svg } = this;
    const tick = 2 ** Math.max(0, Math.ceil(Math.log2(ceiling / 6)));
    for (let bytes = 0; bytes <= ceiling; bytes += tick) {
      add(svg, "line", { x2: "100%", y1: y(bytes), y2: y(bytes), class: "rule" });
      add(svg, "text", { x: -6, y: y(bytes) + 4, "text-anchor": "end" }, size(bytes));
    }
    const [first, last] = this.operations(this.from, this.to);
    const rough = Math.max(1, (last - first) / clamp(svg.clientWidth / 80, 2, 8));
    const step = [1, 2, 5, 10].map((n) => n * 10 ** Math.floor(Math.log10(rough))).find((n) => n >= rough);
    for (let operation = Math.ceil(first / step) * step; operation <= last; operation += step) {
      const share = this.share((operation + 0.5) / this.data.stride);
      const [x, anchor] = [percent(share), share > 0.9 ? "end" : "middle"];
      add(svg, "line", { x1: x, x2: x, y1: BOTTOM, y2: BOTTOM + 4, class: "tick" });
      add(svg, "text", { x, y: BOTTOM + 17, "text-anchor": anchor }, count(operation));
    }
  }

  // Each mark has a row of its own for its label, so that two never collide.
  drawMark(mark, y) {
    const share = this.share(mark.column + 0.5);
    const [x, top, isLate] = [percent(share), 2 + 16 * this.marks.indexOf(mark), share > 0.5];
    const group = add(this.svg, "g", { class: `mark ${mark.name}` });
    add(group, "line", { x1: x, x2: x, y1: top, y2: BOTTOM, class: "stem" });
    if (mark.request) {
      add(group, "line", { x1: x, x2: x, y1: y(mark.level), y2: y(mark.level + mark.request), class: "request" });
    }
    add(group, "circle", { cx: x, cy: y(mark.level), r: 3.5 });
    const place = { x, dx: isLate ? -5 : 5, y: top + 11, "text-anchor": isLate ? "end" : "start" };
    add(group, "text", { ...place, class: "label" }, mark.label);
  }

  // Shades these columns, or none.
  point(from = 0, to = 0) {
    const [start, end] = to - from === 1 ? [from + 0.5, from + 0.501] : [from, to];
    set(this.cursor, { x: percent(this.share(start)), width: percent((end - start) / this.span) });
  }

  // The lines of the tip for these columns.
  read(from, to) {
    const { of, data } = this;
    const [first, last] = this.operations(from, to);
    const [top, least] = [highest(of.most, from, to), this.least(from, to)];
    const isEnd = from === this.length - 1;
    const isOperation = first === last && first > 0 && !isEnd;
    const change = isOperation && data.stride === 1 ? of.most[from] - of.most[from - 1] : 0;
    const site = data.sites[of.site[top] - 1];

    let title = `Operations ${count(first)} to ${count(last)}`;
    if (first === last) title = isEnd ? "The end" : isOperation ? `Operation ${count(first)}` : "The start";
    if (change) title += ` ${change > 0 ? "allocates" : "frees"} ${size(Math.abs(change))}`;
    return [
      title,
      of.line[from] && `${isOperation ? "At" : "From"} ${data.unit} ${of.line[from]} of ${data.source}`,
      ...this.series.map(({ key, name, values }) => {
        const most = size(values[highest(values, from, to)]);
        return [name, key === "most" && size(least) !== most ? `${size(least)} to ${most}` : most];
      }),
      site && `${isOperation ? "By" : "Highest after"} ${site}`,
    ];
  }
}
