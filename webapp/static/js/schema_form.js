// The moving parts of a form generated from a schema: tagged unions, lists, and dependent defaults.
import { DEADLINE_MS } from "./dom.js";

function showVariant(choice, tag) {
  const variants = [...choice.querySelectorAll(":scope > fieldset")];
  const before = variants.find((variant) => !variant.disabled);
  const after = variants.find((variant) => variant.dataset.tags.split(" ").includes(tag));
  for (const variant of variants) variant.hidden = variant.disabled = variant !== after;
  // What variants share, such as a reward's name and weight, survives the switch.
  for (const field of before?.querySelectorAll("input") ?? []) {
    const twin = after.elements.namedItem(field.name);
    if (twin && field.value && !field.closest(".nested")) twin.value = field.value;
  }
}

function addItem(list) {
  const template = list.querySelector(":scope > template");
  const index = list.dataset.nextIndex++;
  // By the list's own name, since an item may hold a list with placeholders of its own.
  const name = list.dataset.repeated;
  template.insertAdjacentHTML("beforebegin", template.innerHTML.replaceAll(`${name}.__index__`, `${name}.${index}`));
  template.previousElementSibling.querySelector("select, input, textarea").focus();
}

function removeItem(item) {
  item.closest("[data-repeated]").querySelector(":scope > div > [data-add]").focus();
  item.remove();
}

let latestRequest = 0;

/** Asks the server what each blank field now stands for. */
async function showDefaults(form) {
  if (!form.dataset.defaults) return;
  const request = ++latestRequest;
  const defaults = await fetch(form.dataset.defaults, { method: "POST", body: new FormData(form), signal: AbortSignal.timeout(DEADLINE_MS) })
    .then((response) => response.json())
    .catch(() => ({}));
  if (request !== latestRequest || !Object.keys(defaults).length) return;
  for (const field of form.querySelectorAll("input:enabled:not([aria-required]), select:enabled")) {
    if (field.value || !field.name.startsWith("config.") || field.closest(".switch:has(:not(:checked)) ~ *")) continue;
    const option = field.querySelector("[data-default]");
    if (option && field.name in defaults) option.textContent = `Default (${defaults[field.name]})`;
    else if (!option) field.placeholder = defaults[field.name] ?? "";
  }
}

for (const form of document.querySelectorAll("[data-schema-form]")) {
  form.addEventListener("change", ({ target }) => {
    const choice = target.closest("[data-choice]");
    if (choice?.dataset.choice === target.name) showVariant(choice, target.value);
    showDefaults(form);
  });
  form.addEventListener("click", ({ target }) => {
    if (target.matches("[data-add]")) addItem(target.closest("[data-repeated]"));
    if (target.matches("[data-remove]")) removeItem(target.closest("[data-item]"));
  });
  showDefaults(form);
}
