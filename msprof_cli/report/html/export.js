// A whole table as text, to copy or to save: every row, whole names, and numbers as they are.

const EXPORTED_UNITS = { ns: " (ns)", bytes: " (bytes)", percent: " (fraction)" };

/** A spreadsheet would run a name that starts like a formula. */
const asText = (text) => (/^\s*[=+\-@]/.test(text) ? `'${text}` : text);

function exportedRows({ columns, count }) {
  const kept = columns.filter((column) => !column.bar);
  const cell = ({ numbers, texts, wholes }, row) => {
    if (numbers) return String(numbers[row] ?? "");
    return texts[row] === MISSING ? "" : asText(wholes?.[row] || texts[row]);
  };
  const headings = kept.map(({ label, unit, numbers }) => asText(label) + ((numbers && EXPORTED_UNITS[unit]) || ""));
  return [headings, ...Array.from({ length: count }, (_, row) => kept.map((column) => cell(column, row)))];
}

/** By what they hold. The rows of a tree with details have their whole paths, and so have those details. */
function exportedTables({ data, nodes }) {
  const rows = exportedRows(data);
  if (!data.details) return { table: rows };
  const path = ({ row, parent }) => (parent.parent ? `${path(parent)}/` : "") + data.columns[0].texts[row];
  for (const node of nodes) rows[node.row + 1][0] = asText(path(node));
  const owners = [0, ...data.details.owners.map((owner) => owner + 1)];
  return { modules: rows, kernels: exportedRows(data.details).map((cells, n) => [rows[owners[n]][0], ...cells]) };
}

function delimited(rows, separator) {
  const quoted = (cell) => (cell.includes(separator) || cell.includes('"') ? `"${cell.replaceAll('"', '""')}"` : cell);
  return rows.map((cells) => `${cells.map(quoted).join(separator)}\n`).join("");
}

/** The clipboard's own interface is closed to a notebook's frame and to pages served without TLS. */
function copyText(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  return document.execCommand("copy");
}

function saveText(text, download) {
  // The mark at the start tells Excel that the file is UTF-8.
  const href = URL.createObjectURL(new Blob(["\ufeff", text], { type: "text/csv" }));
  element("a", { href, download }).click();
}

function exportButtons(grid) {
  return (grid.data.details ? ["modules", "kernels"] : ["table"]).flatMap((what) => {
    const rows = () => exportedTables(grid)[what];
    const copy = element("button", {}, `Copy ${what}`);
    copy.onclick = () => (copy.textContent = copyText(delimited(rows(), "\t")) ? "Copied" : "Not copied");
    copy.onblur = () => (copy.textContent = `Copy ${what}`);
    const onclick = () => saveText(delimited(rows(), ","), `${what}.csv`);
    return [copy, element("button", { onclick }, `Save ${what}`)];
  });
}
