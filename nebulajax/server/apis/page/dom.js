// Builds elements. A string becomes a text node, so nothing that a model writes can become markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  for (const child of children) made.append(child);
  return made;
}

export const percent = (share) => `${Math.round(100 * share)}%`;
