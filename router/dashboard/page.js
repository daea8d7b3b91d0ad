// What the parts of the page share. Strings reach the page only as text nodes, never as markup.

export const byId = (id) => document.getElementById(id);
export const count = (value) => Math.round(value).toLocaleString("en-US");
export const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Names a node, so that `fill` knows it again wherever it stands among its siblings.
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

// Like `replaceChildren`, but it edits the nodes that are there, so a selection outlasts it.
export function fill(parent, ...children) {
  const identity = (node, place) => `${node.nodeName} ${node.dataset?.key ?? place}`;
  const old = new Map([...parent.childNodes].map((node, place) => [identity(node, place), node]));
  const nodes = children.map((child, place) => {
    const wanted = typeof child === "string" ? new Text(child) : child;
    const twin = old.get(identity(wanted, place));
    old.delete(identity(wanted, place));
    return twin ? edit(twin, wanted) : wanted;
  });
  old.forEach((node) => node.remove());
  nodes.forEach((node, place) => {
    const present = parent.childNodes[place] ?? null;
    if (present !== node) parent.insertBefore(node, present);
  });
}

function edit(node, wanted) {
  if (node.isEqualNode(wanted)) return node;
  if (node instanceof Text) {
    node.data = wanted.data;
  } else {
    node.className = wanted.className;
    node.style.cssText = wanted.style.cssText;
    fill(node, ...wanted.childNodes);
  }
  return node;
}

// Fill a table's body. Cells get their column's name, which a narrow page shows beside them.
export function fillRows(body, rows) {
  const heads = body.parentNode.tHead.rows[0].cells;
  for (const row of rows) {
    for (const cell of [...row.cells].slice(1)) cell.dataset.column = heads[cell.cellIndex].textContent;
  }
  fill(body, ...rows);
}

// A bar of [className, share] parts, from the left.
export function segments(parts) {
  return parts.map(([className, share]) => {
    const part = element("i", className);
    part.style.width = percent(share, 2);
    return part;
  });
}

export function request(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  return fetch(path, { ...options, headers, cache: "no-store" });
}

// The response, or else an error in the server's own words.
export async function accepted(response) {
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `HTTP ${response.status}`);
}
