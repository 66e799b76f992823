// What all parts of the script share. Text from the user's file reaches the page as text nodes only.

// Rounds as the command does.
const HUNDREDTHS = new Intl.NumberFormat("en", {
  minimumFractionDigits: 2,
  maximumFractionDigits: 2,
  roundingMode: "halfEven",
  useGrouping: false,
});

function size(bytes) {
  let power = 0;
  while (bytes >= 1023.995 * 1024 ** power && power < 6) power += 1;
  const value = bytes / 1024 ** power;
  const unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
  return `${Number.isInteger(value) ? value : HUNDREDTHS.format(value)} ${unit}`;
}

const count = (number) => number.toLocaleString("en");
const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
const percent = (share) => `${100 * share}%`;

function set(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

function add(parent, tag, attributes = {}, text = "") {
  const element = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  element.textContent = text;
  return set(element, attributes);
}

function addButton(parent, text, onclick) {
  return Object.assign(add(parent, "button", { type: "button" }, text), { onclick });
}

// The inverse of `packed` in the command.
async function unpack(element) {
  const bytes = Uint8Array.from(atob(element.dataset.packed), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

// Draws now, and whenever the element's width changes.
function drawToWidth(element, draw) {
  let width = element.clientWidth;
  draw();
  new ResizeObserver(() => {
    if (width === element.clientWidth) return;
    width = element.clientWidth;
    tip.close();
    draw();
  }).observe(element);
}

// Runs the action that is named for a key, and leaves the browser's own shortcuts alone.
function onKeys(element, actions) {
  element.onkeydown = (event) => {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (event.ctrlKey || event.metaKey || event.altKey || !actions[key]) return;
    event.preventDefault();
    actions[key](event);
  };
}

// For screen readers.
function announce(text) {
  document.getElementById("status").textContent = text;
}

// The one box of details. It follows the pointer until it is pinned, and then its text can be selected.
const tip = {
  box: document.getElementById("tip"),
  isPinned: false,
  onClose: null,

  // A line is a text, a `{ heading }`, or a label with its value. The box stands beside
  // `x`, and below `bottom` or else above `top`, all in the window.
  show(lines, { x, top, bottom, isPinned = false, isSpoken = false, onClose, action }) {
    this.close();
    const { box } = this;
    const shown = lines.filter(Boolean);
    for (const line of shown) {
      if (Array.isArray(line)) add(add(box, "div", { class: "fact" }, `${line[0]} `), "b", {}, line[1]);
      else add(box, "div", line.heading ? { class: "heading" } : {}, line.heading ?? line);
    }
    if (isPinned) {
      const buttons = add(box, "div", { class: "buttons" });
      if (action) addButton(buttons, ...action);
      addButton(buttons, "Close", () => this.close());
    }
    if (isSpoken) announce(shown.map((line) => [line.heading ?? line].flat().join(" ")).join(". "));
    Object.assign(this, { isPinned, onClose });
    box.classList.toggle("pinned", isPinned);
    box.style.left = "0";
    box.hidden = false;
    const { clientWidth, clientHeight } = document.documentElement;
    const place = (start, end, extent, room) =>
      clamp(end + 14 + extent < room ? end + 14 : start - 14 - extent, 4, Math.max(4, room - extent - 4));
    box.style.top = `${scrollY + place(top, bottom, box.offsetHeight, clientHeight)}px`;
    box.style.left = `${scrollX + place(x, x, box.offsetWidth, clientWidth)}px`;
  },

  leave() {
    if (!this.isPinned) this.close();
  },

  close() {
    this.onClose?.();
    Object.assign(this, { isPinned: false, onClose: null });
    this.box.hidden = true;
    this.box.replaceChildren();
  },
};

// Where the tip goes. Only a mouse has it at its side. For fingers and keys it keeps clear of the chart.
function beside(chart, x, event) {
  const { top, bottom } = chart.getBoundingClientRect();
  return event?.pointerType === "mouse" ? { x, top: event.clientY, bottom: event.clientY } : { x, top, bottom };
}
