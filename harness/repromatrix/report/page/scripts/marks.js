// Cells, and the marks that say what is known of them.

const cells = new Map(Object.entries(data.cells));
const markOf = (id) => data.marks[cells.get(id).marks[0]];
const isMeasured = (mark) => mark.basis === "measured";
const isShared = (mark) => mark.basis === "shared";
const hasRun = (mark) => isMeasured(mark) || isShared(mark);
const isSimulated = (mark) => mark.basis === "simulated";
const isCovered = ({ simulation }) => Boolean(simulation) && simulation.outcome !== "not-covered";
const isFailure = (mark) => mark.rank < data.ranks.UNKNOWN;
const simulatedMarkOf = (id) => cells.get(id).marks.map((position) => data.marks[position]).find(isSimulated);
const titleOf = (name) => data.cases[name].title ?? name;
const hardwareOf = (cell) => data.targets[cell.target].slice(0, 2).filter(Boolean).join(", ");
const spell = (pairs) => pairs.map((pair) => pair.join(" ")).join(", ");

// With a cell's id, the mark is a link that opens it.
function drawMark(mark, id) {
  const words = [mark.text, mark.small && [" ", html("small", {}, mark.small)]];
  return id ? html("a", { class: mark.classes, href: `#${id}` }, words) : html("span", { class: mark.classes }, words);
}
