// Starts the charts, and adds to the tables what needs a script: folding, copying and Escape.

// Of a long table, until the rest is asked for.
const FIRST_ROWS = 12;

function openStack(details) {
  tip.close();
  if (details.closest("tr.folded")) details.closest("section").querySelector(".unfold").click();
  details.open = true;
  details.querySelector("summary").focus();
  details.scrollIntoView({ block: "nearest" });
}

for (const table of document.querySelectorAll("table.sites")) {
  const rows = [...table.tBodies[0].rows];
  if (rows.length <= FIRST_ROWS + 3) continue;
  const rest = rows.slice(FIRST_ROWS);
  for (const row of rest) row.classList.add("folded");
  const button = addButton(table.parentElement, `Show all ${rows.length} rows`, () => {
    for (const row of rest) row.classList.remove("folded");
    rest[0].querySelector("summary, [tabindex]")?.focus();
    button.remove();
  });
  button.className = "unfold";
}

for (const button of document.querySelectorAll(".copy")) {
  const details = button.closest("details");
  const frames = details.querySelector("ol");
  const say = (text) => announce((button.textContent = text));
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText([...frames.children].map((frame) => `${frame.textContent}\n`).join(""));
      say("Copied");
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(frames);
      say("Selected: copy it with your keys");
    }
  };
  button.onblur = () => (button.textContent = "Copy");
}

addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  if (!tip.box.hidden) return tip.close();
  const focused = document.activeElement.closest("details[open]");
  focused?.querySelector("summary").focus();
  for (const details of focused ? [focused] : document.querySelectorAll("details[open]")) details.open = false;
});
addEventListener("pointerdown", (event) => event.target.closest("#tip, button") || tip.close());

const charts = await Promise.all(
  [...document.querySelectorAll("[data-packed]")].map(async (section) => {
    const Chart = section.classList.contains("timeline") ? Timeline : AddressMap;
    return new Chart(section, await unpack(section));
  }),
);
const plots = charts.flatMap((chart) => chart.plot ?? []);
for (const plot of plots) plot.sharedCeiling = Math.max(...plots.map((other) => other.ceiling()));
for (const chart of charts) chart.start();
