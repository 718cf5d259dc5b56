// Long names: cut where they are like their neighbours, and shown whole on request.

const LONG_NAME = 56;

function sharedStart(a, b) {
  let length = 0;
  while (length < a.length && a[length] === b[length]) length++;
  return length;
}

/** The name's start and end, and each place where it parts from one of the `others`. */
function abridged(name, others) {
  if (name.length <= LONG_NAME) return name;
  const forks = new Set(others.filter((other) => other !== name).map((other) => sharedStart(name, other)));
  const kept = [[0, 32], ...[...forks].map((fork) => [fork - 4, fork + 12]), [name.length - 14, name.length]];
  let [text, reached] = ["", 0];
  for (const [from, to] of kept.sort((a, b) => a[0] - b[0])) {
    if (to <= reached) continue;
    text += from > reached + 3 ? `…${name.slice(from, to)}` : name.slice(reached, to);
    reached = to;
  }
  return text;
}

/** A name, and if it is a short form, a button that shows the whole of it and one that copies that. */
function nameParts(short, whole) {
  const name = element("span", { className: "name" }, short);
  if (short === whole) return [name];
  const copy = element("button", { className: "action", hidden: true }, "copy");
  const toggle = element("button", { className: "action", ariaLabel: "Show the whole name" }, "more");
  toggle.onclick = (event) => {
    event.stopPropagation();
    copy.hidden = !copy.hidden;
    [name.textContent, toggle.textContent, copy.textContent] = copy.hidden ? [short, "more", ""] : [whole, "less", "copy"];
  };
  copy.onclick = (event) => {
    event.stopPropagation();
    copy.textContent = copyText(whole) ? "copied" : "not copied";
  };
  name.title = whole;
  return [name, toggle, copy];
}
