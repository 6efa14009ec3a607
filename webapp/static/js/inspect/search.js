// Draws a search over the run. The list does not wait for it.
import { DEADLINE_MS, element } from "../dom.js";
import { inUnit, number, signed } from "../format.js";
import { pickableChart, trainingAndHeldOut } from "./series.js";

const LONGER_SECONDS = 30;
const NEUTRAL_ADVANTAGE = 0.005;
const section = document.getElementById("search-curve");
const [verdict, readMore] = ["verdict", "read-more"].map((id) => document.getElementById(id));
let curve;

// Keeps empty fields out of the address, which people share.
document.getElementById("search").addEventListener("formdata", ({ formData }) => {
  for (const [name, value] of [...formData]) if (!value) formData.delete(name);
});

function addressWith(filters) {
  const query = new URLSearchParams(location.search);
  for (const name of ["step", "step_min", "step_max", "eval_step", "split", "group", "after"]) query.delete(name);
  for (const [name, value] of Object.entries(filters)) query.set(name, value);
  return `?${query}#matches`;
}

function open({ step, isHeldOut }) {
  const point = !isHeldOut && curve.training.points.find((each) => each.step === step);
  location.assign(addressWith(point ? { step_min: step, step_max: point.last_step } : { eval_step: step }));
}

function judgement({ advantage_mean: advantage, reward_mean: reward, others_reward_mean: others }) {
  if (advantage == null) return ["None of them has an advantage, so they taught nothing."];
  const word = Math.abs(advantage) < NEUTRAL_ADVANTAGE ? "Neither rewarded nor penalised" : advantage > 0 ? "Rewarded" : "Penalised";
  const rest = others == null ? "" : ` against ${number(others)} for the rest`;
  return [element("strong", {}, word), `: their mean advantage is ${signed(advantage)}, and their mean reward ${number(reward)}${rest}.`];
}

function sentences({ training, evaluation, examined, deleted_through: deleted }) {
  const of = (series) => `${inUnit(series.matches, "count")} of ${inUnit(series.rollouts, "count")}`;
  const parts = examined < 1 ? [`In a random ${inUnit(examined, "share")} of the run's groups: `] : [];
  if (training.matches) {
    const first = element("a", { href: addressWith({ step: training.first_step }) }, `step ${training.first_step}`);
    const which = deleted ? `the first since the deleted steps 1 to ${deleted}` : "the first";
    parts.push(`${of(training)} training rollouts match (${inUnit(training.share, "share")}), ${which} at `, first, ". ", ...judgement(training));
  } else {
    parts.push(training.rollouts ? `${of(training)} training rollouts match.` : deleted ? "No training rollout is kept." : "No step has finished yet.");
  }
  return evaluation.rollouts ? [...parts, ` In evaluations, ${of(evaluation)} match.`] : parts;
}

async function draw(charts, seconds) {
  section.ariaBusy = readMore.disabled = true;
  const signal = AbortSignal.timeout(1000 * LONGER_SECONDS + DEADLINE_MS);
  const response = await fetch(section.dataset.source + (seconds ? `&seconds=${seconds}` : ""), { signal }).catch(() => null);
  const body = await response?.json().catch(() => null);
  section.ariaBusy = readMore.disabled = false;
  if (!response?.ok || !body) {
    verdict.textContent = `The curve could not be drawn. ${Object.values(body ?? {}).join(" ") || "The server did not answer."}`;
    return;
  }
  curve = body;
  verdict.replaceChildren(...sentences(curve));
  readMore.hidden = curve.examined === 1 || Boolean(seconds);
  for (const [field, chart] of Object.entries(charts)) {
    const [steps, lines] = trainingAndHeldOut(curve.training.points, field === "share" ? curve.evaluation.points : [], field);
    if (lines.length) chart.show(steps, lines);
  }
}

if (section) {
  const chart = (id, unit) => pickableChart(document.getElementById(id), unit, open);
  const charts = { share: chart("share-chart", "share"), advantage_mean: chart("advantage-chart", "number") };
  readMore.addEventListener("click", () => draw(charts, LONGER_SECONDS));
  draw(charts);
}
