// A table that sorts and filters, and keeps both in the address under its `key`.
//
// A column is {name, value(row), format(value), code, pinned}. One with a format is numeric. The first pinned one stays
// in sight when the table scrolls. `config(row)` gives the [names, cells] to copy, and `facts(row)` gives any other
// [name, text] that the filter should know. `sample` says what the rows are a part of, if they are not all.

const DOUBLE_CLICK_MS = 300;

function tableCard(title, key, allColumns, rows, { about, open, marked, before, config, facts, sample, step = 10 } = {}) {
  const columns = allColumns.filter((column) => rows.some((row) => column.value(row) != null));
  const spelt = (column, value) => (value == null ? "" : column.format ? column.format(value) : value);
  const entries = rows.map((row) => {
    const values = columns.map((column) => column.value(row));
    return { row, values, texts: values.map((value, at) => spelt(columns[at], value)) };
  });
  const names = columns.map((column) => column.name);
  // Columns go by name, so that a sort holds on another device. A parameter may share its name with a later column.
  const ids = names.map((name, at) => name + "'".repeat(names.slice(at + 1).filter((each) => each === name).length));
  const pinned = columns.find((column) => column.pinned);
  const classOf = (column) => (column.format ? "number" : column.code ? "code" : "") + (column === pinned ? " pinned" : "");
  const canCopy = config && rows.some((row) => config(row)[1]);
  const body = element("tbody");
  const status = element("span", { className: "note" });
  const more = element("button", { type: "button", onclick: () => change({ rows: 4 * state.rows }) }, "Show more");
  const filter = element("input", { type: "search", placeholder: "Filter", ariaLabel: `Filter ${title}`, oninput: () => change({ filter: filter.value }) });
  const heads = columns.map((column, at) => {
    const sort = () => change({ sort: ids[at], order: heads[at].ariaSort === "ascending" ? "down" : "" });
    return element("th", { className: classOf(column), onclick: sort }, element("button", { type: "button" }, column.name));
  });
  let state;

  function restore() {
    const kept = (name) => address().get(`${key}.${name}`) ?? "";
    state = { filter: kept("filter"), sort: kept("sort"), order: kept("order"), rows: Math.max(step, Number(kept("rows")) || 0) };
    filter.value = state.filter;
    fill();
  }

  function change(changes) {
    Object.assign(state, changes);
    remember(Object.fromEntries(Object.entries(changes).map(([name, value]) => [`${key}.${name}`, value])));
    fill();
  }

  function isFound(entry, terms) {
    const given = (each) => each.filter(([, text]) => text != null && text !== "");
    const [parameters, cells] = config?.(entry.row) ?? [];
    entry.searchable ??= searchable(given(entry.texts.map((text, at) => [names[at], text])),
      given([...(cells ? zipped(parameters, cells) : []), ...(facts?.(entry.row) ?? [])]));
    return terms.every((term) => matches(entry.searchable, term));
  }

  function line({ row, texts }) {
    const cells = texts.map((text, at) =>
      element("td", { className: classOf(columns[at]) + (text.length > 48 ? " long" : "") }, text));
    const copying = canCopy && element("td", { className: "copying" }, config(row)[1] && copyButtons(...config(row)));
    const made = element("tr", { className: marked?.(row) ? "marked" : "" }, cells, copying);
    const action = open?.(row);
    if (action) makeLink(made, action);
    return made;
  }

  function fill() {
    const terms = queryOf(state.filter, names), by = ids.indexOf(state.sort), sign = state.order === "down" ? -1 : 1;
    const found = entries.filter((entry) => !terms.length || isFound(entry, terms));
    heads.forEach((head, at) => (head.ariaSort = at !== by ? null : sign > 0 ? "ascending" : "descending"));
    if (by >= 0) {
      found.sort(({ values: { [by]: one } }, { values: { [by]: other } }) =>
        one == null || other == null ? (one == null) - (other == null) : sign * compare(one, other));
    }
    body.replaceChildren(...found.slice(0, state.rows).map(line));
    more.hidden = found.length <= state.rows;
    const count = !found.length ? "No row matches." : `${whole(Math.min(state.rows, found.length))} of ${counted(found.length, "row")}.`;
    const caveat = terms.length && sample ? ` Only a sample was searched: ${whole(rows.length)} of ${sample}.` : "";
    status.textContent = !terms.length && more.hidden ? "" : count + caveat;
  }

  restore();
  const head = element("tr", {}, heads, canCopy && element("th", { className: "copying" }, "copy as"));
  const table = element("table", { className: canCopy ? "copies" : "" }, element("thead", {}, head), body);
  const made = card(title, { wide: true, control: filter }, about?.some(Boolean) && note(...about), before,
    element("div", { className: "scroll" }, table), element("div", { className: "more" }, more, status));
  return Object.assign(made, { restore });
}

// A click opens the row, unless it selects text. So it waits for a second click, which would select a word.
function makeLink(line, action) {
  const isSelected = () => !getSelection().isCollapsed && getSelection().containsNode(line, true);
  let waiting;
  line.classList.add("link");
  line.tabIndex = 0;
  line.onkeydown = (event) => void (event.key === "Enter" && event.target === line && action());
  line.onmousedown = () => clearTimeout(waiting);
  line.onclick = (event) => {
    if (event.detail > 1 || event.target.closest(".copying") || isSelected()) return;
    waiting = setTimeout(() => line.isConnected && action(), DOUBLE_CLICK_MS);
  };
}

const zipped = (names, cells) => names.map((name, at) => [name, cells[at]]);

function cellColumns(names, cellsOf, keep = names.keys()) {
  return [...keep].map((at) => ({ name: names[at], value: (row) => cellsOf(row)?.[at], code: true }));
}
