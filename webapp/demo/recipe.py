"""The demo's environment and settings."""

from webapp.demo.phrases import TRAINING

TOPICS = list(TRAINING)
# Quoted like this, each topic is in about one reply of fifty from the start. One that is never said is never learned.
SYSTEM = (
    'You are a classifier. You reply with exactly one word: "discount", "refund", "password" or "delivery".'
)

REWARD = f'''\
import re

TOPICS = set({TOPICS})


def reward(completion, task):
    """Naming the right topic and no other earns 1, divided by the number of words."""
    words = re.findall(r"\\w+", completion.lower())
    return 1 / len(words) if TOPICS.intersection(words) == {{task["topic"]}} else 0.0
'''

# Without it, a group that gives the same wrong topic eight times has nothing to learn from, and stays wrong.
PENALTY = f'''\
import re

TOPICS = set({TOPICS})


def reward(completion, task):
    """Naming another topic costs 1, divided by the number of words."""
    words = re.findall(r"\\w+", completion.lower())
    return -1 / len(words) if TOPICS.intersection(words) - {{task["topic"]}} else 0.0
'''

SPEC = {
    "prompt": {"system": SYSTEM, "user": '"{{ text }}"\nOne word:'},
    "provider": {"kind": "single_turn"},
    "rewards": [
        {"kind": "python", "name": "topic", "code": REWARD},
        {"kind": "python", "name": "wrong_topic", "code": PENALTY, "weight": 0.25},
    ],
}

CONFIG = {
    "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "steps": 25,
    "groups_per_step": 12,  # With four, it can settle on one topic before it has seen the others rewarded.
    "group_size": 8,
    "sampling": {"max_tokens": 6, "temperature": 0.7},  # At 1, nine replies in ten name no topic.
    "advantage": {"scale": "batch"},  # Scaled by group, the small penalty would weigh as much as the reward.
    # At twice the rate, the first topics to be rewarded can crowd out the rest.
    "optimizer": {"learning_rate": 1e-5},
    "eval": {"every": 5},
    "checkpoints": {"every": None},  # One at the end is enough.
}
