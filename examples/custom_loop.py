"""GRPO from the engine's methods: teaches Granite to reverse three words. Run it after `pip install .`."""

import json
import random
from pathlib import Path
from statistics import fmean, stdev

import halfbyte

STEPS, PROMPTS, SAMPLES = 20, 8, 16
EXAMPLES_DIRECTORY = Path(__file__).parent


def read_examples(name: str) -> list[dict[str, str]]:
    return [json.loads(line) for line in (EXAMPLES_DIRECTORY / "quickstart" / name).read_text().splitlines()]


def roll_out(
    examples: list[dict[str, str]], samples: int, temperature: float
) -> list[list[tuple[halfbyte.Sample, float]]]:
    """Returns, for each example, a group of samples with their rewards."""
    groups = engine.sample(
        [example["prompt"] for example in examples], samples=samples, max_tokens=10, temperature=temperature
    )
    return [
        [(sample, float(sample.text.strip() == example["label"])) for sample in group]
        for example, group in zip(examples, groups, strict=True)
    ]


def evaluate_reward() -> float:
    return fmean(reward for [(_, reward)] in roll_out(read_examples("eval.jsonl"), samples=1, temperature=0))


def train_step(examples: list[dict[str, str]]) -> str:
    groups = roll_out(examples, SAMPLES, temperature=1)
    samples, advantages = [], []
    for group in groups:
        rewards = [reward for _, reward in group]
        samples += [sample for sample, _ in group]
        advantages += [(reward - fmean(rewards)) / (stdev(rewards) + 1e-6) for reward in rewards]

    scores = engine.forward_backward(samples, "dapo", advantages=advantages)
    norm = engine.optim_step(lr=4e-5)

    assert [score.logprobs for score in scores] == [sample.logprobs for sample in samples], "trainer and sampler agree"
    return f"reward {fmean(reward for group in groups for _, reward in group):.3f}  grad norm {norm:.3f}"


engine = halfbyte.Engine("ibm-granite/granite-3.1-1b-a400m-instruct", lora={"rank": 8}, system="Be brief.")
print(f"held-out reward before: {evaluate_reward():.3f}")
rng = random.Random(0)
train_examples = read_examples("train.jsonl")
for step in range(1, STEPS + 1):
    print(f"step {step}  {train_step(rng.sample(train_examples, PROMPTS))}")
print(f"held-out reward after: {evaluate_reward():.3f}")
print(engine.save("runs/custom-loop"))
