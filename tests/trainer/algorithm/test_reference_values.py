"""Losses, gradients and advantages that were worked out independently, through the code that training uses."""

import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from rollouts.types import Call, Rollout
from trainer.algorithm.advantages import advantages
from trainer.algorithm.batch import samples_of
from trainer.algorithm.packing import pack_samples
from trainer.config import RunConfig
from trainer.config.sections import AdvantageConfig
from trainer.learner.gradients import StepGradients

REFERENCE = json.loads((Path(__file__).parent / "data" / "losses.json").read_text())
ROLLOUTS = REFERENCE["rollouts"]
# As a user would write each, so that the defaults are tested too.
SETTINGS = {
    **{
        name: {"name": name}
        for name in ("grpo", "dapo", "dr_grpo", "gspo", "cispo", "sapo", "score_centering")
    },
    **{f"dppo_{form}": {"divergence": form} for form in ("binary_tv", "binary_kl", "topk_tv", "topk_kl")},
    "two_sided": {"name": "grpo", "delta": 2.0, "reduction": "token"},
    "grpo_with_kl": {"name": "grpo", "kl_beta": 0.04},
}


class Table:
    """A model whose logits are looked up. A prompt is one token: the number of its rollout."""

    device, vocabulary = torch.device("cpu"), 8
    module = SimpleNamespace(get_output_embeddings=lambda: torch.nn.Linear(1, 1, dtype=torch.float64))

    def __init__(self, logits):
        self.tables = [torch.tensor(rows, dtype=torch.float64, requires_grad=True) for rows in logits]

    def hidden(self, tokens, paths, shown, carry):
        return torch.cat([self.tables[tokens[path.slots[0]]] for path in paths])

    def logits(self, hidden):
        return hidden


def logits_giving(rollout):
    probabilities = torch.tensor(rollout["reference_logprobs"], dtype=torch.float64).exp()[:, None]
    sampled = torch.nn.functional.one_hot(torch.tensor(rollout["tokens"]), 8).bool()
    return torch.where(sampled, probabilities, (1 - probabilities) / 7).log().tolist()


@pytest.mark.parametrize("budget", [10, 1000])
@pytest.mark.parametrize("name", REFERENCE["losses"])
def test_loss_and_gradient(name, budget):
    config = RunConfig.model_validate(
        {"model": "table", "sampling": {"max_tokens": 8}, "loss": SETTINGS[name]}
    )
    counted = []
    for index, each in enumerate(ROLLOUTS):
        call = Call(
            [index], each["tokens"], each["sampler_logprobs"], [], each["top_ids"], each["top_logprobs"]
        )
        counted.append((Rollout([call], advantage=each["advantage"]), len(each["tokens"])))
    policy, reference = Table([each["logits"] for each in ROLLOUTS]), Table(map(logits_giving, ROLLOUTS))
    models = SimpleNamespace(policy=policy, teacher=None, reference=lambda: nullcontext(reference))
    packs = pack_samples(samples_of(counted, config), budget)
    step = StepGradients(models, config, packs)
    for pack in packs:
        step.accumulate(pack)

    expected = REFERENCE["losses"][name]
    assert step.sums["loss"] == pytest.approx(expected["loss"], abs=1e-6)
    for table, gradient in zip(policy.tables, expected["logit_gradients"], strict=True):
        found = torch.zeros_like(table) if table.grad is None else table.grad
        torch.testing.assert_close(found, torch.tensor(gradient, dtype=torch.float64), atol=1e-6, rtol=0)


@pytest.mark.parametrize("case", REFERENCE["advantages"])
def test_advantages(case):
    config = AdvantageConfig(baseline=case["baseline"], scale=case["scale"])
    group = [Rollout([], reward=reward) for reward in case["rewards"]]
    assert advantages([group], config)[0] == pytest.approx(case["expected"], abs=1e-6)
