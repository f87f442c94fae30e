// The view's state lives in the address, so that Back, a reload and a link all restore it.

const address = () => new URLSearchParams(location.hash.slice(1));

// The end of the address after these changes. An empty value takes its name out.
function changed(changes, state = address()) {
  for (const [name, value] of Object.entries(changes)) {
    if (value == null || value === "") state.delete(name);
    else state.set(name, value);
  }
  return `#${state}`;
}

// For a change within a view, such as a filter, which Back should not have to undo letter by letter.
function remember(changes) {
  try {
    history.replaceState(null, "", changed(changes));
  } catch {
    // Safari refuses more than 100 in half a minute. The view has changed all the same.
  }
}
