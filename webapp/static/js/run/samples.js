// One group of completions from each of the latest steps.
import { element } from "../dom.js";
import { number } from "../format.js";

function rolloutLink({ id, completion, reward, advantage, error }) {
  const text = error || completion.trim();
  const tone = advantage > 0 ? "up" : advantage < 0 ? "down" : "muted";
  return element(
    "a",
    { href: `/rollouts/${id}/` },
    element("span", { className: `clamped ${error ? "down" : text ? "" : "muted"}` }, text || "No text"),
    element("strong", { className: tone }, reward == null ? "unscored" : number(reward)),
  );
}

function thumbnail(sha256) {
  const image = element("img", { src: `/images/${sha256}/thumbnail/`, alt: `Image ${sha256.slice(0, 12)}`, loading: "lazy" });
  return element("a", { className: "thumbnail", href: `/images/${sha256}/` }, image);
}

export function addSample(run, { step, environment, task, prompt, images = [], rollouts }) {
  const heading = element(
    "div",
    { className: "row spread help" },
    element("a", { href: `/runs/${run.id}/rollouts/?step=${step}` }, `Step ${step}`),
    element("span", {}, run.environments.length > 1 ? `${run.environments[environment]} · task ${task}` : `Task ${task}`),
  );
  const question = element("p", { className: "clamped", title: prompt }, prompt);
  const shown = element("span", { className: "thumbnails" }, ...images.map(thumbnail));
  const header = element("header", {}, heading, images.length ? element("div", { className: "with-images" }, shown, question) : question);
  const card = element("article", { className: "card sample" }, header, ...rollouts.map(rolloutLink));
  card.dataset.step = step;
  const list = document.getElementById("samples");
  list.prepend(card);
  while (list.children.length > run.samples_shown) list.lastElementChild.remove();
  showLatest();
}

export function dropSamplesAfter(step) {
  for (const card of [...document.getElementById("samples").children]) if (card.dataset.step > step) card.remove();
  showLatest();
}

function showLatest() {
  const latest = document.getElementById("samples").firstElementChild;
  document.getElementById("latest-sample").replaceChildren(...(latest ? [latest.cloneNode(true)] : []));
}
