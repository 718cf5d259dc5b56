// Draws the page's tables and charts from their embedded data. Names only ever become text nodes.
// page.py joins the scripts into one module, with this one last.

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Gives `nodes`, which are in pre-order and have a `depth`, their `parent` and `children`. */
function linkTree(root, nodes) {
  let last = root;
  for (const node of nodes) {
    while (last !== root && last.depth >= node.depth) last = last.parent;
    Object.assign(node, { parent: last, children: [] });
    last.children.push(node);
    last = node;
  }
}

/** Narrow sections that follow one another share two columns, each going to the shorter. */
function pairUp() {
  for (const first of document.querySelectorAll(":not(.narrow) + .narrow:has(+ .narrow)")) {
    const columns = [element("div"), element("div")];
    const both = element("div", { className: "columns" }, ...columns);
    first.before(both);
    both.classList.add("measured");
    const heights = [0, 0];
    while (both.nextElementSibling?.matches(".narrow")) {
      const section = both.nextElementSibling;
      const side = Number(heights[1] < heights[0]);
      // In one column, they fall back into their own order.
      section.style.order = both.querySelectorAll("section").length;
      columns[side].append(section);
      heights[side] += section.offsetHeight;
    }
    both.classList.remove("measured");
  }
}

const widgets = (kind) =>
  [...document.querySelectorAll(`section.${kind}`)].map((section) => ({
    host: section.querySelector(".widget"),
    data: JSON.parse(section.querySelector("script").textContent),
  }));

const tables = widgets("grid");
for (const tree of tables) {
  tree.data.knownAs?.forEach((names, row) => names.forEach((name) => modules.set(name, { tree, row })));
}
const grids = tables.map((table, n) => (table.grid = new Grid(table.host, table.data, `search${n + 1}`)));
const charts = widgets("chart").map(({ host, data }) => new CHARTS[data.kind](host, data));
document.querySelectorAll("h1, h1 small, h2, dd, li > b, li > p:not(.advice), main > p").forEach(linkNames);
pairUp();
for (const widget of [...grids, ...charts]) widget.fit();
followAddress(grids);
addEventListener("popstate", () => followAddress(grids));
document.body.dataset.drawn = "true";
