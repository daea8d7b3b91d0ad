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
