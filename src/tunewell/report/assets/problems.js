// The cards that compare problems, or devices.

// A number, or the elements of a shape. NaN for anything else.
const sizeOf = (text) => (text ?? "x").replace(/^\[|\]$/g, "").split(",").reduce((product, part) => product * Number(part), 1);
const problemLines = (view, row) => pairs(view.fields, row.problem, view.differing);
const sampleNote = ({ summary, view }) =>
  summary.problems > view.problems.length && `A sample of ${whole(view.problems.length)} of the ${whole(summary.problems)} problems.`;

// The ways to put problems in order: by each size that varies, by flops, and by a few sizes multiplied.
function measuresOf(view) {
  const places = view.differing.filter((at) => view.problems.some((row) => sizeOf(row.problem[at]) > 0));
  const product = (row) => places.reduce((all, at) => Math.min(1e200, all * (sizeOf(row.problem[at]) > 0 ? sizeOf(row.problem[at]) : 1)), 1);
  const single = places.map((at) => ({ name: view.fields[at], of: (row) => Math.min(1e200, sizeOf(row.problem[at])) }));
  if (places.length < 2) return single;
  const hasWork = view.won.length && view.won.every((row) => row.work);
  const flops = hasWork ? [{ name: "flops", of: (row) => row.work?.[0] ?? 0 }] : [];
  if (places.length <= 4) return [{ name: places.map((at) => view.fields[at]).join(" × "), of: product }, ...flops, ...single];
  // The product of many fields measures nothing, so the one with the most values leads.
  const variety = (measure) => new Set(view.problems.map(measure.of)).size;
  return [...flops, ...single.sort((one, other) => variety(other) - variety(one))];
}

function sizeCard(scope) {
  const { view, summary, opener } = scope, title = "The winner across problem sizes";
  if (summary.problems < 2) return missing(title, "There is only one problem.");
  const measures = measuresOf(view), rows = view.won.filter((row) => row.ms);
  if (!rows.length) return missing(title, "The database gives no times to plot against size.");
  if (!measures.length) return missing(title, "The problems differ in no number.");
  const keep = varying(view.parameters, rows.map((row) => row.config));
  const winners = [...Map.groupBy(rows, (row) => (keep.length > 3 ? keep.map((at) => row.config[at] ?? "–").join(" / ") : pairs(view.parameters, row.config, keep).join(", ")))]
    .sort((one, other) => other[1].length - one[1].length);
  const others = winners.splice(SERIES.length);
  if (others.length) winners.push([counted(others.length, "other"), others.flatMap((each) => each[1])]);
  let measure = measures.find((each) => each.name === address().get("size")) ?? measures[0];
  const dots = plot((c, width) => ({
    traces: winners.map(([name, won], at) => ({
      name: literal(clipped(name, width < 450 ? 36 : 60)), x: won.map(measure.of), y: won.map((row) => row.ms), mode: "markers",
      marker: { color: SERIES[at] ?? c.faint, size: rows.length > 200 ? 5 : 10, opacity: rows.length > 200 ? 0.7 : 0.95 },
      hovertext: won.map((row) => tooltip(duration(row.ms), problemLines(view, row), "—", someOf(view.parameters, row.config, keep))),
    })),
    x: logAxis(measure.name, rows.map(measure.of), compact), y: logAxis("the winner's time", rows.map((row) => row.ms), duration),
    layout: { showlegend: true }, click: (point) => opener(winners[point.curveNumber][1][point.pointIndex])?.(),
  }), 380);
  const control = measures.length > 1 && chooser("size", measures.map((each) => each.name), measures.indexOf(measure), (at) => {
    measure = measures[at];
    remember({ size: measure.name });
    draw(dots);
  });
  const key = keep.length > 3 ? `: ${keep.map((at) => view.parameters[at]).join(" / ")}` : "";
  return card(title, { wide: true, control },
    note(`Each colour is a winning config${key}.`, sameInAll("winner", view.parameters, rows.map((row) => row.config), keep), sampleNote(scope)), dots);
}

function valuesCard({ view, summary }) {
  const decided = view.sorted.filter((row) => view.won.includes(row));
  // The plot of times says as much where one config always wins, or there is one parameter.
  const addsNothing = decided.some((row) => row.ms) && (summary.winners < 2 || view.parameters.length < 2);
  if (decided.length < 2 || !view.parameters.length || addsNothing) return null;
  const keep = varying(view.parameters, decided.map((row) => row.config)), names = keep.map((at) => view.parameters[at]);
  const ranked = keep.map((at) => [...new Set(decided.map((row) => row.config[at]))].filter((value) => value !== null).sort(compare));
  const caption = note(), key = element("p", { className: "note key" }, "a parameter's lowest value", element("span"), "its highest");
  const grid = plot((c, width) => {
    // A narrow window shows fewer problems, so that every cell has room for its value.
    const room = width - roomFor(names, longestRowName(width)) - 30, cellWidth = Math.max(30, roomFor(ranked.flat(), 6) + 10);
    const count = Math.min(decided.length, 24, Math.max(2, Math.floor(room / cellWidth)));
    const rows = Array.from({ length: count }, (_, at) => decided[Math.round((at * (decided.length - 1)) / (count - 1))]);
    const cells = keep.map((at) => rows.map((row) => row.config[at]));
    const shades = cells.map((line, at) => line.map((value) => (value === null ? null : ranked[at].indexOf(value) / Math.max(1, ranked[at].length - 1))));
    caption.textContent = [count < summary.problems && `${count} of the ${whole(summary.problems)} problems, evenly spaced.`,
      sameInAll("winner", view.parameters, decided.map((row) => row.config), keep)].filter(Boolean).join(" ");
    return {
      traces: [{ type: "heatmap", z: shades, zmin: 0, zmax: 1, xgap: 2, ygap: 2, showscale: false, colorscale: [[0, faded(c.accent, 0.08)], [1, faded(c.accent, 0.62)]],
        text: cells.map((line) => line.map((value) => literal(clipped(value ?? "", Math.max(6, Math.floor(room / count / 7.5)))))),
        texttemplate: "%{text}", textfont: { color: c.ink, size: 11 },
        hovertext: keep.map((at) => rows.map((row) => tooltip(pairs(view.parameters, row.config, [at]), "—", problemLines(view, row)))) }],
      x: nameAxis(rows.map((row) => view.differing.map((at) => row.problem[at] ?? "–").join(", ")), 18,
        { title: clipped(view.differing.map((at) => view.fields[at]).join(", "), room / 8) }),
      y: rowAxis(names, width),
    };
  }, 30 * keep.length + (view.differing.length > 1 ? 130 : 80));
  return card("Winning values, from the smallest problem to the largest", { wide: true }, key, caption, grid);
}

function rooflineCard({ view }) {
  const title = "Roofline", rows = view.problems.filter((row) => row.work && row.ms);
  if (!rows.length) return missing(title, "It needs decisions of a kernel whose work= gives both flops and bytes.");
  const x = rows.map((row) => row.work[0] / row.work[1]), y = rows.map((row) => row.work[0] / row.ms / 1e6);
  const limits = rows.map((row, at) => (row.share ? y[at] / row.share : null)), defaults = rows.map((row, at) => (row.gain ? y[at] / row.gain : null));
  const peaks = rows.findLast((row) => row.peaks)?.peaks, ridge = peaks ? [peaks[0] / peaks[1]] : [];
  const ends = [Math.min(...x, ...ridge) / 4, ...ridge, Math.max(...x, ...ridge) * 2], roof = peaks ? ends.map((each) => Math.min(peaks[0], each * peaks[1])) : [];
  const about = peaks ? `The roof is ${short(peaks[0])} GFLOP/s in float32, and ${short(peaks[1])} GB/s from main memory. A problem's own limit allows for its dtype and caches.` :
    limits.some(Boolean) ? "A problem's limit allows for its dtype and caches." : "The device's peaks are not known. Run “tunewell peaks” on it.";
  return card(title, {}, note(about), plot((c) => ({
    traces: [
      { name: "roof", x: ends, y: roof, mode: "lines", line: { color: c.faint, width: 2 }, showlegend: Boolean(peaks) },
      { name: "own limit", x, y: limits, mode: "markers", marker: { symbol: "line-ew-open", size: 13, color: c.ink } },
      { name: "default", x, y: defaults, mode: "markers", marker: { symbol: "circle-open", size: 8, color: c.warm } },
      { name: "winner", x, y, mode: "markers", marker: { size: 9, color: c.good },
        hovertext: rows.map((row, at) => tooltip(`${short(y[at])} GFLOP/s`, row.share && `${percent(row.share)} of the roofline, ${row.bound}-bound`, problemLines(view, row))) },
    ],
    x: logAxis("flops a byte", ends, compact), y: logAxis("GFLOP/s", [...y, ...roof, ...limits, ...defaults], compact), layout: { showlegend: true },
  }), 320));
}

// The grid of one problem, in the form of that of all problems.
function matrixOfOne({ devices, cells }, all) {
  const cell = (loss) => ({ shared: 1, timed: Number(typeof loss === "number"), failed: Number(loss === "failed"), mean: typeof loss === "number" ? loss : null });
  return { devices: devices.map((at) => all.devices[at]), cells: cells.map((line) => line.map(cell)) };
}

function portabilityCard({ matrix, analysis, row: chosen }) {
  const title = "What each device loses on another's winner";
  if (matrix.count < 2) return missing(title, "This kernel has results for only one device.");
  if (chosen && !analysis.matrix) return missing(title, "No two devices have a winner for this problem.");
  const { devices, cells } = chosen ? matrixOfOne(analysis.matrix, matrix) : matrix;
  const crossed = cells.flatMap((line, row) => line.filter((_, column) => row !== column));
  if (!crossed.some((cell) => cell.shared)) return missing(title, "No two devices have a problem in common.");
  if (!crossed.some((cell) => cell.mean || cell.failed)) return missing(title, "No device has a time for another's winner.");
  const words = (cell) => cell.mean ? times(cell.mean) + (cell.timed < cell.shared ? "*" : "") : cell.failed ? "fails" : cell.shared ? "?" : "";
  const each = (make) => cells.map((line, row) => line.map((cell, column) => make(cell, named(devices[row]), named(devices[column]))));
  const shown = cells.flat().map(words).join(), worst = Math.max(0.3, ...cells.flat().map((cell) => Math.log(cell.mean ?? 1)));
  const details = (cell) => chosen ? [cell.mean ? times(cell.mean) : cell.failed ? "fails" : "not timed"] : [
    cell.mean && `mean ${times(cell.mean)}, worst ${times(cell.worst)}`, `${counted(cell.shared, "shared problem")}, ${whole(cell.same)} with the same winner`,
    `${whole(cell.failed)} failed, ${whole(cell.shared - cell.timed - cell.failed)} not timed`];
  const grid = plot((c, width) => ({
    traces: [{ type: "heatmap", z: each((cell) => (cell.mean ? Math.log(cell.mean) : cell.failed ? worst : 0)), zmin: 0, zmax: worst, xgap: 3, ygap: 3, showscale: false,
      colorscale: [[0, faded(c.faint, 0.08)], [0.25, faded(c.warm, 0.35)], [1, faded(c.bad, 0.75)]],
      text: each(words), texttemplate: "%{text}", textfont: { color: c.ink, size: width < 450 ? 10 : 12 },
      hovertext: each((cell, runner, owner) => tooltip(runner, `with the ${chosen ? "winner" : "winners"} of ${owner}`, details(cell))) }],
    x: nameAxis(devices.map(named), 22, { title: "tuned on" }), y: rowAxis(devices.map(named), 0, { title: "runs on" }),
  }), Math.max(280, 36 * devices.length + 90));
  // Where the window is too narrow for its numbers, the grid scrolls.
  grid.style.minWidth = `${roomFor(devices.map(named), longestRowName(0)) + 50 + (devices.length > 6 ? 48 : 38) * devices.length}px`;
  return card(title, {}, note(`Time with the column's winner, over time with the row's own${chosen ? ", for this problem" : ": a geometric mean over shared problems"}.`,
    shown.includes("*") && "* Some were not timed there, or failed.", shown.includes("?") && "? Not timed there.",
    matrix.count > matrix.devices.length && `Among the ${matrix.devices.length} most measured of ${matrix.count} devices.`),
  element("div", { className: "scroll" }, grid));
}

function problemCard(scope) {
  const { view, summary, opener, row: chosen } = scope;
  if (summary.problems < 2) return null;
  const winners = view.problems.map((row) => row.config).filter(Boolean), keep = varying(view.parameters, winners);
  const links = view.alone.length < view.problems.length ? `The first ${whole(view.alone.length)} rows open their own plots.` : "Click a row for its own plots.";
  const sizes = cellColumns(view.fields, (row) => row.problem, view.differing);
  const outcome = [
    { name: "time", value: (row) => row.ms, format: duration, pinned: true }, { name: "gain", value: (row) => row.gain, format: times },
    { name: "roofline", value: (row) => row.share, format: percent }, { name: "tried", value: (row) => row.tried || null, format: whole },
    ...cellColumns(view.parameters, (row) => row.config, keep), { name: "search", value: (row) => (row.unfinished ? "unfinished" : null) },
  ];
  // A long problem would push its outcome out of sight.
  const columns = sizes.length > 6 ? [...outcome, ...sizes] : [...sizes, ...outcome];
  return tableCard("Problems", "problems", columns, [...view.sorted.filter(opener), ...view.sorted.filter((row) => !opener(row))], {
    about: [sampleNote(scope), links, sameInAll("problem", view.fields, view.problems.map((row) => row.problem), view.differing),
      sameInAll("winner", view.parameters, winners, keep)],
    open: opener, marked: (row) => row === chosen, sample: sampleNote(scope) && counted(summary.problems, "problem"),
    config: (row) => [view.parameters, row.config], facts: (row) => zipped(view.fields, row.problem),
  });
}
