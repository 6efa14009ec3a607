// Shows the columns of each chosen dataset, and makes what was guessed from a dataset follow the choice of another.
import { element } from "./dom.js";

const NONE = { columns: [], heldOut: "", prompt: "", images: "", answer: "answer", answerInCode: "['answer']" };
const datasets = JSON.parse(document.getElementById("dataset-columns").textContent);
const training = document.getElementById("dataset");
const heldOut = document.getElementById("eval_dataset");
const chosenIn = (select) => datasets[select.value] ?? NONE;
let before = chosenIn(training);

function showColumns() {
  for (const list of document.querySelectorAll("[data-columns-of]")) {
    const { columns } = chosenIn(document.getElementById(list.dataset.columnsOf));
    list.replaceChildren(...columns.map((name) => element("code", {}, name)));
  }
}

function refill(field, text) {
  field.value = field.defaultValue = text;
  field.dispatchEvent(new Event("input", { bubbles: true })); // For its code editor.
}

/** In the starters that nobody has touched, also those of the items that are added later. */
function renameAnswer(root, after) {
  for (const field of root.querySelectorAll("textarea, input[name$='.column']")) {
    if (field.value !== field.defaultValue) continue;
    if (field.value === before.answer) refill(field, after.answer);
    else if (field.value.includes(before.answerInCode)) refill(field, field.value.split(before.answerInCode).join(after.answerInCode));
  }
  for (const template of root.querySelectorAll("template")) renameAnswer(template.content, after);
}

function guessAgain(after) {
  for (const [id, guess] of [["prompt.user", "prompt"], ["prompt.images", "images"]]) {
    const field = document.getElementById(id);
    if (field.value === before[guess]) refill(field, after[guess]);
  }
  const reward = document.getElementById("python-rewards.0.code");
  // A form that came back with errors has typed work for its defaults.
  const isStarter = reward?.matches(":enabled") && reward.value === reward.defaultValue && !training.form.querySelector(".problems");
  if (after === NONE && isStarter) reward.closest("[data-item]").remove();
  renameAnswer(training.form, after);
}

training.addEventListener("change", () => {
  const after = chosenIn(training);
  if (heldOut.value === before.heldOut) heldOut.value = after.heldOut in datasets ? after.heldOut : "";
  if (training.closest("[data-guessed]")) guessAgain(after);
  before = after;
});
training.form.addEventListener("change", ({ target }) => [training, heldOut].includes(target) && showColumns());
showColumns();
