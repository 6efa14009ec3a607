// Keeps the ticks of any list, which may be replaced while it is shown, and hands them to the bar's buttons.

function keepTicks(form) {
  const kind = form.getAttribute("data-ticks"); // Inputs named "dataset" hide that property.
  const ticked = new Set();
  const boxes = () => [...document.querySelectorAll(`input[form="${form.id}"]`)];
  const all = () => document.querySelector(`[data-tick-all="${form.id}"]`);
  // Oldest first, which makes it the baseline of a comparison.
  const query = () => [...ticked].sort((a, b) => a - b).map((id) => [kind, id]);

  function show() {
    const shown = boxes();
    for (const id of ticked) if (!shown.some((box) => box.value === id)) ticked.delete(id);
    for (const box of shown) box.checked = ticked.has(box.value);
    if (all()) Object.assign(all(), { checked: ticked.size > 0 && ticked.size === shown.length, indeterminate: ticked.size % shown.length > 0 });
    for (const button of form.querySelectorAll("button")) {
      button.disabled = button.dataset.most ? ticked.size > button.dataset.most : !ticked.size;
    }
    const counted = ticked.size ? `${ticked.size} ${kind}${ticked.size > 1 ? "s" : ""}` : "";
    const [compare, count] = [form.querySelector("[data-most]"), form.querySelector("[data-count]")];
    // Only a change is written, since each one calls this again.
    const [label, text] = compare ? [compare, `Compare ${counted}`.trim()] : [count, counted];
    if (label.textContent !== text) label.textContent = text;
  }

  document.addEventListener("change", ({ target }) => {
    const changed = target === all() ? boxes() : target.form === form ? [target] : [];
    for (const box of changed) ticked[target.checked ? "add" : "delete"](box.value);
    if (changed.length) show();
  });
  const address = (path, returns) => `${path}?${new URLSearchParams([...query(), ...(returns ? [["next", location.pathname + location.search]] : [])])}`;
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    const { submitter } = event;
    location.assign(address(submitter.getAttribute("formaction") ?? form.getAttribute("action"), !("plain" in submitter.dataset)));
  });
  document.getElementById(`archive-${kind}`)?.addEventListener("submit", ({ target }) => {
    target.action = address(form.getAttribute("action"), true);
  });
  new MutationObserver(show).observe(document.getElementById("content"), { childList: true, subtree: true });
  addEventListener("pageshow", () => setTimeout(show));
}

document.querySelectorAll("[data-ticks]").forEach(keepTicks);

// A list's address is its saved view, so fields that were left empty stay out of it.
document.querySelector("[data-omits-empty]")?.addEventListener("formdata", ({ formData }) => {
  const filled = [...formData].filter(([, value]) => value);
  for (const name of new Set(formData.keys())) formData.delete(name);
  for (const [name, value] of filled) formData.append(name, value);
});
