export const DEADLINE_MS = 20000;

/** Strings among the children become text, never markup. */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Leaves unchanged text alone, so that a selection survives and screen readers do not repeat it. */
export function setText(id, text) {
  const target = document.getElementById(id);
  if (target && target.textContent !== text) target.textContent = text;
}
