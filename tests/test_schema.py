"""Numbers and spellings that a config must refuse by name."""

import pytest

from lit_tidegsa.config.run import RunConfig
from lit_tidegsa.util.errors import SettingError
from lit_tidegsa.util.schema import alternatives

NUMBERS = [key for key, hint in RunConfig.types().items() if {int, float} & set(alternatives(hint))]
SIZES = [
    key
    for key, hint in RunConfig.types().items()
    if key.startswith("model.arch.") and int in alternatives(hint) and key != "model.arch.window"
]


@pytest.mark.parametrize(
    ("keys", "value"), [(NUMBERS, 10**400), ([*SIZES, "data.seq_len", "data.batch_size"], 1e9)], ids=["any", "sizes"]
)
def test_an_absurd_number_is_refused_by_its_key(keys, value):
    assert len(keys) > 15
    for key in keys:
        with pytest.raises(SettingError, match=r"too large|at most") as caught:
            RunConfig.from_dict({key: value})
        assert caught.value.key == key


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": {"seq_len": 2**20, "batch_size": 2**10}}, "data.batch_size: .* tokens per step"),
        ({"data": {"source": "task:mqar", "seq_len": 2**22}}, "data.task.examples: .* tokens per split"),
        ({"data.tokenizer": "bpe:" + "9" * 5000}, "bpe:N needs a whole number"),
        ({"trainer.max_steps": 1e300}, "trainer.max_steps: .* too large"),
        ({"model.optim.lr": "3e-4"}, "model.optim.lr: .* without quotes"),
        ({"MODEL": {}}, r"Did you mean model\?"),
        ({"model": {"D_Model": 8}}, r"Did you mean model\.arch\.d_model\?"),
    ],
)
def test_the_message_names_the_key_and_the_remedy(settings, message):
    with pytest.raises(SettingError, match=message):
        RunConfig.from_dict(settings)
