// The cards on one search, or on all of a kernel's at once. In `scope`, `row` is the chosen problem, if there is one.

const LONGEST_EXAMPLE = 200;

function winnerCard({ summary, view, analysis, row }) {
  const [names, config] = row ? [view.parameters, row.config] : [summary.parameters, summary.config];
  const gain = row ? row.gain : summary.gain;
  const failed = analysis.failures.statuses.reduce((sum, each) => sum + each[1], 0);
  const tile = (value, words, className = "") =>
    element("div", { className }, element("b", {}, value), element("span", { className: "note" }, words));
  const chips = [...names.keys()].filter((at) => config && config[at] !== null)
    .map((at) => element("code", {}, `${names[at]}=`, element("b", {}, config[at])));
  const title = !config ? "No config worked" : !row ? "Most frequent winner" : row.unfinished ? "Fastest so far, in an unfinished search" : "Winner";
  const control = config && element("span", { className: "note" }, "Copy as ", copyButtons(names, config, false));
  const unshown = config && andMore(sizeOfConfig(names, config) - chips.length);
  return card(title, { wide: true, control }, element("div", { className: "chips" }, chips, unshown),
    element("div", { className: "tiles" },
      row?.ms && tile(duration(row.ms), "a call"),
      !row && tile(whole(summary.wins), `${summary.wins === 1 ? "win" : "wins"} in ${counted(summary.problems - summary.uncounted, "problem")}`),
      !row && tile(whole(summary.winners), summary.winners === 1 ? "config wins" : "different winners"),
      gain && tile(times(gain), row ? "the default's speed" : `mean gain of ${counted(summary.gains, "winner")} over the default`, gain >= 1 ? "good" : ""),
      analysis.spread && tile(times(analysis.spread.median), row ? "the median config's speed" : "the winners' gain over the median rival", gain ? "" : "good"),
      row?.share && tile(percent(row.share), `of the roofline, ${row.bound}-bound`),
      analysis.tried && tile(whole(analysis.tried), `tried, ${failed ? whole(failed) : "none"} failed`)),
    !row && summary.uncounted && note(`${counted(summary.uncounted, "problem")} with no finished search ${summary.uncounted === 1 ? "counts" : "count"} only in trials and failures.`),
    note([row && pairs(view.fields, row.problem).join(", "), ...(analysis.about ?? [])].filter(Boolean).join(" · ")));
}

function progressCard({ view, analysis, row }) {
  const title = "Best time against trials", steps = analysis.progress;
  if (!steps.length) return missing(title, "No search here has two trials, with a time for one.");
  if (!analysis.ordered && steps[0][3] === 1) return missing(title, "The file gives no dates, and lists its winners first.");
  const unit = row?.ms ?? 1, format = row?.ms ? duration : multiple;
  const x = steps.map((step) => step[0]), column = (at) => steps.map((step) => step[at] && step[at] * unit);
  const dots = row?.ms ? analysis.trials.filter((trial) => trial[2]) : [];
  const near = analysis.ordered && steps.find((step) => step[2] && step[2] <= 1.05);
  const usual = row?.gain && row.gain * unit;
  const y = logAxis(row?.ms ? "time" : "time over the winner's", [...column(1), ...column(3), usual, ...dots.map((trial) => trial[2])], format);
  return card(title, {}, note(
    near && `${row ? "The search" : "The median search"} is within 5% of its winner by trial ${whole(near[0])}.`,
    row ? dots.length < analysis.spread?.timed && `Dots show ${whole(dots.length)} trials: the fastest, and a sample.` : "The band holds 80% of the problems.",
    !analysis.ordered && "The order is the file's, which gives no dates."),
  plot((c) => ({
    traces: [
      { x: dots.map((trial) => trial[0]), y: dots.map((trial) => trial[2]), mode: "markers",
        marker: { color: c.accent, size: dots.length > 200 ? 4 : 7, opacity: dots.length > 200 ? 0.35 : 0.6 },
        hovertext: dots.map((trial) => tooltip(`trial ${trial[0]}: ${duration(trial[2])}`, pairs(view.parameters, trial[1]))) },
      ...(row ? [] : [1, 3].map((at) => ({ x, y: column(at), mode: "lines", line: { width: 0, shape: "hv" },
        fill: at === 3 ? "tonexty" : "none", fillcolor: faded(c.good, 0.18) }))),
      { x, y: column(2), mode: "lines", line: { color: c.good, width: 2.5, shape: "hv" },
        hovertext: column(2).map((best, at) => best && `best of ${whole(x[at])}: ${format(best)}`) },
      ...(usual ? [{ x: [1, x.at(-1)], y: [usual, usual], mode: "lines+text", text: ["", "default"], textposition: isHigh(usual, y) ? "bottom left" : "top left",
        textfont: { color: c.warm }, line: { color: c.warm, dash: "dash", width: 1.5 } }] : []),
    ],
    x: !row && x.at(-1) > 100 ? logAxis("trials", x, compact) : { ...countAxis("trials", [1 - 0.03 * x.at(-1), 1.03 * x.at(-1)]), showgrid: false },
    y,
  })));
}

function spreadCard({ analysis: { spread }, row }) {
  const title = "Spread of all configs";
  if (!spread) return missing(title, row ? "This problem has no two different times." : "Winners aside, there are no two different losses.");
  const edge = (at) => spread.least * (spread.most / spread.least) ** (at / spread.counts.length);
  const middles = spread.counts.map((_, at) => edge(at + 0.5));
  const marks = [["median", spread.median, "ink"], ...(row?.gain ? [["default", row.gain, "warm"]] : [])];
  const ticks = logAxis("", [spread.least, spread.most, row?.gain], multiple), top = Math.max(...spread.counts);
  // Bars of equal width need a linear axis, so this one runs over the logarithms.
  const logarithms = (low, high) => {
    const { tickvals, ticktext } = ticks.marks(low, high);
    return { tickvals: tickvals.map(Math.log10), ticktext };
  };
  return card(title, {}, note(
    `${whole(spread.close)} of ${whole(spread.timed)} ${row ? "configs" : "rivals"} (${percent(spread.close / spread.timed)}) ${spread.close === 1 ? "is" : "are"} within 10% of the winner.`,
    `The slowest takes ${times(spread.most)} as long.`),
  plot((c) => ({
    traces: [
      { type: "bar", x: middles.map(Math.log10), y: spread.counts, marker: { color: middles.map((each) => faded(each <= 1.1 ? c.good : c.accent, 0.75)) },
        hovertext: spread.counts.map((count, at) => `${counted(count, "config")} at ${times(edge(at))} to ${times(edge(at + 1))}`) },
      ...marks.map(([name, ratio, colour], at) => ({ x: [Math.log10(ratio), Math.log10(ratio)], y: [0, top * (1.05 + 0.09 * at)],
        mode: "lines+text", text: ["", name], textposition: isHigh(ratio, ticks) ? "top left" : "top right", cliponaxis: false, textfont: { color: c[colour] }, line: { color: c[colour], dash: "dash", width: 1.5 } })),
    ],
    x: { title: "time over the winner's", range: ticks.range, marks: logarithms },
    y: countAxis("configs", [0, top * 1.25]),
    layout: { bargap: 0.08 },
  })));
}

function parameterCards({ analysis: { effects } }) {
  const title = "Which parameters matter";
  if (!effects.length) return missing(title, "No parameter has two values with different times on one problem.");
  const verdict = effects.length === 1 ? `Only ${effects[0].name} varies among the configs that have a time.` :
    effects[0].share < 0.001 && "No parameter alone explains more of the spread than chance would.";
  let chosen = 0;
  const height = Math.max(240, 19 * Math.max(effects.length, ...effects.map((each) => each.values.length)) + 50);
  const caption = note(), control = chooser("parameter", effects.map((each) => each.name), 0, choose);
  const shares = plot((c, width) => ({
    traces: [{ type: "bar", orientation: "h", x: effects.map((each) => each.share), y: [...effects.keys()], width: Math.min(0.65, effects.length / 7),
      text: effects.map((each) => percent(each.share < 0.001 ? 0 : each.share)), textposition: "outside", cliponaxis: false,
      marker: { color: effects.map((_, at) => faded(c.accent, at === chosen ? 1 : 0.5)) },
      hovertext: effects.map((each) => tooltip(each.name, counted(each.count, "value"))) }],
    x: { title: "share of the spread", tickformat: ".0%", range: [0, 1.15 * Math.max(effects[0].share, 0.05)], fixedrange: true },
    y: rowAxis(effects.map((each) => each.name), width),
    click: (point) => choose(point.pointIndex),
  }), height);
  const boxes = plot((c, width) => {
    const { values } = effects[chosen], column = (at) => values.map((each) => each[at]), y = [...values.keys()];
    return {
      traces: [
        { type: "box", orientation: "h", y, lowerfence: column(3), q1: column(4), median: column(5), q3: column(6), upperfence: column(7),
          width: Math.min(0.6, values.length / 8), line: { color: c.accent, width: 1.3 }, fillcolor: faded(c.accent, 0.25) },
        { x: column(3), y, mode: "markers", marker: { color: c.good, size: 8 },
          hovertext: values.map(([value, timed, failed, best, , median]) =>
            tooltip(`${effects[chosen].name}=${value}`, `best ${times(best)}, median ${times(median)}`, `${whole(timed)} timed, ${whole(failed)} failed`)) },
      ],
      x: logAxis("time over the winner's", [...column(3), ...column(7)], multiple), y: rowAxis(column(0), width), layout: { hovermode: "y" },
    };
  }, height);

  function choose(at, redraw = true) {
    const { count, values } = effects[(chosen = control.lastChild.selectedIndex = at)];
    caption.textContent = "The dot is the best config with that value, and the box the middle half." +
      (count > values.length ? ` Of ${whole(count)} values, these ${values.length} have the lowest median.` : "");
    if (!redraw) return;
    remember({ parameter: effects[at].name });
    (verdict ? [boxes] : [shares, boxes]).forEach(draw);
  }

  choose(Math.max(0, effects.findIndex((each) => each.name === address().get("parameter"))), false);
  return [
    verdict ? missing(title, verdict) : card(title, {}, note("The variance of log time that each explains alone, among the configs tried. Click one."), shares),
    card("What each value costs", { control: effects.length > 1 && control }, caption, boxes),
  ];
}

function failureCard({ view, analysis: { failures: { statuses, causes, kinds }, tried } }) {
  const title = "Failures by cause";
  if (!statuses.length) return missing(title, tried ? "No config failed." : "The database holds no trials.");
  const bars = plot((c, width) => ({
    traces: [{ type: "bar", orientation: "h", x: statuses.map((each) => each[1]), y: [...statuses.keys()], width: 0.6, marker: { color: c.bad },
      text: statuses.map((each) => `${whole(each[1])} (${percent(each[1] / tried)})`), textposition: "outside", cliponaxis: false }],
    x: { visible: false, range: [0, statuses[0][1] * 1.5], fixedrange: true }, y: rowAxis(statuses.map((each) => each[0]), width),
  }), 28 * statuses.length + 24);
  const example = (cells) => {
    const all = pairs(view.parameters, cells), shown = all.filter((_, at) => all.slice(0, at).join(", ").length < LONGEST_EXAMPLE);
    return shown.join(", ") + andMore(sizeOfConfig(view.parameters, cells) - shown.length);
  };
  return tableCard(title, "failures", [
    { name: "status", value: (row) => row[0] }, { name: "configs", value: (row) => row[1], format: whole },
    { name: "message", value: (row) => row[2] || null, code: true }, { name: "for example", value: (row) => example(row[3]), code: true },
  ], causes, {
    before: bars, config: (row) => [view.parameters, row[3]], sample: kinds > causes.length && counted(kinds, "message"),
    about: [kinds > causes.length && `The most frequent ${causes.length} of ${whole(kinds)} messages.`],
  });
}

function configCard({ view, analysis, row }) {
  const rows = row ? analysis.trials : analysis.configs, total = row ? analysis.tried : analysis.distinct;
  if (!rows.length) return null;
  const cellsOf = (each) => each[row ? 1 : 0], is = (each, cells) => JSON.stringify(cellsOf(each)) === JSON.stringify(cells);
  const keep = varying(view.parameters, rows.map(cellsOf)), parameters = cellColumns(view.parameters, cellsOf, keep);
  const sample = total > rows.length && counted(total, "config");
  const kept = row ? "every device's winner, the failures' examples, the fastest, and a sample of the rest" :
    "every device's most frequent winner, the failures' examples, and those that win most";
  const about = [sample && `${whole(rows.length)} of ${sample}: ${kept}.`, sameInAll("config", view.parameters, rows.map(cellsOf), keep)];
  const options = { about, sample, config: (each) => [view.parameters, cellsOf(each)] };
  if (!row) {
    return tableCard("Configs", "configs", [...parameters, { name: "wins", value: (each) => each[1], format: whole },
      { name: "problems timed", value: (each) => each[2] || null, format: whole },
      { name: "mean time over the winner's", value: (each) => each[3], format: times, pinned: true },
      { name: "failures", value: (each) => each[4] || null, format: whole }, { name: "wins most on", value: (each) => each[5] }], rows, options);
  }
  const role = (each) => [is(each, row.config) && "winner", is(each, analysis.default) && "default"].filter(Boolean).join(", ");
  if (rows.some((each) => each[2] && each[2] < row.ms)) about.push("The winner is the stored decision, which need not have the lowest time where times are close.");
  return tableCard("Configs", "configs", [...parameters, { name: "time", value: (each) => each[2], format: duration, pinned: true },
    { name: "over the winner's", value: (each) => (each[2] && row.ms ? each[2] / row.ms : null), format: times },
    { name: "trial", value: (each) => each[0], format: whole }, { name: "status", value: (each) => role(each) || each[3] },
    { name: "wins on", value: (each) => each[4] }],
  [...rows].sort((one, other) => (one[2] ?? 1e308) - (other[2] ?? 1e308)),
  { ...options, marked: (each) => is(each, row.config), facts: (each) => [["status", each[3]], ...zipped(view.fields, row.problem)] });
}
