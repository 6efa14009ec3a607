// The token view: which colouring shows, and the facts of the token under the pointer or the keys.
import { element } from "../dom.js";
import { inUnit, number } from "../format.js";

const LEAP = 20;
const box = document.getElementById("tokens");

const spelled = (text) => element("code", {}, JSON.stringify(text));
const facts = (rows) => element("dl", { className: "facts" }, ...rows.map(([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value))));
const likelihood = (logprob) => `${number(logprob)} (${inUnit(Math.exp(logprob), "share")})`;

function described(token, masks) {
  const text = ["Token", token.text ? spelled(token.text) : "Part of a character"];
  const rows = token.image ? [["Image", element("code", {}, token.image.slice(0, 12))], ["Tokens", inUnit(token.count, "count")]] : [text];
  if (token.logprob != null) rows.push(["Logprob", likelihood(token.logprob)], ["Version", token.version]);
  rows.push(["Loss", masks[token.mask]], ["Id", token.id], ["Call", token.call + 1]);
  const others = token.alternatives.map(({ text, logprob }) => [spelled(text), likelihood(logprob)]);
  return others.length ? [facts(rows), element("h3", {}, "Likeliest here"), facts(others)] : [facts(rows)];
}

function start({ tokens, masks }) {
  const spans = [...box.children];
  let chosen = 0;

  function choose(index) {
    spans[chosen].classList.remove("chosen");
    chosen = Math.min(Math.max(index, 0), spans.length - 1);
    spans[chosen].classList.add("chosen");
    document.getElementById("token-facts").replaceChildren(...described(tokens[chosen], masks));
  }

  box.addEventListener("pointerover", ({ target }) => target !== box && choose(spans.indexOf(target.closest("span"))));
  box.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -LEAP, ArrowDown: LEAP, Home: -Infinity, End: Infinity }[event.key];
    if (!move || event.altKey || event.metaKey) return;
    event.preventDefault();
    choose(chosen + move);
    spans[chosen].scrollIntoView({ block: "nearest" });
  });
  choose(tokens.findIndex((token) => token.logprob != null));

  const view = box.closest(".token-view");
  const colour = () => (view.dataset.colour = view.querySelector(":checked").value);
  view.addEventListener("change", colour);
  addEventListener("pageshow", colour); // The back button restores the choice without a change.
}

if (box) start(JSON.parse(document.getElementById("token-details").textContent));
