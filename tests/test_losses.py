"""The losses of `Engine.forward_backward`."""

import pytest
import torch
from halfbyte import Engine, InvalidInputError

SEQUENCES = [[10, 11, 12, 13], [20, 21, 22]]
ADVANTAGES = [1.0, -0.5]


@pytest.fixture(scope="module")
def engine(small_moe):
    return Engine(small_moe, lora={"rank": 4}, device="cpu")


def compute_gradient_norm(engine, *losses):
    """Accumulates the gradient of each dict of arguments in `losses`, and leaves the weights unchanged."""
    for arguments in losses:
        engine.forward_backward(SEQUENCES, **arguments)
    return engine.optim_step(lr=0)


def assert_same_gradient(engine, arguments, torch_loss):
    norm = compute_gradient_norm(engine, arguments)
    negated = {"torch_loss": lambda index, scores: -torch_loss(index, scores)}
    assert compute_gradient_norm(engine, arguments, negated) < norm / 1000


@pytest.mark.parametrize("arguments", [{"loss": "cross-entropy"}, {"loss_gradient": lambda *_: -1 / 5}])
def test_cross_entropy_matches_pytorch(engine, arguments):
    with torch.no_grad():
        assert_same_gradient(engine, arguments, lambda _, scores: -scores.logprobs.sum() / 5)


def test_grpo_with_kl_and_entropy_matches_pytorch(engine):
    old = [torch.tensor(scores.logprobs) for scores in engine.score(SEQUENCES)]
    old = [logprobs + torch.linspace(-0.5, 0.5, len(logprobs)) for logprobs in old]

    def compute_loss(index, scores):
        ratio = (scores.logprobs - old[index]).exp()
        surrogate = -torch.minimum(ratio * ADVANTAGES[index], ratio.clamp(0.8, 1.2) * ADVANTAGES[index])
        return (surrogate + 0.1 * (scores.logprobs - old[index]) ** 2 / 2 - 0.3 * scores.entropies).mean() / 2

    options = {"kl_coef": 0.1, "kl_estimator": "k2", "entropy_coef": 0.3}
    arguments = {"advantages": ADVANTAGES, "old_logprobs": old, "reference_logprobs": old, "loss_options": options}
    assert_same_gradient(engine, {"loss": "grpo", **arguments}, compute_loss)


@pytest.mark.parametrize("loss", ["grpo", "dapo", "dr-grpo", "gspo", "cispo"])
def test_positive_advantage_raises_logprobs_of_a_sample(small_moe, loss):
    engine = Engine(small_moe, lora={"rank": 4}, device="cpu")
    [group] = engine.sample([[5, 6]], max_tokens=3)
    engine.forward_backward(group, loss, advantages=[1])
    engine.optim_step(lr=1e-3)
    assert sum(engine.score(group)[0].logprobs) > sum(group[0].logprobs)


def test_function_as_loss_raises_with_the_upgrade_step(engine):
    with pytest.raises(TypeError, match=r"loss_gradient=.*torch_loss="):
        engine.forward_backward(SEQUENCES, lambda _, scores: -sum(scores.logprobs))


POLICY = {"loss": "grpo", "advantages": ADVANTAGES, "old_logprobs": [[-1] * 3, [-1] * 2]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one"),
        ({"loss": "mse"}, "expected one of"),
        ({"loss": "cross-entropy", "advantages": ADVANTAGES}, "`advantages` applies only"),
        ({"torch_loss": lambda _, scores: scores.logprobs}, "scalar tensor"),
        ({"torch_loss": lambda _, scores: scores.logprobs.sum().item()}, "scalar tensor"),
        (POLICY | {"advantages": [1]}, "1 entries for 2 sequences"),
        (POLICY | {"old_logprobs": None}, "`old_logprobs` has 0 entries"),
        (POLICY | {"old_logprobs": [[-1], [-1]]}, "sequence 0: `old_logprobs` has 1 values for 3 tokens"),
        (POLICY | {"loss_options": {"samples": 2}}, "has `samples`"),
        (POLICY | {"loss_options": {"clip_low": 2}}, "clip_low"),
        (POLICY | {"loss_options": {"kl_coef": 0.1}}, "`reference_logprobs`"),
    ],
)
def test_invalid_loss_argument_is_named(engine, arguments, message):
    with pytest.raises((InvalidInputError, TypeError), match=message):
        engine.forward_backward(SEQUENCES, **arguments)
