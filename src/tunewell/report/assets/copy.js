// Copies a whole config as code.

const TRITON_OPTIONS = ["num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override"];

// For each parameter: its name, its value in Python with lists and with tuples, and its compiler flags.
function spellingsOf(names, cells) {
  const flags = (name, text) => (text === "None" ? "" : `-D${name}=${{ True: 1, False: 0 }[text] ?? text}`);
  return cells[names.length] ??
    names.flatMap((name, at) => (cells[at] === null ? [] : [[name, cells[at], cells[at], flags(name, cells[at])]]));
}

const asDict = (items) => `{${items.map(([name, value]) => `${JSON.stringify(name)}: ${value}`).join(", ")}}`;

function asTritonConfig(spellings) {
  // `alternative` is tunewell's own mark on configs that differ only in their hooks.
  const items = spellings.filter(([name]) => name !== "alternative").map(([name, , value]) => [name, value]);
  const options = items.filter(([name]) => TRITON_OPTIONS.includes(name));
  const constants = asDict(items.filter((item) => !options.includes(item)));
  return `triton.Config(${[constants, ...options.map((item) => item.join("="))].join(", ")})`;
}

const asFlags = (spellings) =>
  spellings.some((each) => each[3] === null) ? null : spellings.map((each) => each[3]).filter(Boolean).join(" ");

const FORMS = [
  { name: "Python dict", brief: "dict", spell: asDict },
  { name: "triton.Config", brief: "Triton", spell: asTritonConfig },
  { name: "-D flags", brief: "-D", spell: asFlags, caveat: "For tw.Inline, tw.Unroll or constants, use “tunewell export”." },
];

function copyButtons(names, cells, isBrief = true) {
  return element("span", { className: "copy" }, FORMS.map((form) => {
    const title = `Copy as ${form.name}`;
    return element("button", { type: "button", title, ariaLabel: title, onclick: () => copy(form, spellingsOf(names, cells)) },
      isBrief ? form.brief : form.name);
  }));
}

let fading;

function announce(words, code, caveat) {
  const place = document.getElementById("copied");
  place.replaceChildren(element("p", {}, words), code ?? "", caveat ? note(caveat) : "");
  clearTimeout(fading);
  fading = setTimeout(() => place.replaceChildren(), 8000);
}

async function copy(form, spellings) {
  if (!Array.isArray(spellings)) return announce("This config is too large for the page to hold. “tunewell show --json” prints each winner whole.");
  const text = form.spell(spellings);
  if (text === null) return announce("This config has a name or a value that no C macro can hold. Copy it as a Python dict.");
  const code = element("code", {}, text);
  const isWritten = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  announce(`Copied as ${form.name}:`, code, form.caveat);
  if (!isWritten) {
    // A page that is served over plain HTTP, or in a frame, may only copy what is selected.
    getSelection().selectAllChildren(code);
    if (!document.execCommand("copy")) code.previousSibling.textContent = "The browser refused to copy. Copy this selection yourself:";
  }
}
