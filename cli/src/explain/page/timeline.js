// Lets a mouse, the keyboard and fingers read the timeline, and zoom into it.

// How near a mark catches a pointer, and how far a pointer moves before it drags, in pixels.
const REACH = { mouse: 6, pen: 10, touch: 16 };

// Keeps sideways swipes and pinches from the browser. `touch-action` stops them from scrolling, but
// Chromium still starts a fling, unseen, and spends the next tap on stopping it.
function claimSwipes(element) {
  let first;
  const claim = (event) => {
    const [across, down] = ["screenX", "screenY"].map((axis) => Math.abs(event.touches[0][axis] - first[axis]));
    if (event.cancelable && (event.touches.length > 1 || across > down)) event.preventDefault();
  };
  const begin = (event) => {
    first = event.touches[0];
    // A finger's events go to the shape that it came down on, also once zooming has replaced that.
    event.target.addEventListener("touchmove", claim, { passive: false });
  };
  element.addEventListener("touchstart", begin, { passive: false });
}

class Timeline {
  constructor(section, data) {
    this.section = section;
    this.svg = section.querySelector(".plot");
    this.plot = new Plot(this.svg, data);
    // The column that was read last. Keys go on from it, and zoom around it.
    this.at = null;
  }

  start() {
    const { section, plot } = this;
    this.listenToPointers();
    this.listenToKeys();
    this.listenToOverview();
    const actions = {
      in: () => this.zoom(1 / 2),
      out: () => this.zoom(2),
      earlier: () => this.show(plot.from - plot.span / 2, plot.span),
      later: () => this.show(plot.from + plot.span / 2, plot.span),
      all: () => this.show(0, plot.length),
    };
    for (const button of section.querySelectorAll("[data-zoom]")) button.onclick = actions[button.dataset.zoom];
    for (const mark of plot.marks) {
      section.querySelector(`[data-mark=${mark.name}]`).onclick = () => {
        const span = Math.min(plot.length / 4, 200);
        this.show(mark.column - span / 2, span);
        this.at = mark.column;
        this.svg.scrollIntoView({ block: "nearest" });
      };
    }
    drawToWidth(this.svg, () => {
      plot.drawOverview(section.querySelector(".overview path"));
      this.draw();
    });
  }

  draw() {
    const { section, plot } = this;
    plot.draw();
    const isAll = plot.span === plot.length;
    const [first, last] = plot.operations(plot.from, plot.to);
    const all = count(plot.data.operations);
    section.querySelector(".range").textContent = isAll
      ? `All ${all} operations`
      : `Operations ${count(first)} to ${count(last)} of ${all}`;
    section.classList.toggle("zoomed", !isAll);
    set(section.querySelector(".overview rect"), { x: plot.from / plot.length, width: plot.span / plot.length });
    // A button that is truly disabled would drop the focus.
    const isSpent = {
      in: plot.span <= NARROWEST,
      out: isAll,
      earlier: plot.from === 0,
      later: plot.to === plot.length,
      all: isAll,
    };
    for (const button of section.querySelectorAll("[data-zoom]")) button.ariaDisabled = isSpent[button.dataset.zoom];
  }

  show(from, span) {
    tip.close();
    this.plot.show(from, span);
    if (this.at < this.plot.from || this.at >= this.plot.to) this.at = null;
    this.draw();
  }

  // The column at `share` of the width stays where it is.
  zoom(factor, share = this.at === null ? 0.5 : this.plot.share(this.at + 0.5)) {
    const { from, span, length } = this.plot;
    const wanted = clamp((factor > 1 ? Math.ceil : Math.floor)(span * factor), NARROWEST, length);
    this.show(from + share * (span - wanted), wanted);
  }

  // Shows the marks themselves if there are any, as a column may hold more than their moment.
  read(from, to, marks, event, options) {
    const { plot, svg } = this;
    if (marks.length) [from, to] = [marks[0].column, marks[0].column + 1];
    const ofMark = ({ title, facts, site }) => [{ heading: title }, ...facts, site && `By ${site}`];
    const lines = marks.length ? marks.flatMap(ofMark) : plot.read(from, to);
    const { left, width } = svg.getBoundingClientRect();
    const place = beside(svg, left + width * plot.share((from + to) / 2), event);
    tip.show(lines, { ...place, ...options, onClose: () => plot.point() });
    plot.point(from, to);
  }

  shareAt(event) {
    const { left, width } = this.svg.getBoundingClientRect();
    return clamp((event.clientX - left) / width, 0, 1);
  }

  readAt(event, isPinned) {
    const { plot } = this;
    const [share, pixel] = [this.shareAt(event), 1 / this.svg.clientWidth];
    const column = (share) => clamp(Math.floor(plot.from + share * plot.span), plot.from, plot.to - 1);
    const from = column(share);
    const to = share + pixel >= 1 ? plot.to : Math.max(from + 1, column(share + pixel));
    const isNear = (mark) => Math.abs(plot.share(mark.column + 0.5) - share) <= pixel * REACH[event.pointerType];
    const label = document.elementFromPoint(event.clientX, event.clientY)?.closest(".mark");
    const marks = plot.marks.filter(
      (mark) => mark.column === from || label?.classList.contains(mark.name) || isNear(mark),
    );
    this.read(from, to, marks, event, { isPinned, isSpoken: isPinned });
    if (isPinned) this.at = marks[0]?.column ?? from;
  }

  listenToPointers() {
    const { svg, plot } = this;
    // Of each pointer that is down: the column that it came down on, and where it is now.
    const held = new Map();
    let gesture = null;
    const covered = ({ column, share }) => [column, plot.from + share * plot.span].sort((a, b) => a - b);

    claimSwipes(svg);
    svg.onpointerdown = (event) => {
      if (event.button !== 0) return;
      const share = this.shareAt(event);
      held.set(event.pointerId, { column: plot.from + share * plot.span, share, x: event.clientX });
      gesture = held.size > 1 ? "pinch" : "tap";
      // Zooming replaces the shapes, so none of them may be what holds a finger.
      if (event.pointerType !== "mouse") svg.setPointerCapture(event.pointerId);
    };
    svg.onpointermove = (event) => {
      const pointer = held.get(event.pointerId);
      if (!pointer) return void (tip.isPinned || this.readAt(event, false));
      pointer.share = this.shareAt(event);
      if (gesture === "tap" && Math.abs(event.clientX - pointer.x) > REACH[event.pointerType]) {
        gesture = "drag";
        svg.setPointerCapture(event.pointerId);
        tip.close();
      }
      if (gesture === "drag") plot.point(...covered(pointer));
      if (gesture === "pinch" && held.size === 2) {
        const [a, b] = held.values();
        const span = Math.min(plot.length, (b.column - a.column) / (b.share - a.share));
        if (span > 0) this.show(a.column - a.share * span, span);
      }
    };
    svg.onpointerup = (event) => {
      const pointer = held.get(event.pointerId);
      if (!held.delete(event.pointerId)) return;
      if (gesture === "tap") this.readAt(event, true);
      if (gesture === "drag") {
        const [from, to] = covered(pointer);
        this.show(from, to - from);
      }
    };
    svg.onpointercancel = svg.onpointerleave = (event) => {
      if (held.delete(event.pointerId)) plot.point();
      tip.leave();
    };
    svg.addEventListener("keydown", (event) => {
      if (event.key !== "Escape" || !held.size) return;
      held.clear();
      plot.point();
    });
    svg.ondblclick = () => this.show(0, plot.length);
    // A trackpad's pinch comes as this too. The wheel alone is left to scroll the page.
    svg.onwheel = (event) => {
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      if (event.deltaY) this.zoom(2 ** clamp(event.deltaY / 100, -1, 1), this.shareAt(event));
    };
  }

  listenToKeys() {
    const { svg, plot } = this;
    const step = () => Math.ceil(plot.span / 200);
    // Where a selection began.
    let anchor = null;
    const selection = () => [Math.min(anchor, this.at), Math.min(plot.to, Math.max(anchor, this.at) + step())];

    const go = (column, event, isPinned = false) => {
      const began = event?.shiftKey ? (anchor ?? this.at ?? plot.from) : null;
      const at = clamp(column, 0, plot.length - 1);
      if (at < plot.from || at >= plot.to) this.show(at < plot.from ? at : at + 1 - plot.span, plot.span);
      tip.close();
      [this.at, anchor] = [at, began];
      const [from, to] = anchor === null ? [at, Math.min(plot.to, at + step())] : selection();
      const marks = plot.marks.filter(({ column }) => anchor === null && from <= column && column < to);
      this.read(from, to, marks, null, { isSpoken: true, isPinned });
    };
    const move = (steps) => (event) => go(this.at === null ? plot.from : this.at + steps * step(), event);
    const zoom = (factor) => () => {
      this.zoom(factor);
      if (this.at !== null) go(this.at);
    };
    onKeys(svg, {
      ArrowLeft: move(-1),
      ArrowRight: move(1),
      PageUp: move(-20),
      PageDown: move(20),
      Home: (event) => go(plot.from, event),
      End: (event) => go(plot.to - 1, event),
      Enter: () => {
        if (anchor === null) return go(this.at ?? plot.from, null, true);
        const [from, to] = selection();
        anchor = null;
        this.show(from, to - from);
      },
      Escape: () => (anchor = null),
      "+": zoom(1 / 2),
      "=": zoom(1 / 2),
      "-": zoom(2),
      0: zoom(Infinity),
      ...Object.fromEntries(plot.marks.map(({ name, column }) => [name[0], () => go(column)])),
    });
    svg.onblur = () => {
      anchor = null;
      tip.leave();
    };
  }

  listenToOverview() {
    const { plot } = this;
    const overview = this.section.querySelector(".overview");
    const centre = (event) => this.show(this.shareAt(event) * plot.length - plot.span / 2, plot.span);
    claimSwipes(overview);
    overview.onpointerdown = (event) => {
      overview.setPointerCapture(event.pointerId);
      centre(event);
    };
    overview.onpointermove = (event) => overview.hasPointerCapture(event.pointerId) && centre(event);
  }
}
