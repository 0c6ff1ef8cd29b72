import pytest
import torch

from lit_tidegsa.ops.banks import look_up, mix

BANKS, LAYERS, VOCAB, WIDTH = 3, 2, 11, 10


def by_token(ids, tables, gains, weights):
    rows = [
        sum(
            weights[:, 0, n, k, None] * gains[k] * tables[k, id] / (tables[k, id].square().mean() + 1e-6).sqrt()
            for k in range(BANKS)
        )
        for n, id in enumerate(ids)
    ]
    return torch.stack(rows, dim=1)[:, None].unbind()


def draw(tokens, device="cpu", null=1):
    generator = torch.Generator().manual_seed(0)
    shapes = {"tables": (BANKS, VOCAB, WIDTH), "gains": (BANKS, WIDTH), "weights": (LAYERS, 1, tokens, BANKS + null)}
    inputs = {name: torch.randn(shape, generator=generator).to(device) for name, shape in shapes.items()}
    return torch.randint(VOCAB - 1, (tokens,), generator=generator).to(device), inputs


def mixed(ids, tables, gains, weights, backend, sparse=False):
    memories = look_up(ids, list(tables), gains, 1e-6, LAYERS, backend, sparse)
    return [mix(*pair) for pair in zip(weights, memories, strict=True)]


@pytest.mark.parametrize("form", ["reference", "torch"])
@pytest.mark.parametrize(("tokens", "null"), [(1, 0), (1, 1), (5, 1), (40, 0), (40, 1)])
def test_outputs_and_gradients_equal_a_loop_over_tokens(form, tokens, null, device, outputs_and_gradients):
    ids, inputs = draw(tokens, device, null)
    expected = outputs_and_gradients(lambda **x: by_token(ids, **x), {name: x.double() for name, x in inputs.items()})
    found = outputs_and_gradients(lambda **x: mixed(ids.int(), **x, backend=form), inputs)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
    for autocast in (False, True):
        with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=autocast):
            last = mixed(ids, **inputs, backend=form)[-1]
        torch.testing.assert_close(last.cpu().double(), expected["output 1"], atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("form", ["reference", "torch"])
def test_a_sparse_gradient_holds_the_rows_that_were_read(form, device):
    ids, inputs = draw(6, device)
    gradients = []
    for sparse in (False, True):
        tables = [table.clone().requires_grad_() for table in inputs["tables"]]
        for _ in range(2):
            sum(mixed(ids, tables, inputs["gains"], inputs["weights"], form, sparse)).square().sum().backward()
        gradients.append(tables[1].grad)
    assert gradients[1].coalesce().indices()[0].tolist() == sorted(set(ids.tolist()))
    torch.testing.assert_close(gradients[1].to_dense(), gradients[0])


def test_a_layer_that_is_not_used_adds_nothing(outputs_and_gradients):
    ids, inputs = draw(20)
    found, expected = (
        outputs_and_gradients(lambda form=form, **x: mixed(ids, **x, backend=form)[:1], inputs)
        for form in ("torch", "reference")
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5)
