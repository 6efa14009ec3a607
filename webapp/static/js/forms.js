// Guards every form that posts. Leaving typed work asks first, and a double click sends once.
//   data-confirm="Question?"  on a form or a button: asks before sending.
//   data-unsaved              on a form: what the server filled in is not stored anywhere. A form with errors needs none.
//   data-unguarded            on a form, or around fields: not worth asking about.
//   data-once                 on a form: its main button stays disabled until the answer comes.
import { DEADLINE_MS, element } from "./dom.js";

const TEXT_FIELDS = "textarea, input:not([type=hidden], [type=checkbox], [type=radio], [type=submit], [hidden])";
const UNSENT = "What you typed elsewhere on this page is not saved. Go on without it?";
const baselines = new WeakMap();
let sent = new WeakMap();
let checked = null;

// Forms are asked by attribute throughout, since a field named `dataset` or `method` hides that property.
const posts = (form) => form?.matches("form[method=post i]");
const isGuarded = (form) => posts(form) && !form.matches("[data-live], [data-unguarded], :has([type=password])") && form.querySelector(TEXT_FIELDS);
const isRefused = (form) => form.matches("[data-unsaved], :has(.problems, .banner[role=alert])");

function contents(form) {
  const fields = [...form.querySelectorAll(":is(input, select, textarea)[name]:enabled:not([type=hidden])")];
  const kept = fields.filter((field) => !field.closest("[data-unguarded]"));
  return JSON.stringify(kept.map(({ name, value, checked }) => [name, value, checked]));
}

function isUnsaved(form) {
  if (!isGuarded(form)) return false;
  return baselines.has(form) ? baselines.get(form) !== contents(form) : isRefused(form);
}

/** For a script that has stored a form's contents, or that takes them along to the next page. */
export function markSaved(form) {
  baselines.set(form, contents(form));
}

// The baseline is taken at the first touch, so it covers forms that come later and what scripts fill in.
for (const type of ["focusin", "pointerdown", "input", "change"]) {
  document.addEventListener(type, ({ target }) => {
    const form = target.closest?.("form");
    if (!form || baselines.has(form) || target.closest("[data-unguarded]")) return;
    baselines.set(form, isRefused(form) || ["input", "change"].includes(type) ? null : contents(form));
  }, { capture: true });
}

addEventListener("beforeunload", (event) => {
  if ([...document.forms].some(isUnsaved)) event.preventDefault();
});

document.addEventListener("submit", (event) => {
  const question = event.submitter?.dataset.confirm ?? event.target.getAttribute("data-confirm");
  if (question && checked !== event.target && !confirm(question)) event.preventDefault();
});

/** A long form is held back while sending it would only lead to the sign-in page or a browser's error. */
async function sendIfSignedIn(form, submitter) {
  const answer = await fetch("/account/", { method: "HEAD", redirect: "manual", signal: AbortSignal.timeout(DEADLINE_MS) }).catch(() => null);
  sent.delete(form);
  form.querySelector("[data-held-back]")?.remove();
  if (answer && answer.type !== "opaqueredirect" && answer.status < 500) {
    checked = form;
    form.requestSubmit(submitter);
    checked = null;
    return;
  }
  const advice = answer?.type === "opaqueredirect"
    ? ["You are signed out. ", element("a", { href: "/sign-in/", target: "_blank" }, "Sign in in a new tab"), ", then send this again."]
    : ["Coppice does not answer. Keep this page open, and send it again once Coppice is up."];
  const banner = element("p", { className: "banner error", role: "alert" }, "Nothing was sent. ", ...advice);
  banner.dataset.heldBack = "";
  form.prepend(banner);
  banner.scrollIntoView({ block: "nearest" });
}

// On the window, so that it comes after every script that sends a form by itself.
addEventListener("submit", (event) => {
  const { target: form, submitter } = event;
  if (event.defaultPrevented || !posts(form)) return;
  // Signing in again, in any tab, replaces the token.
  const token = document.cookie.match(/(?:^|; )csrftoken=(\w+)/)?.[1];
  if (token && form.elements.csrfmiddlewaretoken) form.elements.csrfmiddlewaretoken.value = token;
  const request = JSON.stringify([submitter?.formAction, ...new FormData(form, submitter)]);
  const last = sent.get(form);
  if (last?.request === request && event.timeStamp - last.at < DEADLINE_MS) return event.preventDefault();
  const others = [...document.forms].filter((other) => other !== form && isUnsaved(other));
  if (others.length && checked !== form && !confirm(UNSENT)) return event.preventDefault();
  sent.set(form, { request, at: event.timeStamp });
  if (checked !== form && isUnsaved(form) && form.matches("[data-schema-form], :has(textarea)")) {
    event.preventDefault();
    return sendIfSignedIn(form, submitter);
  }
  [form, ...others].forEach(markSaved);
  // Later, since a disabled button's own name and value are not sent.
  if (form.matches("[data-once]")) setTimeout(() => form.querySelector("button.primary")?.toggleAttribute("disabled", true));
});

// The back button can restore a page whose form was sent.
addEventListener("pageshow", () => {
  sent = new WeakMap();
  for (const button of document.querySelectorAll("[data-once] button.primary")) button.disabled = false;
});

// A page that shows a secret answers a POST. A reload should not send that again.
const address = document.querySelector("[data-reload-at]")?.dataset.reloadAt;
if (address) history.replaceState(null, "", address);
