// Words, numbers and elements. What a database says only ever enters the page as a text node.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter(Boolean));
  return made;
}

const note = (...words) => element("p", { className: "note" }, words.filter(Boolean).join(" "));
const whole = (number) => number.toLocaleString("en-US");
const counted = (number, noun) => `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
const short = (number, digits = 3) => String(Number(number.toPrecision(digits)));
const times = (ratio) => `${ratio < 10 ? ratio.toFixed(2) : short(ratio)}×`;
const percent = (share) => `${share > 0 && share < 0.1 ? Number((100 * share).toPrecision(2)) : Math.round(100 * share)}%`;
const named = (name) => name || "(unnamed)";
const clipped = (text, most) =>
  text.length <= most ? text : `${text.slice(0, most / 2)}…${text.slice(1 - most / 2)}`;
const collator = new Intl.Collator("en", { numeric: true });

function duration(ms, digits) {
  const [unit, scale] = [["s", 1e3], ["ms", 1], ["µs", 1e-3]].find((each) => ms >= 0.9995 * each[1]) ?? ["ns", 1e-6];
  return `${short(ms / scale, digits)} ${unit}`;
}

function compare(one, other) {
  const difference = one === "" || other === "" ? NaN : one - other;
  return Number.isNaN(difference) ? collator.compare(one, other) : difference;
}

// `cells` are a config's or a problem's values, in the order of `names`.
function pairs(names, cells, keep = names.keys()) {
  return [...keep].filter((at) => cells[at] !== null).map((at) => `${names[at]}=${cells[at]}`);
}

// How many parameters a config has. After its cells come its spellings or its size, where the cells are not all of it.
function sizeOfConfig(names, cells) {
  const rest = cells[names.length];
  return rest === undefined ? pairs(names, cells).length : rest.length ?? rest;
}

const andMore = (count) => (count > 0 ? ` (+${count} more)` : "");

// Some parameters of a config, and then how many it has besides.
function someOf(names, cells, keep) {
  const shown = pairs(names, cells, keep);
  return [...shown, andMore(sizeOfConfig(names, cells) - shown.length).trim()].filter(Boolean);
}

// A sentence on the names that are not in `keep`, since all of these lists have one value for them.
function sameInAll(what, names, lists, keep) {
  const same = lists.length ? pairs(names, lists[0], [...names.keys()].filter((at) => !keep.includes(at))) : [];
  return same.length > 0 && `Every ${what} here also has ${same.join(", ")}.`;
}

// The places at which these lists differ, or all places if they are alike.
function varying(names, lists) {
  const places = [...names.keys()].filter((at) => lists.some((cells) => cells[at] !== lists[0][at]));
  return places.length ? places : [...names.keys()];
}

function chooser(name, options, chosen, choose) {
  const select = element("select", { name, onchange: () => choose(select.selectedIndex) }, options.map((text) => new Option(text)));
  select.selectedIndex = chosen;
  return element("label", {}, name, select);
}

function card(title, { wide, control }, ...children) {
  const head = element("div", { className: "title" }, element("h2", {}, title), control);
  return element("section", { className: wide ? "card wide" : "card" }, head, ...children);
}

// In place of a card that the data cannot support. These are listed together.
const missing = (title, why) => element("p", {}, element("b", {}, `${title}. `), why);
