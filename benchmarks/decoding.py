"""The time that TIDE adds to decoding one token of one sequence, at the shape of SmolLM2-135M."""

from collections.abc import Callable

import torch

import lit_tidegsa
from benchmarks.timing import hardware, measure, report
from lit_tidegsa.nn.decoder import Decoder

ARCH = {"vocab_size": 49_152, "d_model": 576, "n_layers": 30, "n_heads": 9, "n_kv_heads": 3, "mlp_hidden": 1536}
PROMPT, TOKENS = 32, 200


def next_token(model: Decoder) -> Callable[[], object]:
    cache = model.new_cache()
    model(torch.randint(ARCH["vocab_size"], (1, PROMPT)), cache)
    tokens = iter(torch.randint(ARCH["vocab_size"], (2 * TOKENS, 1, 1)))
    return lambda: model(next(tokens), cache)


@torch.inference_mode()
def main() -> None:
    print(hardware())
    models = {f"K = {k}": lit_tidegsa.build(ARCH | {"tie_embeddings": True, "tide.banks": k}) for k in (0, 8, 24)}
    for model in models.values():  # Where weights lie in memory moves the time by more than TIDE does.
        model.load_state_dict(models["K = 0"].state_dict(), strict=False, assign=True)
    times = measure({name: next_token(model.eval()) for name, model in models.items()}, rounds=TOKENS, warmup=5)
    for name, limit in {"K = 8": 1.05, "K = 24": 1.08}.items():
        report(f"Decoding with {name}", times, name, "K = 0", at_most=limit)


if __name__ == "__main__":
    main()
