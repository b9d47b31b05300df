// All that is known of one cell.

const MOST_TESTS = 200;
const cellLink = (id) => (cells.has(id) ? html("a", { href: `#${id}` }, id) : id);
const block = (text, kind = "") => html("pre", { class: kind, tabindex: 0 }, text);
const fold = (title, isOpen, ...content) => html("details", isOpen ? { open: "" } : {}, html("summary", {}, title), content);

function facts(pairs) {
  const known = pairs.filter(([, value]) => value || value === 0);
  return known.length > 0 && html("dl", {}, known.map(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));
}

function figureText(name, value) {
  if (!name.includes("bytes") || typeof value !== "number") return String(value);
  return value >= 2 ** 30 ? `${(value / 2 ** 30).toFixed(2)} GiB` : `${Math.round(value / 2 ** 20)} MiB`;
}

function knownLines(cell) {
  const { source } = data.cases[cell.case];
  return cell.marks.map((position) => {
    const mark = data.marks[position];
    const isElsewhere = [data.ranks.FAILURE_ELSEWHERE, data.ranks.PASS_ELSEWHERE].includes(mark.rank);
    return html("li", {},
      drawMark(mark, isElsewhere && cell.on_cpu.id),
      html("span", { class: "reason" },
        (hasRun(mark) || mark.rank === data.ranks.SIMULATED_FAILURE) && mark.why ? html("code", {}, mark.why) : mark.why,
        mark.basis === "expected" && source && [" ", html("a", { href: source, rel: "noreferrer" }, "Source")],
      ),
    );
  });
}

function outcomeFacts(cell) {
  const { prediction, simulation } = cell;
  const mark = data.marks[cell.marks[0]];
  const disagrees = prediction?.agrees === false ? " The measurement disagrees." : "";
  return facts([
    ["Shared", cell.shared_by && `By ${cell.shared_by}. It was not measured here, and has no log.`],
    ["Stale", cell.stale],
    ["Unexpected", cell.surprise],
    ["Try", mark.advice],
    ["Simulated on", simulation?.hardware],
    ["Simulated peak", simulation?.peaks],
    ["Caution", simulation?.read_computed_values && data.readValues],
    ...(cell.notes ?? []).map((note) => ["Note", note]),
    [simulation ? "Not measured" : "Not run", cell.status === "not-run" && cell.evidence],
    ["Cause", [cell.cause, cell.exception].filter(Boolean).join(", ")],
    ["Predicted", isMeasured(mark) && prediction && prediction.reason + disagrees],
    ["Emulated", cell.emulated && "A larger GPU stood in, with its memory held back."],
    ["Reused", cell.reused_from && `${simulation ? "Simulated" : "Measured"} in run ${cell.reused_from}, with the same files, lock and hardware.`],
    ...(cell.history ?? []).map((change) => ["History", change]),
  ]);
}

function divergenceFacts(id, { divergence, marks }) {
  if (!divergence || divergence.reference === id) return false;
  const isTold = data.marks[marks[0]].why?.includes(divergence.detail);
  const bothSides = ({ reference, cell }) => block(`reference: ${reference ?? "(nothing)"}\nthis cell: ${cell ?? "(nothing)"}`);
  return facts([
    ["Reference", divergence.reference && cellLink(divergence.reference)],
    ["Numbers", !isTold && divergence.detail],
    ...divergence.lines.map((line) => [`Line ${line.line}`, bothSides(line)]),
    ["Ignored", Object.entries(divergence.ignored).map(([kind, number]) => `${kind} (${number})`).join(", ")],
  ]);
}

function testsOf(id, cell) {
  if (cell.shared_by) return cell.told ?? [];
  const { suite } = data.cases[cell.case];
  const column = suite.columns.findIndex((each) => each.cells.includes(id));
  return suite.tests.map(([name, pattern], test) => [suite.patterns[pattern][column], name, messageOf(suite, id, test)]);
}

function testFacts(id, cell) {
  const told = testsOf(id, cell)
    .filter(([outcome, , message]) => message || hasFailed(outcome))
    .sort(([a], [b]) => hasFailed(b) - hasFailed(a));
  const lines = told.slice(0, MOST_TESTS).map(([outcome, name, message]) => [outcome, [name, html("code", {}, message)]]);
  return fold(`Tests: ${cell.tests}`, cell.status !== "pass", facts(lines), told.length > MOST_TESTS && html("p", {}, "The JSON has the others."));
}

function cellDetails(id, width) {
  const cell = cells.get(id);
  const packages = data.packages[cell.packages];
  const log = cell.simulation?.log ?? cell.log;
  const { settings = {}, ...observed } = cell.observed ?? {};
  const figures = [...Object.entries({ ...observed, ...settings }), ["seconds", cell.seconds], ...Object.entries(cell.metrics ?? {})];
  return [
    html("p", { class: "quiet" }, [cell.stack, spell(Object.entries(cell.axes ?? {}))].filter(Boolean).join(": ")),
    html("ul", { class: "findings" }, knownLines(cell)),
    outcomeFacts(cell),
    drawPlots(cell, width),
    divergenceFacts(id, cell),
    cell.tests && testFacts(id, cell),
    html("h3", {}, "Run it again"),
    block(cell.reproduce, "command"),
    log && fold(cell.simulation ? "Log of the simulation" : "Log", cell.status !== "pass", html("small", {}, log), block(cell.tail || "(empty)", "log")),
    hasRun(markOf(id)) && fold("Hardware and figures", false, facts(figures.map(([name, value]) => [name, value !== undefined && figureText(name, value)]))),
    packages.length > 0 && fold(`Packages (${packages.length})`, false, facts(packages)),
  ];
}
