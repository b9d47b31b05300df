// Narrowing the cases' grids, and showing more of a long one.

const KINDS = {
  unexpected: (cell) => cell.expected === false || cell.status === "error",
  failing: (cell, mark) => isMeasured(mark) && isFailure(mark),
  passing: (cell, mark) => mark.rank === data.ranks.PASS,
  measured: (cell, mark) => isMeasured(mark),
  shared: (cell, mark) => isShared(mark),
  simulated: (cell) => Boolean(cell.simulation),
  predicted: (cell) => !isCovered(cell) && cell.marks.some((position) => ["predicted", "expected"].includes(data.marks[position].basis)),
  changed: (cell) => Boolean(cell.change),
};

function wordsOf(id, cell) {
  const outcomes = [cell.status, cell.cause, cell.exception, cell.expectation?.cause, markOf(id).text];
  if (cell.simulation) outcomes.push("simulated", cell.simulation.outcome);
  if (cell.status === "not-run" && !isCovered(cell)) outcomes.push(cell.prediction?.outcome);
  const names = [id, titleOf(cell.case), cell.stack, cell.target, spell(Object.entries(cell.axes ?? {}))];
  return [...names, ...outcomes].join("\n").toLowerCase();
}

function applyFilters({ show, text }) {
  // A version belongs to the name before it: "torch 2.5 nan" is two terms.
  const terms = text.toLowerCase().replace(/\s*==?\s*|\s+/g, " ").match(/[^ ]+( \d[^ ]*)?/g) ?? [];
  function matches(id) {
    const cell = cells.get(id);
    return (!show || KINDS[show](cell, markOf(id))) && terms.every((term) => (cell.words ??= wordsOf(id, cell)).includes(term));
  }
  let shown = 0;
  for (const section of document.querySelectorAll(".case")) shown += filterCase(section, matches);
  byId("shown").value = `${shown.toLocaleString("en")} of ${count(cells.size, "cell")}`;
}

function filterCase(section, matches) {
  let shown = 0;
  for (const line of section.querySelector(".grid tbody").rows) {
    const kept = [...line.querySelectorAll("a")].filter((link) => !link.classList.toggle("out", !matches(link.id)));
    line.hidden = !kept.length;
    shown += kept.length;
  }
  section.hidden = !shown;
  showLines(section, data.firstLines);
  return shown;
}

function showLines(section, most) {
  const lines = [...section.querySelector(".grid tbody").rows].filter((line) => !line.hidden);
  lines.forEach((line, position) => line.classList.toggle("later", position >= most));
  const more = section.querySelector(":scope > .more");
  more.hidden = lines.length <= most;
  more.textContent = `Show more rows (${(lines.length - most).toLocaleString("en")} left; failures come first)`;
  more.onclick = () => showLines(section, most + 5 * data.firstLines);
}
