// Plotly, in the page's colours. A plot is drawn when it comes near the window.

const SERIES = ["#3b7ded", "#ec8f1c", "#17a97c", "#dc5069", "#946ae6", "#1fb1cc", "#b59f1b", "#d765be"];

// Plotly reads a label as a subset of HTML.
const literal = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const tooltip = (...lines) => lines.flat().filter(Boolean).map((line) => literal(clipped(line, 80))).join("<br>");

function colours() {
  const probe = document.body.appendChild(element("i"));
  const found = ["card", "ink", "faint", "line", "accent", "tint", "good", "warm", "bad"].map((name) => {
    probe.style.color = `var(--${name})`;
    return [name, getComputedStyle(probe).color];
  });
  probe.remove();
  return Object.fromEntries(found);
}

const faded = (colour, opacity) => colour.replace("rgb(", "rgba(").replace(")", `, ${opacity})`);

// `figure(colours, width)` gives {traces, x, y, layout, click}. An axis may have `marks(low, high)`, which gives its ticks.
function plot(figure, height = 280) {
  const made = Object.assign(element("div", { className: "plot" }), { figure });
  made.style.height = `${height}px`;
  return made;
}

function draw(place) {
  const c = colours();
  const { traces, x, y, layout, click } = place.figure(c, place.clientWidth);
  const axis = ({ title, marks, ...rest } = {}) => ({
    gridcolor: c.line, zeroline: false, automargin: true, ticklabelstandoff: 4, title: { text: title && literal(title), standoff: 8, font: { size: 12 } }, ...rest,
    ...marks?.(...rest.range), range: rest.range?.slice(), // Plotly writes a zoom into the list that it is given.
  });
  const full = {
    width: place.clientWidth, height: place.clientHeight, margin: { l: 8, r: 12, t: 8, b: 8 },
    paper_bgcolor: c.card, plot_bgcolor: c.card, showlegend: false, hovermode: "closest",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11.5, color: c.faint },
    hoverlabel: { bgcolor: c.card, bordercolor: c.faint, font: { color: c.ink }, align: "left" },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
    xaxis: axis(x), yaxis: axis(y), ...layout,
  };
  Plotly.newPlot(place, traces.map((trace) => ({ hoverinfo: trace.hovertext ? "text" : "skip", ...trace })), full, { displayModeBar: false, doubleClick: "reset" });
  // The ticks are our own, so Plotly cannot make new ones for a zoomed plot.
  place.on("plotly_relayout", (change) => {
    if (!Object.keys(change).some((name) => name.includes("range"))) return;
    const renewed = [["xaxis", x], ["yaxis", y]].flatMap(([name, { marks } = {}]) =>
      Object.entries(marks?.(...place.layout[name].range) ?? {}).map(([field, value]) => [`${name}.${field}`, value]));
    if (renewed.length) Plotly.relayout(place, Object.fromEntries(renewed));
  });
  if (click) place.on("plotly_click", (event) => click(event.points[0]));
}

const nearing = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting && target.isConnected) {
      nearing.unobserve(target);
      draw(target);
    }
  }
}, { rootMargin: "400px" });

function drawWhenNear() {
  nearing.disconnect();
  for (const place of document.querySelectorAll(".plot")) {
    if (place.getBoundingClientRect().top < innerHeight) draw(place);
    else nearing.observe(place);
  }
}

// Up to six round numbers between these two, which are at least `least` apart.
function roundNumbers(low, high, least = 0) {
  const rough = Math.max((high - low) / 6, least), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((each) => each * power >= rough), first = Math.ceil(low / step);
  return Array.from({ length: Math.min(7, Math.floor(high / step) - first + 1) }, (_, at) => (first + at) * step + 0);
}

// Ticks with as many digits as it takes to spell them.
function ticksAt(tickvals, format) {
  let digits = 3;
  while (digits < 12 && tickvals.some((value) => Math.abs(value.toPrecision(digits) - value) > 1e-13 * Math.abs(value))) digits++;
  return { tickvals, ticktext: tickvals.map((value) => format(value, digits)) };
}

// Round numbers between two logarithms.
function logTicks(low, high) {
  const span = high - low, values = [];
  if (span < 0.6) return roundNumbers(10 ** low, 10 ** high);
  const leads = span < 1 ? [1, 1.5, 2, 3, 5, 7] : span < 2.2 ? [1, 2, 5] : span < 3.4 ? [1, 3] : [1];
  for (let power = Math.floor(low); power <= high; power += Math.ceil(span / 7)) {
    values.push(...leads.map((lead) => lead * 10 ** power));
  }
  return values.filter((value) => value > 0 && value < Infinity);
}

// A logarithmic axis with round ticks in the reader's units.
function logAxis(title, values, format) {
  const known = values.filter((value) => value > 0).map(Math.log10);
  const middle = (Math.min(...known) + Math.max(...known)) / 2;
  const span = Math.max(1.1 * (Math.max(...known) - Math.min(...known)), 0.04);
  const marks = (low, high) => ticksAt(logTicks(low, high), format);
  return { title, type: "log", range: [middle - span / 2, middle + span / 2], marks };
}

// An axis of whole numbers. It has fractions only when it is zoomed to between two of them.
function countAxis(title, range) {
  const spelt = (value, digits) => value.toLocaleString("en-US", { maximumSignificantDigits: digits });
  return { title, range, marks: (low, high) => ticksAt(roundNumbers(low, high, Math.floor(high) > Math.ceil(low) ? 1 : 0), spelt) };
}

// A label goes on the side of its line that has room.
const isHigh = (value, { range }) => Math.log10(value) > (range[0] + range[1]) / 2;

// Names stand at numbered places, so that two which look alike, or look like numbers or dates, stay apart.
function nameAxis(names, most, rest) {
  return { tickvals: [...names.keys()], ticktext: names.map((name) => literal(clipped(name, most))), showgrid: false, fixedrange: true, ticks: "", ticklabeloverflow: "allow", ...rest };
}

const longestRowName = (width) => (width < 450 ? 18 : 34);
const rowAxis = (names, width, rest) => nameAxis(names, longestRowName(width), { range: [names.length - 0.5, -0.5], ...rest });
// About how many pixels these texts need, when each is cut to `most` letters.
const roomFor = (texts, most) => 7.5 * Math.min(most, Math.max(...texts.map((text) => text.length)));
const multiple = (ratio, digits) => `${short(ratio, digits)}×`;
const compact = (number, digits = 3) => number >= 1e9 || number < 0.01 ? Number(number.toPrecision(digits)).toExponential() :
  number.toLocaleString("en-US", { notation: "compact", maximumSignificantDigits: digits });
