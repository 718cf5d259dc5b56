// Tables and trees, from the data that grids.py prepares.

const FIRST_ROWS = 15;
const FIRST_TREE_ROWS = 60;
const MORE_ROWS = 200;
const LONG_TEXT = 48;

function cell(column, row, longText) {
  const text = column.texts[row];
  if (!column.numbers) {
    // In a path, the last name matters most.
    const cut = column.keepEnd ? text.lastIndexOf("/") + 1 : 0;
    const folder = cut ? [element("span", { className: "folder" }, text.slice(0, cut))] : [];
    const name = element("span", { className: "name" }, text.slice(cut));
    // A long name takes one line until it is clicked.
    const long = text.length > longText ? { className: "long", title: text, tabIndex: -1 } : {};
    return element("td", long, ...folder, name);
  }
  const value = column.numbers[row];
  const tone = column.signed && value ? (value > 0 ? "bad" : "good") : "";
  if (!column.bar) return element("td", { className: `number ${tone}` }, text);
  column.largest ??= Math.max(...column.numbers.map(Math.abs)) || 1;
  const bar = element("div");
  bar.style.width = `${(100 * Math.abs(value)) / column.largest}%`;
  return element("td", { className: `bar ${tone}`, title: text }, bar);
}

const cells = (data, row) => data.columns.map((column) => cell(column, row, data.nested ? 0 : LONG_TEXT));
const heading = (column, content) => element("th", { className: column.bar ? "bar" : column.numbers ? "number" : "" }, content);
const rowText = (data, row) => data.columns.map((column) => column.texts[row]).join(" ").toLowerCase();

/** Some rows of a table, as a table to show inside another. */
function nested({ columns }, rows) {
  const picked = (values) => values && rows.map((row) => values[row]);
  const some = columns.map((column) => ({ ...column, texts: picked(column.texts), numbers: picked(column.numbers) }));
  return { count: rows.length, columns: some, nested: true };
}

/** A table with search and sorting. Its rows may form a tree, and may open to details. */
class Grid {
  constructor(host, data) {
    this.data = data;
    this.query = "";
    this.shown = data.depths || data.whole ? MORE_ROWS : FIRST_ROWS;
    this.buildTree();
    this.headings = data.columns.map((column) => this.sortingHeading(column));
    this.body = element("tbody");
    this.more = element("button", { className: "more", onclick: () => this.draw(this.shown + MORE_ROWS) });
    if (data.details || (data.count > FIRST_ROWS && !data.nested)) host.append(this.searchBox());
    const table = element("table", {}, element("thead", {}, element("tr", {}, ...this.headings)), this.body);
    host.append(element("div", { className: "scroll" }, table), this.more);
    this.draw();
  }

  buildTree() {
    const { count, depths, details } = this.data;
    this.nodes = Array.from({ length: count }, (_, row) => ({ row, depth: depths?.[row] ?? 0, details: [] }));
    this.root = { children: [] };
    linkTree(this.root, this.nodes);
    details?.owners.forEach((owner, row) => this.nodes[owner].details.push(row));
    if (count === 1) this.nodes[0].open = true;
    // Start with as many levels as fit.
    const firstHidden = this.nodes.map((node) => node.depth).sort((a, b) => a - b)[FIRST_TREE_ROWS] ?? Infinity;
    for (const node of this.nodes) node.folded = node.depth >= Math.max(firstHidden - 1, 1);
  }

  searchBox() {
    const box = element("input", { type: "search", placeholder: "Search", ariaLabel: "Search this table" });
    box.oninput = () => {
      this.query = box.value.trim().toLowerCase();
      for (const node of this.nodes) this.search(node);
      this.draw();
    };
    return box;
  }

  sortingHeading(column) {
    const made = heading(column, element("button", {}, column.label));
    made.onclick = () => {
      const descending = made.ariaSort ? made.ariaSort === "ascending" : Boolean(column.numbers);
      for (const other of this.headings) other.removeAttribute("aria-sort");
      made.setAttribute("aria-sort", descending ? "descending" : "ascending");
      this.sort(column, descending ? -1 : 1);
    };
    return made;
  }

  /** Siblings are sorted among themselves, with missing numbers last. */
  sort({ numbers, texts }, sign) {
    const collator = new Intl.Collator(undefined, { numeric: true });
    const compare = numbers
      ? (a, b) => (numbers[a] === null) - (numbers[b] === null) || sign * (numbers[a] - numbers[b])
      : (a, b) => sign * collator.compare(texts[a], texts[b]);
    for (const node of [this.root, ...this.nodes]) node.children.sort((a, b) => compare(a.row, b.row));
    this.draw();
  }

  /** A row that matches only in its details opens to those. */
  search(node) {
    const own = rowText(this.data, node.row).includes(this.query);
    node.detailTexts ??= node.details.map((row) => rowText(this.data.details, row));
    node.found = own ? [] : node.details.filter((_, place) => node.detailTexts[place].includes(this.query));
    node.open = node.found.length > 0 || this.nodes.length === 1;
    node.matches = own || node.found.length > 0;
  }

  /** A search shows what matches, in a row or its details, under its ancestors. */
  visible(parent) {
    return parent.children.flatMap((node) => {
      const below = node.folded && !this.query ? [] : this.visible(node);
      return !this.query || below.length || node.matches ? [node, ...below] : [];
    });
  }

  draw(shown = this.shown) {
    this.shown = shown;
    const nodes = this.visible(this.root);
    this.body.replaceChildren(...nodes.slice(0, shown).map((node) => this.line(node)));
    if (!nodes.length) this.body.append(this.wideLine("empty", "Nothing matches."));
    this.more.hidden = nodes.length <= shown;
    this.more.textContent = `Show more (${(nodes.length - shown).toLocaleString("en")} left)`;
  }

  line(node) {
    const line = element("tr", { className: "row" }, ...cells(this.data, node.row));
    if (this.data.depths) {
      line.firstChild.prepend(this.caret(node));
      line.firstChild.style.paddingLeft = `${4 + 14 * node.depth}px`;
    }
    if (!node.details.length) return line;
    const details = this.wideLine("details");
    const show = (open) => {
      node.open = open;
      line.setAttribute("aria-expanded", open);
      details.hidden = !open;
      details.firstChild.replaceChildren();
      if (open) new Grid(details.firstChild, nested(this.data.details, node.found?.length ? node.found : node.details));
    };
    line.tabIndex = 0;
    line.onclick = () => show(!node.open);
    line.onkeydown = (event) => event.key === "Enter" && event.target === line && show(!node.open);
    show(Boolean(node.open));
    const both = document.createDocumentFragment();
    both.append(line, details);
    return both;
  }

  caret(node) {
    if (!node.children.length || this.query) return element("span", { className: "caret" });
    const toggle = (event) => {
      event.stopPropagation();
      node.folded = !node.folded;
      this.draw();
    };
    const ariaLabel = node.folded ? "Unfold" : "Fold";
    return element("button", { className: "caret", ariaLabel, onclick: toggle }, node.folded ? "▸" : "▾");
  }

  wideLine(className, ...content) {
    return element("tr", { className }, element("td", { colSpan: this.data.columns.length }, ...content));
  }
}
