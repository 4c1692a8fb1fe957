"""Times transformers with PEFT on the first five layers of GLM-5.2, with random weights and a rank-16 expert LoRA.

Usage: python glm_peer.py MODEL, where MODEL is a directory or Hub id. Only its config is read.
"""

# transformers and PEFT leave some functions without types.
# mypy: allow-untyped-calls

import statistics
import sys
import time
from collections.abc import Callable

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

LAYER_COUNT = 5
LORA_RANK = 16
BATCH_SIZE = 16
CONTEXT_LENGTH = 640
DECODE_STEPS = 8
TRAIN_TOKENS = 4096


def measure_median_seconds(operation: Callable[[], object]) -> float:
    """Returns the median time of three runs, after one warm-up run."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        operation()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def create_random_model(source: str) -> PeftModel:
    config = AutoConfig.from_pretrained(source)
    config.num_hidden_layers = LAYER_COUNT
    for name in ["indexer_types", "mlp_layer_types", "layer_types"]:
        setattr(config, name, getattr(config, name)[:LAYER_COUNT])
    base = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    # Small embeddings would send all tokens to the same experts.
    base.get_input_embeddings().weight.data.normal_()
    lora = LoraConfig(r=LORA_RANK, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    return get_peft_model(base, lora, autocast_adapter_dtype=False)


@torch.no_grad()
def measure_decode_throughput(model: PeftModel) -> float:
    prompts = torch.randint(model.config.vocab_size, (BATCH_SIZE, CONTEXT_LENGTH - DECODE_STEPS // 2))

    def measure_generation_seconds(token_count: int) -> float:
        options = {"min_new_tokens": token_count, "max_new_tokens": token_count, "do_sample": True, "top_k": 0}
        return measure_median_seconds(lambda: model.generate(input_ids=prompts, **options))

    decode_seconds = measure_generation_seconds(1 + DECODE_STEPS) - measure_generation_seconds(1)
    return BATCH_SIZE * DECODE_STEPS / decode_seconds


def measure_training_throughput(model: PeftModel) -> float:
    model.train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-6, fused=True)
    tokens = torch.randint(model.config.vocab_size, (1, TRAIN_TOKENS))

    def run_training_step() -> None:
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return TRAIN_TOKENS / measure_median_seconds(run_training_step)


if __name__ == "__main__":
    torch.set_default_device("cuda")
    peer_model = create_random_model(sys.argv[1])
    print(f"decode, batch {BATCH_SIZE}: {measure_decode_throughput(peer_model):.0f} tokens/s", flush=True)
    with peer_model.disable_adapter():
        print(f"the same, adapter off: {measure_decode_throughput(peer_model):.0f} tokens/s", flush=True)
    throughput = measure_training_throughput(peer_model)
    peak_gigabytes = torch.cuda.max_memory_allocated() / 1e9
    print(f"train, 1 x {TRAIN_TOKENS}: {throughput:.0f} tokens/s, {peak_gigabytes:.1f} GB")
