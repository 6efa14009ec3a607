"""Random groups, and their loss on plain dense rows: what every faster path must equal."""

import random

import torch

from rollouts.traces import link_calls
from rollouts.types import Call, Group, Rollout
from trainer.algorithm.losses import Tokens, token_losses

TEMPERATURE = 0.7


def distributions(module, call, temperature=TEMPERATURE):
    logits = module(torch.tensor([call.ids[:-1]]), use_cache=False).logits[0, len(call.prompt_ids) - 1 :]
    return (logits / temperature).log_softmax(-1)


@torch.no_grad()
def random_groups(chance, module):
    """Rollouts that continue, branch, restart and repeat each other, from a sampler near the policy."""

    def tokens(most):
        return [chance.choice([5, 6, 7]) for _ in range(chance.randint(1, most))]

    def rollout(prompt, reward):
        calls = []
        for _ in range(chance.randint(1, 3)):
            start = (
                chance.choice([prompt, tokens(4), *(each.ids + tokens(2) for each in calls * 2)])
                if calls
                else prompt
            )
            call = Call(start, tokens(4), [], [], trained=not calls or chance.random() < 0.8)
            exact = distributions(module, call)
            sampler = (exact + torch.randn(exact.shape, generator=noise) / 2).log_softmax(-1)
            call.logprobs = sampler[range(len(exact)), call.output_ids].tolist()
            call.top_logprobs, call.top_ids = (part.tolist() for part in sampler.topk(3))
            call.state, call.reward = turns.choice("ab"), turns.choice([None, 0.25, -0.5])
            calls.append(call)
        link_calls(calls)
        return Rollout(calls, reward=reward)

    noise, system = torch.Generator().manual_seed(chance.getrandbits(32)), tokens(5)
    turns = random.Random(noise.initial_seed())
    rewards = [[1.0, 0.0, chance.choice([0.3, None])], [chance.choice([0.0, 0.5]), 0.0]]
    prompts = [system + tokens(3) for _ in rewards]
    return [Group(i, [rollout(prompts[i], reward) for reward in rewards[i]], i) for i in range(len(rewards))]


def dense_loss(module, other, groups, config):
    """One row for each call, through transformers alone, with the reductions written out."""
    by_rollout = []
    for rollout in (each for group in groups for each in group.rollouts):
        if calls := [call for call in rollout.calls if call.trained]:
            policy = torch.cat([distributions(module, call) for call in calls])
            frozen = torch.cat([distributions(other, call) for call in calls]).detach()
            ids, sampler, top_ids, top = (
                torch.tensor([value for call in calls for value in getattr(call, name)])
                for name in ("output_ids", "logprobs", "top_ids", "top_logprobs")
            )
            rows = torch.arange(len(ids))
            mean_log_ratio = (policy[rows, ids] - sampler).mean().detach()
            by_turn = config.advantage.credit == "turn"
            advantages = torch.tensor(
                [(call if by_turn else rollout).advantage or 0.0 for call in calls for _ in call.output_ids]
            )
            if config.loss.name == "sft":
                plain = torch.cat([distributions(module, call, temperature=1) for call in calls])
                by_rollout.append(torch.nn.functional.nll_loss(plain, ids, reduction="none"))
                continue
            tokens = Tokens(
                policy,
                rows,
                ids,
                sampler,
                advantages,
                top_ids,
                top,
                mean_log_ratio,
                frozen[rows, ids],
                frozen,
            )
            by_rollout.append(token_losses(config.loss, tokens).values)
    return {
        "token": torch.cat(by_rollout).mean(),
        "rollout": torch.stack([values.mean() for values in by_rollout]).mean(),
        "constant": torch.cat(by_rollout).sum() / (len(by_rollout) * config.sampling.max_tokens),
    }[config.loss.reduction]
