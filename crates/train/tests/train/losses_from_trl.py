"""Prints losses_from_trl.json: TRL's losses and gradients in float64. It needs `pip install trl`."""

import json
from typing import Any
from unittest.mock import MagicMock

import torch
import trl

LENGTHS = [5, 1, 3, 6]
MAX_TOKENS = 8
ADVANTAGES = [1.25, -0.5, -1.5, 0.75]
TOKEN_LEVEL = {"importance_sampling_level": "token", "epsilon_low": 0.2, "epsilon_high": 0.2}
DAPO = {**TOKEN_LEVEL, "loss_type": "dapo", "epsilon_high": 0.28}
GRPO = {**TOKEN_LEVEL, "loss_type": "grpo"}
GSPO = {**GRPO, "importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4}
# Each case is halfbyte's [rl] table and the equivalent attributes of TRL's trainer.
CASES: list[tuple[dict[str, Any], dict[str, Any]]] = [
    ({}, DAPO),
    ({"algorithm": "dapo"}, DAPO),
    ({"algorithm": "grpo"}, GRPO),
    ({"algorithm": "dr-grpo"}, {**TOKEN_LEVEL, "loss_type": "dr_grpo"}),
    ({"algorithm": "gspo"}, GSPO),
    ({"algorithm": "cispo"}, {**TOKEN_LEVEL, "loss_type": "cispo", "epsilon_high": 5.0}),
    ({"kl_coef": 0.3}, {**DAPO, "beta": 0.3}),
    ({"algorithm": "gspo", "kl_coef": 0.3}, {**GSPO, "beta": 0.3}),
    ({"algorithm": "grpo", "kl_coef": 0.3, "kl_estimator": "k3-unweighted"}, {**GRPO, "beta": 0.3, "weighted": False}),
    ({"entropy_coef": 0.1}, {**DAPO, "_entropy_bonus_enabled": True, "entropy_coef": 0.1}),
]


def sample_values() -> torch.Tensor:
    """Returns multiples of 1/64, which are exact in both float32 and float64."""
    return torch.randint(1, 200, (len(LENGTHS), MAX_TOKENS)).double() / 64


def remove_padding(values: torch.Tensor) -> list[list[float]]:
    return [row[:length].tolist() for row, length in zip(values, LENGTHS, strict=True)]


def main() -> None:
    torch.manual_seed(0)
    logprobs = -sample_values()
    old_logprobs = -sample_values()
    reference_logprobs = -sample_values()
    entropies = sample_values()
    mask = (torch.arange(MAX_TOKENS) < torch.tensor(LENGTHS)[:, None]).double()
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask)
    inputs |= {"advantages": torch.tensor(ADVANTAGES).double(), "num_items_in_batch": mask.sum()}
    inputs |= {"old_per_token_logps": old_logprobs, "ref_per_token_logps": reference_logprobs}
    cases = []
    for rl_table, trl_settings in CASES:
        trainer = MagicMock(top_entropy_quantile=1.0, off_policy_mask_threshold=None, max_completion_length=MAX_TOKENS)
        disabled = ["use_vllm", "aux_loss_enabled", "use_adaptive_entropy", "_entropy_bonus_enabled", "beta"]
        defaults = {**dict.fromkeys(disabled, False), "current_gradient_accumulation_steps": 1}
        trainer.configure_mock(**(defaults | trl_settings))
        trainer.args = MagicMock(
            delta=None, steps_per_generation=1, use_bias_correction_kl=trl_settings.get("weighted", True)
        )
        trainer.accelerator = MagicMock(num_processes=1, gather=torch.clone, reduce=lambda values, reduction: values)
        leaves = [logprobs.clone().requires_grad_(), entropies.clone().requires_grad_()]
        trainer._get_per_token_logps_and_entropies.return_value = (*leaves, None)
        loss = trl.GRPOTrainer._compute_loss(trainer, None, inputs)
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        cases.append({"rl": rl_table, "loss": loss.item(), "gradients": list(map(remove_padding, gradients))})
    scores = {
        "logprobs": logprobs,
        "old_logprobs": old_logprobs,
        "reference_logprobs": reference_logprobs,
        "entropies": entropies,
    }
    header = {"trl": trl.__version__, "max_tokens": MAX_TOKENS, "advantages": ADVANTAGES}
    unpadded_scores = {name: remove_padding(values) for name, values in scores.items()}
    print(json.dumps({**header, **unpadded_scores, "cases": cases}))


if __name__ == "__main__":
    main()
