// The reward bench: tries the form without leaving the page, and steps through tasks.
import { element, setText } from "./dom.js";

const MAX_MISSES = 20;
const form = document.getElementById("bench");
const tryButton = document.getElementById("try");
const picker = form.querySelector(".task-picker");
const panel = () => document.getElementById("trial");
const contents = () => String(new URLSearchParams(new FormData(form)));
let misses = 0;
let tried;
let triesAgain = false;

function finish() {
  tryButton.ariaDisabled = false;
  if (triesAgain) return tryButton.click();
  const outcomes = [...panel().querySelectorAll("[data-outcome]")].map((each) => each.textContent);
  setText("bench-status", ["Done", ...outcomes].join(". "));
  if (!document.activeElement.closest(".code-editor")) panel().firstElementChild?.scrollIntoView({ block: "nearest", behavior: "smooth" });
}

tryButton?.addEventListener("htmx:confirm", (event) => {
  if (tryButton.ariaDisabled === "true") {
    // Results show before a trial has ended. Were this try dropped, they would pass for those of the edited rewards.
    triesAgain = contents() !== tried;
    return event.preventDefault();
  }
  [tried, triesAgain] = [contents(), false];
  // Not `disabled`, which would take the keyboard's focus away.
  tryButton.ariaDisabled = true;
  setText("bench-status", "Trying the rewards.");
});

form.addEventListener("htmx:afterSwap", ({ target }) => {
  if (target !== panel()) return;
  misses = 0;
  if (!target.hasAttribute("hx-get")) finish();
});

form.addEventListener("fragment:failed", ({ target, detail }) => {
  if (target !== panel() || (detail.isPoll && ++misses < MAX_MISSES)) return;
  const banner = element("p", { className: "banner error" }, "Coppice did not answer. Is it up, and are you signed in?");
  target.replaceWith(element("div", { id: target.id, className: "stack" }, banner));
  finish();
});

form.addEventListener("keydown", (event) => {
  if (!tryButton || event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  tryButton.click();
});

picker?.addEventListener("click", ({ target }) => {
  if (!target.dataset.taskBy) return;
  const count = Number(picker.dataset.tasks);
  form.elements.task.value = ((parseInt(form.elements.task.value) || 0) + Number(target.dataset.taskBy) + count) % count;
  htmx.trigger(picker, "input");
});
