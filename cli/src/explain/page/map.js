// The address map: one strip of cells in order of address, which wraps from row to row like text.

const [ROWS, PITCH] = [8, 22];

class AddressMap {
  constructor(section, data) {
    this.svg = section.querySelector(".plot");
    this.table = section.nextElementSibling;
    this.data = data;
    // Where each cell starts, in rows, and where the last one ends.
    const all = data.cells.reduce((sum, cell) => sum + cell.size, 0);
    let bytes = 0;
    this.starts = [0, ...data.cells.map((cell) => (ROWS * (bytes += cell.size)) / all)];
    this.at = null;
  }

  start() {
    const { svg, starts } = this;
    const last = this.data.cells.length - 1;
    const cellAt = (position) => clamp(starts.findLastIndex((start) => start <= position), 0, last);
    const under = (event) => {
      const { left, top, width, height } = svg.getBoundingClientRect();
      const row = clamp(Math.floor((ROWS * (event.clientY - top)) / height), 0, ROWS - 1);
      return cellAt(row + clamp((event.clientX - left) / width, 0, 0.9999));
    };
    svg.onpointermove = (event) => tip.isPinned || event.buttons || this.read(under(event), event);
    svg.onpointerup = (event) => event.button === 0 && this.read((this.at = under(event)), event, true);
    svg.onpointerleave = svg.onblur = () => tip.leave();

    const go = (cell) => this.read((this.at = clamp(cell, 0, last)));
    const move = (next) => () => go(this.at === null ? 0 : next(this.at));
    onKeys(svg, {
      ArrowLeft: move((at) => at - 1),
      ArrowRight: move((at) => at + 1),
      ArrowUp: move((at) => Math.min(at - 1, cellAt(starts[at] - 1))),
      ArrowDown: move((at) => Math.max(at + 1, cellAt(starts[at] + 1))),
      Home: () => go(0),
      End: () => go(last),
      Enter: () => {
        const stack = this.row(this.at ?? 0)?.querySelector("details");
        if (stack) openStack(stack);
        else this.read(this.at ?? 0, null, true);
      },
    });

    for (const row of this.table?.querySelectorAll("tr[data-row]") ?? []) {
      const highlight = (key) => () => {
        for (const group of svg.querySelectorAll("[data-row]")) {
          group.classList.toggle("dim", key !== null && group.dataset.row !== key);
        }
      };
      for (const name of ["pointerenter", "focusin"]) row.addEventListener(name, highlight(row.dataset.row));
      for (const name of ["pointerleave", "focusout"]) row.addEventListener(name, highlight(null));
    }
    drawToWidth(svg, () => this.draw());
  }

  // The row of the table that a cell's largest block belongs to.
  row(at) {
    const { row } = this.data.cells[at];
    return row === null ? null : this.table.querySelector(`tr[data-row="${row}"]`);
  }

  // `from` and `to` are in rows.
  strip(parent, from, to, attributes = {}) {
    for (let row = Math.floor(from); row < Math.min(to, ROWS) && from < to; row += 1) {
      const [start, end] = [Math.max(0, from - row), Math.min(1, to - row)];
      const box = { x: percent(start), y: row * PITCH + 1, width: percent(end - start), height: PITCH - 3 };
      add(parent, "rect", { ...box, ...attributes });
    }
  }

  draw() {
    const { svg, starts } = this;
    const pixel = 1 / svg.clientWidth;
    svg.replaceChildren();
    const hatch = { id: "hatch", width: 6, height: 6, patternUnits: "userSpaceOnUse", patternTransform: "rotate(45)" };
    add(add(svg, "pattern", hatch), "rect", { width: 2.5, height: 6 });
    const groups = new Map();
    const group = (row, colour) => {
      if (!groups.has(row)) groups.set(row, add(svg, "g", { "data-row": row, class: `fill ${colour}` }));
      return groups.get(row);
    };
    const edges = [];
    this.data.cells.forEach((cell, at) => {
      const [start, end] = starts.slice(at, at + 2);
      const scale = (end - start) / cell.size;
      const [used, idle] = [start + cell.used * scale, end - cell.idle * scale];
      const drawn = used - start > 3 * pixel ? used - pixel : used;
      if (cell.used) this.strip(group(cell.row ?? "others", `others c${cell.row}`), start, drawn);
      if (cell.pending) this.strip(group(cell.row ?? "others"), start, drawn, { fill: "url(#hatch)" });
      if (cell.used + cell.idle < cell.size) this.strip(group("hole", "hole"), used, idle);
      if (cell.idle) this.strip(group("idle", "idle"), idle, end);
      if (cell.segment * scale > 6 * pixel) edges.push(start);
    });
    const lines = add(svg, "g", { class: "fill edge" });
    for (const start of edges) this.strip(lines, start, start + 1.5 * pixel);
    this.cursor = add(svg, "g", { class: "outline" });
  }

  describe(at) {
    const { hasSegments, cells } = this.data;
    const cell = cells[at];
    const many = cell.blocks > 1;
    const free = cell.idle ? "in an empty segment" : hasSegments ? "in a hole" : "between blocks";
    const name = this.row(at)?.querySelector(".name").textContent;
    return [
      many && `${count(cell.blocks)} small blocks, ${size(cell.requested)} in all`,
      cell.blocks === 1 && `A block of ${size(cell.requested)}`,
      cell.blocks === 0 && `${size(cell.size)} ${free}`,
      `${many ? "From" : "At"} ${cell.address}`,
      hasSegments && cell.segment && `Starts a segment of ${size(cell.segment)}`,
      cell.pending && "Freed, but still in use by a stream",
      name && `${many ? "The largest: " : ""}${name}`,
    ];
  }

  read(at, event = null, isPinned = false) {
    const { svg, starts, cursor } = this;
    const { left, width } = svg.getBoundingClientRect();
    const stack = this.row(at)?.querySelector("details");
    tip.show(this.describe(at), {
      ...beside(svg, event?.clientX ?? left + width * (starts[at] % 1), event),
      isPinned,
      isSpoken: isPinned || !event,
      action: stack && ["Show stack", () => openStack(stack)],
      onClose: () => cursor.replaceChildren(),
    });
    this.strip(cursor, starts[at], Math.max(starts[at + 1], starts[at] + 1 / width));
  }
}
