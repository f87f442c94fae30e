// A table's filter. It takes text in any form that the page prints or copies, whatever its spaces and commas.

const OPENING = "[<", CLOSING = "]>";

// The terms of a text, in one spelling. Spaces and commas part them, except within brackets.
function termsOf(text) {
  const plain = text.toLowerCase().replace(/[µμ]/g, "u").replaceAll("×", "x").replace(/["']/g, "")
    .replaceAll("(", "[").replaceAll(")", "]").replace(/\s*=\s*/g, "=").replace(/(\d)\s+([mun]?s)\b/g, "$1$2");
  const terms = [""];
  let depth = 0;
  // A piece is one character, or a number such as 2,638.
  for (const piece of plain.match(/(?<![\w.])\d{1,3}(?:,\d{3})+(?!\d)|[^]/g) ?? []) {
    if (OPENING.includes(piece)) depth++;
    else if (CLOSING.includes(piece) && depth) depth--;
    if (!depth && /^[\s,·]$/.test(piece)) terms.push("");
    else terms[terms.length - 1] += depth ? piece.trim() : piece.replaceAll(",", "");
  }
  return terms.filter(Boolean);
}

const squeezed = (text) => termsOf(text).join("");
const asNumber = (term) => term.replace(/=true$/, "=1").replace(/=false$/, "=0");

// `names` are those of the table's columns, some of which have spaces in them.
function queryOf(text, names) {
  let query = text.replace(/\(\+\d+ more\)/g, " ").replace(/\btrial\s+([\d,]+):?/gi, "trial=$1")
    .replace(/(^|[\s'])-D(?=\w+=)/g, "$1").replace(/^\s*triton\.Config\(([^]*)\)\s*$/, "$1");
  if (/^\s*\{/.test(query)) query = query.replace(/(["'])\s*:/g, "$1=").replace(/[{}]/g, " ");
  query = query.toLowerCase().replace(/\s*=\s*/g, "=");
  for (const name of names) query = query.replaceAll(`${name.toLowerCase()}=`, `${squeezed(name)}=`);
  return termsOf(query);
}

// What a row can be found by. `shown` are its cells and `unshown` its other values, both as [name, text].
function searchable(shown, unshown) {
  const facts = new Set();
  for (const [name, text] of [...shown, ...unshown]) {
    const terms = termsOf(text), start = `${squeezed(name)}=`;
    for (const value of [terms.join(""), ...terms]) facts.add(asNumber(start + value));
  }
  return {
    facts, texts: shown.map(([, text]) => termsOf(text).join(" ")),
    names: [...shown, ...unshown].map(([name]) => squeezed(name)),
    // An unshown number would match too much, so those are found only by name.
    words: unshown.flatMap(([name, text]) => [squeezed(name), ...termsOf(text).filter(isNaN)]),
  };
}

function matches({ facts, texts, names, words }, term) {
  const name = term.slice(0, Math.max(0, term.indexOf("=")));
  if (name && names.includes(name)) return term === `${name}=` || facts.has(asNumber(term));
  if (/^[\d.]+[mun]?s$/.test(term)) return texts.some((text) => text.split(" ").includes(term));
  return texts.some((text) => text.includes(term)) || words.some((word) => word.startsWith(term));
}
