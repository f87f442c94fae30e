// Shows one kernel, device and problem at a time, as the address says.

const { overview, views, matrices, pairCount } = JSON.parse(document.getElementById("data").textContent);
const byName = (one, other) => collator.compare(one.kernel, other.kernel) || collator.compare(one.device, other.device);
const listed = overview.map((summary, at) => ({ ...summary, at })).sort(byName);
const viewable = listed.filter((summary) => views[summary.at]);
let current, wanted; // The summary in view, and the number of the problem that was chosen, if one was.

// Another device keeps the problem and the tables' state. Another kernel has other problems and parameters, so it starts afresh.
function go(at, problem = wanted) {
  const isSameKernel = overview[at].kernel === current.kernel;
  const kept = [...address()].filter(([name]) => isSameKernel || name.startsWith("kernels."));
  location.hash = changed({ view: at, problem: isSameKernel ? problem : null }, new URLSearchParams(kept));
}

function prepared(view, summary) {
  if (!view.sorted) {
    view.problems.forEach((row, at) => (row.at = at));
    view.won = view.problems.filter((row) => row.config && !(row.unfinished && summary.uncounted));
    view.differing = varying(view.fields, view.problems.map((row) => row.problem));
    const size = measuresOf(view)[0]?.of ?? (() => 0);
    view.sorted = [...view.problems].sort((one, other) => size(one) - size(other) || collator.compare(one.problem.join(), other.problem.join()));
  }
  return view;
}

function choices({ summary, view, row }) {
  const kernels = [...new Set(viewable.map((each) => each.kernel))];
  const devices = viewable.filter((each) => each.kernel === summary.kernel);
  const problems = view.sorted.filter((each) => view.alone[each.at]);
  const goToKernel = (at) => {
    const own = viewable.filter((each) => each.kernel === kernels[at]);
    go((own.find((each) => each.device === summary.device) ?? own[0]).at);
  };
  return [
    kernels.some(Boolean) && chooser("kernel", kernels.map(named), kernels.indexOf(summary.kernel), goToKernel),
    devices.some((each) => each.device) && chooser("device", devices.map((each) => named(each.device)), devices.indexOf(summary), (at) => go(devices[at].at)),
    view.pooled && chooser("problem", [`all ${whole(summary.problems)} problems`, ...problems.map((each) => clipped(problemLines(view, each).join(", "), 100))],
      1 + problems.indexOf(row), (at) => go(summary.at, problems[at - 1]?.id ?? null)),
  ].filter(Boolean);
}

function show() {
  const [at, problem] = ["view", "problem"].map((name) => parseInt(address().get(name), 10));
  const summary = (current = viewable.find((each) => each.at === at) ?? viewable.find((each) => each.at === 0));
  const view = prepared(views[summary.at], summary), chosen = view.pooled ? view.problems.findIndex((each) => each.id === problem) : 0;
  const row = view.alone[chosen] && view.problems[chosen];
  wanted = Number.isNaN(problem) ? row?.id ?? null : problem;
  const isElsewhere = wanted !== null && wanted !== row?.id;
  const opener = (each) => view.alone[each.at] && (() => {
    go(summary.at, each.id);
    document.getElementById("view").scrollIntoView();
    scrollBy(0, -60);
  });
  const scope = { summary, view, row, opener, analysis: row ? view.alone[chosen] : view.pooled, matrix: matrices[view.matrix] };
  const parts = [winnerCard, progressCard, spreadCard, parameterCards, rooflineCard, portabilityCard, sizeCard, valuesCard, failureCard, problemCard, configCard]
    .flatMap((make) => make(scope)).filter(Boolean);
  const absent = parts.filter((part) => part.tagName === "P");
  if (!(row ?? summary).gain) absent.unshift(missing("Gain over the default", "The database holds no time for a default config."));
  if (view.unnamed) absent.push(missing("Long configs and problems", `${counted(view.unnamed, "name")} did not fit.`));
  document.querySelectorAll(".js-plotly-plot").forEach((place) => Plotly.purge(place));
  const focused = document.activeElement.closest("nav select")?.name;
  document.getElementById("choices").replaceChildren(...choices(scope));
  if (focused) document.querySelector(`nav [name=${focused}]`)?.focus({ preventScroll: true });
  document.getElementById("view").replaceChildren(
    isElsewhere ? element("p", { className: "note remark wide" }, `The chosen problem has no plots on this device, so this is ${row ? "its only problem" : "all of its problems"}.`) : "",
    ...parts.filter((part) => part.tagName !== "P"),
    absent.length ? card("Not plotted", { wide: true }, element("div", { className: "missing" }, absent)) : "");
  index?.restore();
  drawWhenNear();
}

const index = listed.length < 2 ? null : tableCard("Kernels and devices", "kernels", [
  { name: "kernel", value: (row) => row.kernel || null }, { name: "device", value: (row) => row.device || null },
  { name: "problems", value: (row) => row.problems, format: whole }, { name: "tried", value: (row) => row.tried || null, format: whole },
  { name: "failed", value: (row) => row.failed || null, format: whole }, { name: "time", value: (row) => row.ms, format: duration, pinned: true },
  { name: "gain", value: (row) => row.gain, format: times, pinned: true },
  { name: listed.some((row) => row.problems > 1) ? "most frequent winner" : "winner", value: (row) => row.winner && row.winner + andMore(row.omitted), code: true },
], listed, {
  step: 8, open: (row) => views[row.at] && (() => go(row.at)), marked: (row) => row === current,
  config: (row) => [row.parameters, row.config], sample: pairCount > listed.length && `${whole(pairCount)} pairs of kernel and device`,
});
document.getElementById("overview").append(index ?? "");

const darkness = matchMedia("(prefers-color-scheme: dark)");
darkness.onchange = drawWhenNear;
document.getElementById("theme").onclick = () => {
  const { style } = document.documentElement;
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : darkness.matches) ? "light" : "dark";
  drawWhenNear();
};
let drawnWidth = innerWidth;
addEventListener("resize", () => {
  if (drawnWidth !== innerWidth) drawWhenNear();
  drawnWidth = innerWidth;
});
addEventListener("beforeprint", () => document.querySelectorAll(".plot").forEach(draw));
if (viewable.length) {
  addEventListener("hashchange", show);
  show();
}
