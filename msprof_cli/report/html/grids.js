// Tables and trees, from the data that grids.py prepares.

const FIRST_ROWS = 15;
const FIRST_TREE_ROWS = 60;
const MORE_ROWS = 200;
const MISSING = "-";
// From the roomiest to the one that always fits.
const LAYOUTS = ["", "tight", "stacked"];

function textCell(column, row) {
  const [text, whole] = [column.texts[row], column.wholes?.[row] || column.texts[row]];
  // In a path, the last name matters most.
  const cut = column.keepEnd ? text.lastIndexOf("/") + 1 : 0;
  const module = column.keepEnd && moduleNamedIn(text);
  if (cut || module) {
    const name = module ? linkTo(module, text.slice(cut), "name") : element("span", { className: "name" }, text.slice(cut));
    return element("td", { className: cut ? "text long" : "text" }, element("span", { className: "folder" }, text.slice(0, cut)), name);
  }
  const isAmbiguous = column.wholes?.some((other, n) => column.texts[n] === text && (other || text) !== whole);
  const short = isAmbiguous ? abridged(whole, column.wholes) : abridged(text, column.texts);
  return element("td", { className: short.length > 32 ? "text long" : "text" }, ...nameParts(short, whole));
}

function numberCell(column, row) {
  const [text, value] = [column.texts[row], column.numbers[row]];
  const tone = column.signed && value ? (value > 0 ? "bad" : "good") : "";
  if (!column.bar) return element("td", { className: `number ${tone}` }, text);
  column.largest ??= Math.max(...column.numbers.map(Math.abs)) || 1;
  const bar = element("div");
  bar.style.width = `${(100 * Math.abs(value)) / column.largest}%`;
  return element("td", { className: `bar ${tone}`, title: text }, bar);
}

const cells = (data, row) =>
  data.columns.map((column) => {
    const cell = (column.numbers ? numberCell : textCell)(column, row);
    cell.dataset.label = column.label;
    return cell;
  });
const heading = (column, content) =>
  element("th", { className: column.bar ? "bar" : column.numbers ? "number" : "", title: column.meaning }, content);
const rowText = (data, row) => data.columns.map(({ texts, wholes }) => `${texts[row]} ${wholes?.[row] ?? ""}`).join(" ").toLowerCase();

/** Some rows of a table, as a table to show inside another. */
function nested({ columns }, rows) {
  const picked = (values) => values && rows.map((row) => values[row]);
  const some = ({ texts, numbers, wholes }) => ({ texts: picked(texts), numbers: picked(numbers), wholes: picked(wholes) });
  return { count: rows.length, columns: columns.map((column) => ({ ...column, ...some(column) })), nested: true };
}

function meanings({ columns, details }) {
  const explained = new Map([...columns, ...(details?.columns ?? [])].map(({ label, meaning }) => [label, meaning]));
  const entries = [...explained].filter(([, meaning]) => meaning);
  const list = entries.map(([label, meaning]) => element("li", {}, element("b", {}, label), `: ${meaning}`));
  if (!list.length) return [];
  return [element("details", {}, element("summary", {}, "What the columns mean"), element("ul", {}, ...list))];
}

/** A table with search and sorting. Its rows may form a tree, and may open to details. */
class Grid {
  /** `key` is the name of its search in the page's address. */
  constructor(host, data, key) {
    Object.assign(this, { data, key });
    this.query = "";
    this.shown = data.depths || data.whole ? MORE_ROWS : FIRST_ROWS;
    this.buildTree();
    this.headings = data.columns.map((column) => this.sortingHeading(column));
    this.body = element("tbody");
    this.more = element("button", { className: "more", onclick: () => this.draw(this.shown + MORE_ROWS) });
    if (data.details || (data.count > FIRST_ROWS && !data.nested)) host.append(this.searchBox());
    this.table = element("table", {}, element("thead", {}, element("tr", {}, ...this.headings)), this.body);
    this.frame = element("div", { className: "scroll" }, this.table);
    host.append(this.frame, this.more);
    if (!data.nested) host.append(element("div", { className: "tools" }, ...exportButtons(this), ...meanings(data)));
    this.draw();
    // Fitting changes the height, which must not happen while the browser reports sizes.
    const refit = () => this.frame.clientWidth !== this.width && requestAnimationFrame(() => this.fit());
    new ResizeObserver(refit).observe(this.frame);
  }

  /** No number is ever cut off or pushed out of sight: bars go first, and then each row becomes a card. */
  fit() {
    this.width = this.frame.clientWidth;
    for (const layout of LAYOUTS) {
      this.table.className = layout;
      if (this.frame.scrollWidth <= this.frame.clientWidth) break;
    }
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
    this.box = element("input", { type: "search", placeholder: "Search", ariaLabel: "Search this table" });
    this.box.oninput = () => {
      this.find(this.box.value);
      remember(this.key, this.box.value);
    };
    return this.box;
  }

  find(text) {
    if (!this.box || text.trim().toLowerCase() === this.query) return;
    this.box.value = text;
    this.query = text.trim().toLowerCase();
    for (const node of this.nodes) this.search(node);
    this.draw();
  }

  /** Brings a row into view, open to its details. */
  reveal(row) {
    const node = this.nodes[row];
    if (!node.matches) this.find("");
    for (let above = node; above; above = above.parent) above.folded = false;
    node.open = true;
    this.draw(Math.max(this.shown, this.visible(this.root).indexOf(node) + FIRST_ROWS));
    node.element.classList.add("target");
    node.element.tabIndex = 0;
    node.element.focus({ preventScroll: true });
    node.element.scrollIntoView({ block: "center" });
  }

  sortingHeading(column) {
    const made = heading(column, column.label ? element("button", {}, column.label) : "");
    made.onclick = () => {
      const descending = made.ariaSort ? made.ariaSort === "ascending" : Boolean(column.numbers);
      for (const other of this.headings) other.removeAttribute("aria-sort");
      made.setAttribute("aria-sort", descending ? "descending" : "ascending");
      this.sort(column, descending ? -1 : 1);
    };
    return made;
  }

  /** Siblings are sorted among themselves, with missing values last. */
  sort({ numbers, texts }, sign) {
    const collator = new Intl.Collator(undefined, { numeric: true });
    const isMissing = (row) => texts[row] === MISSING || texts[row] === "";
    const order = (a, b) => (numbers ? numbers[a] - numbers[b] : collator.compare(texts[a], texts[b]));
    const compare = (a, b) => isMissing(a) - isMissing(b) || sign * order(a, b);
    for (const node of [this.root, ...this.nodes]) node.children.sort((a, b) => compare(a.row, b.row));
    this.draw();
  }

  /** A row that matches only in its details opens to those. In a tree, `a/b` finds b under a. */
  search(node) {
    const name = this.data.columns[0].texts[node.row].toLowerCase();
    node.path = node.parent.path === undefined ? name : `${node.parent.path}/${name}`;
    const place = node.path.lastIndexOf(this.query);
    const endsInName = place >= 0 && place + this.query.length > node.path.length - name.length;
    const own = endsInName || rowText(this.data, node.row).includes(this.query);
    node.spread = false;
    node.detailTexts ??= node.details.map((row) => rowText(this.data.details, row));
    node.found = own ? [] : node.details.filter((_, place) => node.detailTexts[place].includes(this.query));
    node.open = node.found.length > 0 || this.nodes.length === 1;
    node.matches = own || node.found.length > 0;
  }

  /** A search shows what matches, in a row or its details, under its ancestors. A row can be spread to show the rest. */
  visible(parent) {
    return parent.children.flatMap((node) => {
      const below = node.folded && !this.query ? [] : this.visible(node);
      return !this.query || below.length || node.matches || parent.spread ? [node, ...below] : [];
    });
  }

  draw(shown = this.shown) {
    this.shown = shown;
    const nodes = this.visible(this.root);
    this.body.replaceChildren(...nodes.slice(0, shown).map((node) => this.line(node)));
    if (!nodes.length) this.body.append(this.wideLine("empty", "Nothing matches."));
    this.fit();
    this.more.hidden = nodes.length <= shown;
    this.more.textContent = `Show more (${(nodes.length - shown).toLocaleString("en")} left)`;
  }

  line(node) {
    const role = !this.query ? "" : node.matches ? "hit" : "context";
    const line = element("tr", { className: `row ${role}` }, ...cells(this.data, node.row));
    node.element = line;
    if (this.data.depths) {
      line.firstChild.prepend(this.caret(node));
      line.firstChild.classList.add("branch");
      line.style.setProperty("--depth", node.depth);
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
    const toggle = () => {
      show(!node.open);
      if (this.data.knownAs) remember(PLACE, node.open ? this.data.knownAs[node.row][0] : "");
    };
    line.tabIndex = 0;
    // Selecting a name to copy it is not a click on its row.
    line.onclick = () => {
      if (getSelection().isCollapsed || !line.contains(getSelection().anchorNode)) toggle();
    };
    line.onkeydown = (event) => {
      if (event.target !== line || !["Enter", " "].includes(event.key)) return;
      event.preventDefault();
      toggle();
    };
    show(Boolean(node.open));
    const both = document.createDocumentFragment();
    both.append(line, details);
    return both;
  }

  caret(node) {
    if (!node.children.length) return element("span", { className: "caret" });
    const isFolded = this.query ? !node.spread : node.folded;
    const toggle = (event) => {
      event.stopPropagation();
      if (this.query) node.spread = !node.spread;
      else node.folded = !node.folded;
      this.draw();
      node.element.querySelector(".caret").focus();
    };
    const ariaLabel = isFolded ? "Unfold" : "Fold";
    return element("button", { className: "caret", ariaLabel, onclick: toggle }, isFolded ? "▸" : "▾");
  }

  wideLine(className, ...content) {
    return element("tr", { className }, element("td", { colSpan: this.data.columns.length }, ...content));
  }
}
