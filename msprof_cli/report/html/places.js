// Links from a module's name to its kernels, and the page's address, which keeps the place and the searches.

const PLACE = "module";
/** For each name by which the page calls a module: its tree, and its row there. */
const modules = new Map();

const address = () => new URLSearchParams(location.hash.slice(1));

function addressWith(key, value) {
  const parts = address();
  if (value) parts.set(key, value);
  else parts.delete(key);
  return `#${parts}`;
}

function remember(key, value, how = "replaceState") {
  // A notebook's frame has no address of its own.
  if (location.protocol !== "about:") history[how](null, "", addressWith(key, value));
}

function reveal(name) {
  const place = modules.get(name);
  place?.tree.grid.reveal(place.row);
}

function goTo(name) {
  remember(PLACE, name, "pushState");
  reveal(name);
}

function linkTo(name, text, className = "") {
  const link = element("a", { href: `#${new URLSearchParams({ [PLACE]: name })}`, className }, text);
  link.onclick = (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    goTo(name);
  };
  return link;
}

/** The module that a label stands for. It may go on with a remark, as in `MLP, compute only` or `MLP (fewer calls)`. */
function moduleNamedIn(label) {
  return [label, label.replace(/, [^,]*$/, ""), label.replace(/ \([^()]*\)$/, "")].find((name) => modules.has(name));
}

/** Makes a link of each module's name in a piece of prose. A name that could be an ordinary word is left alone. */
function linkNames(prose) {
  const text = prose.textContent;
  const names = [...modules.keys()].filter((name) => /[^a-z ]/.test(name) && text.includes(name));
  if (!names.length) return;
  const escaped = names.sort((a, b) => b.length - a.length).map((name) => name.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  const pattern = new RegExp(`(?<![\\w/.:])(${escaped.join("|")})(?![\\w/])`);
  for (const node of [...prose.childNodes].filter(({ nodeType }) => nodeType === Node.TEXT_NODE)) {
    node.replaceWith(...node.data.split(pattern).map((part, n) => (n % 2 ? linkTo(part, part) : part)));
  }
}

function followAddress(grids) {
  for (const grid of grids) grid.find(address().get(grid.key) ?? "");
  reveal(address().get(PLACE));
}
