"""The switches that trade time and memory, and the speed that a GPU could reach."""

import re

import torch

from lit_tidegsa.config.run import ModelConfig, RunConfig
from lit_tidegsa.nn.decoder import Decoder
from lit_tidegsa.util.torch_private import allow_recompiles, keep_graphs_whole

_TERAFLOPS = {
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "H100 80GB HBM3|G?H200": 989,
    "A100": 312,
    "L40S": 362,
    "A40": 150,
    "A10": 125,
    "L4": 121,
    "GeForce RTX 4090$": 165,
}
"""NVIDIA's dense 16-bit peak with fp32 accumulation, by a pattern in the GPU's name. The first match is used.

Lightning has such a table, but for some cards it holds the figure with sparsity, or that of another card.
"""


def number_types(precision: str) -> tuple[torch.dtype, torch.dtype]:
    """The type of the weights and that of the matrix products, for one of Lightning's precisions."""
    stored = {"bf16-true": torch.bfloat16, "64-true": torch.float64}.get(precision, torch.float32)
    return stored, {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(precision, stored)


def uses_tf32(config: RunConfig, device: torch.device) -> bool:
    """Whether a command lets the tensor cores do its fp32 products. Cards before Ampere have no TF32."""
    wanted = config.model.tf32 and config.model.backend != "reference" and config.trainer.precision_name != "64-true"
    return wanted and device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def keeps_layers_gathered(config: RunConfig) -> bool:
    """Whether FSDP keeps each layer's weights from the forward pass for the backward pass, to gather them only once."""
    return number_types(config.trainer.precision_name)[1].itemsize == 2 and not config.model.checkpoint_activations


def prepare_to_train(decoder: Decoder, config: ModelConfig) -> None:
    """Layers are compiled one by one, so those of a kind share their code and the parameters keep their names."""
    decoder.checkpoint_activations = config.checkpoint_activations
    decoder.use_sparse_gradients()
    if config.compile:
        # All kinds of layer share one `forward`, and past the limit they would run uncompiled.
        allow_recompiles(64)
        keep_graphs_whole()
        for layer in decoder.layers:
            layer.compile(dynamic=False)


def peak_flops(device: torch.device) -> float | None:
    """Returns the GPU's peak FLOPs per second, or None for a CPU, an unknown GPU or a MIG slice."""
    if device.type != "cuda" or "MIG" in (name := torch.cuda.get_device_name(device)):
        return None
    return next((1e12 * rate for card, rate in _TERAFLOPS.items() if re.search(rf"\b({card})\b", name)), None)


def peak_memory(device: torch.device) -> int | None:
    """Returns the most bytes that this process's tensors have taken on a GPU, and None for a CPU."""
    return torch.cuda.max_memory_allocated(device) if device.type == "cuda" else None
