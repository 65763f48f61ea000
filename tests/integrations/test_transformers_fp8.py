"""`apply(model, precision="fp8")`."""

import copy
import pickle

import pytest
import torch

from arcweld._dense import fp8
from arcweld.integrations.transformers import apply, remove
from harness.calls import assert_same_bits
from harness.models import FUSED_SIZES, batch, tiny_model, with_lora
from harness.steps import assert_same, relative_error, train_once

pytestmark = pytest.mark.filterwarnings("ignore:apply. FP8 needs a Hopper GPU")


@pytest.fixture
def fp8_rows(monkeypatch):
    """Gives the rows of all the weights that a model's forward pass multiplies in FP8."""

    def count(model, inputs):
        rows, real = [], fp8.Fp8Product.of

        def spy(x, args):
            product = real(x, args)
            rows.append(len(product.col_scales))
            return product

        with monkeypatch.context() as patch, torch.no_grad():
            patch.setattr(fp8.Fp8Product, "of", spy)
            model(**inputs)
        return sum(rows)

    return count


def rows_of(model, names):
    return sum(model.get_submodule(name).out_features for name in names)


@pytest.mark.parametrize(
    ("family", "sizes", "counts"),
    [
        ("qwen3", {}, (14, 14)),
        ("phi3", {}, (8, 8)),
        ("mixtral", {}, (8, 8)),
        ("llama", {"intermediate_size": 200}, (8, 14)),
        ("llama", {"head_dim": 24}, (10, 14)),
    ],
)
def test_the_layers_that_fit_run_in_fp8_and_are_reported(device, fp8_rows, family, sizes, counts):
    model, inputs = tiny_model(family, device, **FUSED_SIZES | sizes), batch(device)
    expected = train_once(model, inputs)
    report = apply(model, precision="fp8")
    assert "FP8 in {} of {} linear layers".format(*counts) in str(report)
    with torch.autocast(device.type, torch.bfloat16):
        assert fp8_rows(model, inputs) == rows_of(model, report.fp8)
        results = train_once(model, inputs)
    assert relative_error(results["loss"], expected["loss"]) < 0.01
    flat = [torch.cat([each.flatten() for each in gradients.values()]) for gradients in (results, expected)]
    assert 0.01 < relative_error(*flat) < 0.25


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_later_adapters_and_checkpointing(device, fp8_rows, dropout):
    model, inputs = tiny_model("qwen3", device, **FUSED_SIZES).bfloat16(), batch(device)
    rows = rows_of(model, apply(model, precision="fp8").fp8)
    model = with_lora(model, target_modules="all-linear", lora_dropout=dropout).eval()
    assert fp8_rows(model, inputs) == rows
    torch.manual_seed(0)
    expected = train_once(model.train(), inputs)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(0)
    assert_same(train_once(model, inputs), expected, 0.01)


def test_copies_keep_it_and_a_second_call_or_remove_ends_it(fp8_rows):
    model, inputs = tiny_model("qwen3", **FUSED_SIZES), batch()
    plain, state = train_once(model, inputs), copy.deepcopy(model.state_dict())
    rows = rows_of(model, apply(model, precision="fp8").fp8)
    assert_same_bits(model.state_dict(), state)
    other = pickle.loads(pickle.dumps(model))
    assert fp8_rows(other, inputs) == fp8_rows(copy.deepcopy(model), inputs) == rows
    assert apply(other).fp8 == ()
    assert fp8_rows(other, inputs) == 0
    remove(model)
    assert_same_bits(train_once(model, inputs), plain)
    assert not any("_arcweld_precision" in vars(module) for module in model.modules())


def test_a_compiled_layer_stays_in_fp8():
    model, inputs = tiny_model("llama", **FUSED_SIZES, num_hidden_layers=1), batch()
    apply(model, precision="fp8")
    expected = train_once(model, inputs)
    torch.compiler.reset()
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_same(train_once(model, inputs), expected, 0.01)


def test_warnings_and_errors():
    with pytest.warns(UserWarning, match="emulated slowly"):
        apply(tiny_model("llama", **FUSED_SIZES), precision="fp8")
    with pytest.warns(UserWarning, match="no layer of this model can run in FP8"):
        apply(tiny_model("llama", **FUSED_SIZES | {"hidden_size": 40}), precision="fp8")
    with pytest.raises(ValueError, match='apply: precision must be None or "fp8", but is "int8"'):
        apply(tiny_model("llama"), precision="int8")
