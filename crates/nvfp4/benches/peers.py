"""Times PyTorch's NVFP4 quantizers and then halfbyte's, on one thread and the same matrices.

The script requires `pip install torchao compressed-tensors`.
"""

import subprocess
import tempfile
import time
from collections.abc import Callable

import torch
from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

# One projection of an expert in Granite 1B-A400M, Qwen3-30B-A3B and GLM-5.2.
SHAPES = [(512, 1024), (768, 2048), (2048, 6144)]
SCHEME = preset_name_to_scheme("NVFP4A16", ["Linear"])


def quantize_with_torchao(matrix: torch.Tensor) -> object:
    return nvfp4_quantize(matrix, per_tensor_scale=per_tensor_amax_to_scale(matrix.abs().max()))


def quantize_with_compressed_tensors(matrix: torch.Tensor) -> object:
    blocks = matrix.view(len(matrix), -1, 16)
    block_min = blocks.amin(2)
    block_max = blocks.amax(2)
    global_scale = generate_gparam(block_min.min(), block_max.max())
    scales, _ = calculate_qparams(block_min, block_max, SCHEME.weights, global_scale)
    state = {"weight": matrix, "weight_scale": scales, "weight_global_scale": global_scale}
    return NVFP4PackedCompressor.compress(state, SCHEME)


def measure_cpu_seconds(quantize: Callable[[torch.Tensor], object], matrix: torch.Tensor) -> float:
    start = time.process_time()
    quantize(matrix)
    return time.process_time() - start


PEERS = {"torchao": quantize_with_torchao, "compressed_tensors": quantize_with_compressed_tensors}

torch.set_num_threads(1)
torch.manual_seed(0)
matrices = {f"{rows}x{columns}": (torch.randn(rows, columns) * 0.02).bfloat16() for rows, columns in SHAPES}
for name, matrix in matrices.items():
    for peer_name, quantize in PEERS.items():
        min_seconds = min(measure_cpu_seconds(quantize, matrix) for _ in range(10))
        print(f"{name}  {peer_name}, plain: {min_seconds * 1e3:.2f} ms", flush=True)
with tempfile.TemporaryDirectory() as directory:
    path = f"{directory}/matrices.safetensors"
    save_file(matrices, path)
    subprocess.run(
        ["cargo", "bench", "--quiet", "-p", "halfbyte-nvfp4", "--bench", "quantizer", "--", path], check=True
    )
