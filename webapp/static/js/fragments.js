// Sets htmx up. An element with `hx-get` and `hx-trigger="every …"` polls: it is replaced by the element of the same id
// in the answer, so it stops once the server leaves those attributes out. After a failure it stays, and so asks again.
// If its page no longer has it at all, as when an import has ended, the page is loaded again.
import { DEADLINE_MS } from "./dom.js";

Object.assign(htmx.config, {
  // The content security policy allows none of these four.
  allowEval: false, allowScriptTags: false, includeIndicatorStyles: false, attributesToSettle: [],
  defaultSwapStyle: "outerHTML", defaultSettleDelay: 0, disableInheritance: true, historyEnabled: false, timeout: DEADLINE_MS,
});

let isLeaving = false;
const isPoll = ({ requestConfig, target }) => requestConfig.elt === target;
const isSelected = (target) => !getSelection().isCollapsed && getSelection().containsNode(target, true);
const markup = (fragment) => [fragment.getAttribute("hx-get"), fragment.getAttribute("hx-trigger"), fragment.innerHTML].join();

/** Tells the page by `fragment:failed`, which has no counterpart in htmx for an answer that lacks the fragment. */
function fail({ detail }) {
  for (const note of detail.target.querySelectorAll("[data-unanswered]")) note.textContent = note.dataset.unanswered;
  htmx.trigger(detail.target, "fragment:failed", { isPoll: isPoll(detail) });
}

document.addEventListener("htmx:sendError", fail);
document.addEventListener("htmx:timeout", fail);

document.addEventListener("htmx:beforeRequest", (event) => {
  if (isPoll(event.detail) && (isLeaving || document.hidden || isSelected(event.detail.target))) event.preventDefault();
});

document.addEventListener("htmx:beforeSwap", (event) => {
  const { detail } = event;
  const answer = new DOMParser().parseFromString(detail.serverResponse, "text/html");
  const fresh = detail.shouldSwap && answer.getElementById(detail.target.id);
  if (!fresh) {
    event.preventDefault();
    // A refusal has no `#content`, and nor has the sign-in page, which answers 200 after a redirect.
    isLeaving = isPoll(detail) && detail.shouldSwap && Boolean(answer.getElementById("content"));
    return isLeaving ? location.replace(location.pathname + location.search) : fail(event);
  }
  for (const { id, open } of detail.target.querySelectorAll("details[id]")) answer.getElementById(id)?.toggleAttribute("open", open);
  Object.assign(detail, { serverResponse: answer.body, selectOverride: `#${fresh.id}` });
  // What has not changed is left alone, so that screen readers do not repeat it.
  if (markup(fresh) === markup(detail.target)) detail.swapOverride = "none";
});
