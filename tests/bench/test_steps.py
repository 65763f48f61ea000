"""The whole-step suites, on their own architectures at a tiny width."""

import gc
import inspect
import json
import sys
import types
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers.integrations import hub_kernels
from transformers.models.qwen3 import modeling_qwen3
from transformers.models.qwen3_5 import modeling_qwen3_5

from arcweld.bench import Variant, _peers, _results, _selection
from arcweld.bench._clock import Clock, KernelTime
from arcweld.bench._step import delta_nets, graphs, kernels, variants
from arcweld.bench._step.census import Attention, Product, take_census
from arcweld.bench._step.floor import floor_step
from arcweld.bench._step.suite import Training
from arcweld.bench._suites import step, step_fp8
from arcweld.integrations._transformers.formula import unwrap_kernel

NARROW = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 16}
DENSE, EXPERTS = (2, 32, 2, 256), (2, 32, 2, 256, 8)
CPU = torch.device("cpu")
GEMMA = {
    "model_type": "gemma2",
    **NARROW,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 128,
    "sliding_window": 8,
    "final_logit_softcapping": 0.5,
    "attention_dropout": 0.5,
}


def narrow(suite, **changes):
    return replace(suite, config=suite.config | NARROW, **changes)


@pytest.fixture
def run(arcweld, known_ceilings, monkeypatch, tmp_path):
    def run(name, *options, extra=()):
        if suite := getattr(step, str(name), None):
            shape = EXPERTS[: len(suite.dims)]
            monkeypatch.setattr(
                step, name, narrow(suite, shapes=[shape], cpu_shapes=[shape], variants=[*extra, *suite.variants])
            )
        path = tmp_path / "out.json"
        # Tracing is what the runner has to get right. Generating code would add a minute.
        with torch.compiler.set_stance(force_backend="aot_eager"):
            outcome = arcweld("bench", name, "--budget", 0.001, "--turn", 0.001, "--json", path, *options)
        (case,) = _results.load(path).cases
        return outcome, case, {row.variant: row for row in case.passes[0].rows}

    gc.freeze()  # The runner collects before each model, and would spend most of a test on the libraries' objects.
    return run


def only(*names):
    return [f"--variant={name}" for name in names]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["qwen3_step", "qwen3_moe_step", "qwen3_step_lora16_checkpointed"])
def test_a_step_is_timed_checked_and_reported(run, arcweld, tmp_path, name, device):
    chosen = only("arcweld", "arcweld-keep", "compile", "plain")
    outcome, case, rows = run(name, "--device", device, *chosen, "--plot", tmp_path)
    (result,) = case.passes
    assert outcome.code == 0, outcome.out
    assert [row.status for row in rows.values()] == ["ok"] * 4, outcome.out
    assert (result.name, result.tokens) == ("training step", 64)
    for row in rows.values():
        assert row.accuracy.keys() == {"grad_first", "grad_last"}
        assert row.timing.floor_ratio.median == row.timing.seconds.median / row.timing.floor_seconds.median
        assert ("optimiser" in row.kernel_seconds) == (device == "cuda")
    assert arcweld("report", tmp_path / "out.json").out == outcome.out
    assert arcweld("compare", tmp_path / "out.json", tmp_path / "out.json").code == 0
    assert (tmp_path / f"{name}.png").exists()


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("name", ["qwen3_step", "qwen3_step_lora16_checkpointed"])
def test_a_step_in_a_graph_leaves_the_host_out_and_refuses_one_that_waits(run, name):
    calls = Counter()

    @contextmanager
    def counted(model):
        model.register_forward_hook(lambda *_: calls.update(["forward"]))
        with variants.with_arcweld(model) as loss:
            yield loss

    @contextmanager
    def waiting(model):
        yield lambda tokens, labels: variants.loss_of(model)(tokens, labels) + 0 * tokens.max().item()

    extra = [Variant("waiting", waiting, peer=True), Variant("counted", counted)]
    options = "--device=cuda", "--cuda-graph", "--min-reps=20"
    outcome, case, rows = run(name, *options, *only("waiting", "counted", "compile", "plain"), extra=extra)
    assert [row.status for row in rows.values()] == ["error", "ok", "ok", "ok"], outcome.out
    assert "synchroniz" in rows["waiting"].reason
    assert (case.suite, case.passes[0].floor_failure) == (f"{name}_graphed", None)
    assert calls["forward"] < 20 <= rows["counted"].timing.seconds.samples
    assert "optimiser" in rows["counted"].kernel_seconds


def test_a_graph_needs_a_gpu(arcweld):
    outcome = arcweld("bench", "qwen3_step", "--cuda-graph", "--device=cpu")
    assert outcome.code == 2
    assert "needs a GPU for its CUDA graph" in outcome.err


def test_a_capture_adds_no_mask(monkeypatch):
    model, masks = narrow(step.qwen3_step).make_model((1, 8, 1, 256), torch.float32, CPU), []
    model.model.layers[0].register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )
    tokens = torch.arange(8)[None]
    with graphs.fixed_masks(model):
        model(tokens)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        model(tokens)
    assert masks == [None, None]


@pytest.fixture
def installed_rule(monkeypatch):
    """Gives the calls that reach a package's delta rule."""
    name, calls = "torch_chunk_gated_delta_rule", []
    plain = inspect.unwrap(unwrap_kernel(getattr(modeling_qwen3_5, name)))

    def kernel(*args, **kwargs):
        calls.append(args[0].shape)
        return plain(*args, **kwargs)

    kernel.__signature__ = inspect.signature(plain)
    monkeypatch.setitem(sys.modules, "some_kernels", types.SimpleNamespace(rule=kernel))
    decorate = hub_kernels.use_kernel_func_from_hub_with_fallback("rule", "some_kernels")
    monkeypatch.setattr(modeling_qwen3_5, name, decorate(plain))
    monkeypatch.setattr(delta_nets, "fla_refuses_backward", lambda: True)
    monkeypatch.setattr(delta_nets, "unchecked_fla", nullcontext)
    few_heads = step.qwen3_5_step.config | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    monkeypatch.setattr(step, "qwen3_5_step", replace(step.qwen3_5_step, config=few_heads))
    return calls


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_in_a_hybrid_only_the_peers_run_an_installed_rule(run, installed_rule, device):
    outcome, case, rows = run("qwen3_5_step", "--device", device, "--shape=2,32,4", *only("arcweld"))
    assert (rows["arcweld"].status, case.passes[0].floor_failure, installed_rule) == ("ok", None, []), outcome.out
    outcome, _, rows = run("qwen3_5_step", "--device", device, "--shape=2,32,1", *only("plain"))
    assert rows["plain"].status == "ok"
    assert installed_rule
    assert "turned off" in rows["plain"].reason
    assert "plain: its delta rule is" in outcome.out


def test_a_compiled_peer_runs_the_installed_rule_too(installed_rule):
    model = narrow(step.qwen3_5_step).make_model((1, 8, 1, 256), torch.float32, CPU)
    net = torch.compile(model.model.layers[0].linear_attn, backend="eager")
    with delta_nets.with_packages(model):
        net(torch.randn(1, 8, model.config.hidden_size))
    assert len(installed_rule) == 1


@pytest.mark.filterwarnings("ignore:apply. FP8 needs a Hopper GPU")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_in_fp8_is_held_to_the_error_of_fp8(run, monkeypatch, device):
    suite = narrow(step_fp8.qwen3_step_fp8, shapes=[DENSE], cpu_shapes=[DENSE])
    monkeypatch.setattr(step_fp8, suite.name, suite)
    outcome, case, rows = run(suite.name, "--device", device, *only("arcweld", "arcweld-16-bit"))
    assert [row.status for row in rows.values()] == ["ok"] * 2, outcome.out
    assert case.passes[0].floor_failure is None
    quantized, plain = (row.accuracy["grad_first"].relative_rms for row in rows.values())
    assert quantized > 2 * plain


def test_failures_are_rows_and_memory_counts_the_optimisers_state(run):
    sizes = []

    @contextmanager
    def too_large(model):
        sizes.append(4 * model.num_parameters())
        raise torch.OutOfMemoryError("Tried to allocate 9 GiB")
        yield

    @contextmanager
    def another_epsilon(model):
        model.model.norm.variance_epsilon = 1.0
        yield variants.loss_of(model)

    extra = [Variant("large", too_large, peer=True), Variant("bad", another_epsilon)]
    outcome, _, rows = run("qwen3_step", "--device", "cpu", *only("large", "bad", "arcweld"), extra=extra)
    assert [row.status for row in rows.values()] == ["out of memory", "wrong", "ok"]
    assert outcome.code == 1
    assert "OOM" in outcome.out
    assert rows["arcweld"].peak_bytes >= 4 * sizes[0]


def test_a_model_too_large_for_float64_is_timed_and_marked_unchecked(run, monkeypatch):
    def double(self):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.nn.Module, "double", double)
    outcome, _, rows = run("qwen3_step", "--device", "cpu", *only("plain"))
    assert rows["plain"].timing
    assert "Not checked" in outcome.out


def test_your_own_config_takes_tokens_lora_and_checkpointing(run, tmp_path):
    models = []
    config = tmp_path / "my-gemma-0.1" / "config.json"
    config.parent.mkdir()
    config.write_text(json.dumps(GEMMA))
    options = ["--device=cpu", "--shape=2,24", "--lora=4", "--checkpointing", *only("arcweld", "compile")]
    prepare = Training.prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Training, "prepare", lambda self, model: models.append(model) or prepare(self, model))
        outcome, case, rows = run(config, *options)
    assert (case.suite, case.shape) == ("my-gemma-0_1_step_lora4_checkpointed", [2, 24, 4])
    assert [row.status for row in rows.values()] == ["ok", "ok"], outcome.out
    trained = {name: each for name, each in models[-1].named_parameters() if each.requires_grad}
    assert len(trained) == 4 * 7 * 2
    assert all("lora" in name and 4 in each.shape for name, each in trained.items())
    assert models[-1].model.layers[0].gradient_checkpointing


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no config file"),
        ("{", "can't load"),
        ('{"model_type": "unheard_of"}', "can't load"),
        ('{"model_type": "vit"}', "no causal LM of type vit"),
    ],
)
def test_a_bad_config_is_refused(arcweld, tmp_path, content, cause):
    if content:
        (tmp_path / "model.json").write_text(content)
    outcome = arcweld("bench", tmp_path / "model.json")
    assert outcome.code == 2
    assert cause in outcome.err


def test_training_options_are_only_for_steps(arcweld):
    outcome = arcweld("bench", "rms_norm", "--lora=8")
    assert outcome.code == 2
    assert "rms_norm isn't one" in outcome.err


def test_suites_that_an_option_makes_the_same_run_once():
    suites = [step.qwen3_step_lora16, step.qwen3_step]
    (joined,) = _selection.with_training(suites, Training(lora_rank=8))
    assert joined.name == "qwen3_step_lora8"
    assert sorted(joined.shapes) == step.qwen3_step.shapes


def test_the_floor_merges_layers_that_share_an_input_and_gives_experts_one_weight():
    model = narrow(step.qwen3_moe_step).make_model((2, 32, 2, 256, 16), torch.float32, CPU)
    assert Counter(take_census(model, 2, 32, trained=True)) == {
        Product(64, 64, (32 + 4 + 4) * 16, True): 2,
        Product(64, 32 * 16, 64, True): 2,
        Product(64, 64, 16, True): 2,
        Product(8 * 64, 64, 2 * 32, True): 2,
        Product(8 * 64, 32, 64, True): 2,
        Product(64, 64, 256, True, is_head=True): 1,
        Attention(2, 32, 32, 4, 16, 16): 2,
    }


def test_the_floor_follows_sliding_windows_and_frozen_weights():
    model = replace(step.qwen3_step, config=GEMMA).make_model((1, 32, 3, 128), torch.float32, CPU)
    parts = take_census(model, 1, 32, trained=False)
    attentions = [(part.sequences, part.length) for part in parts if isinstance(part, Attention)]
    assert attentions == [(4, 8), (1, 32), (4, 8)]
    assert parts.count(Product(32, 64, 2 * 96, False)) == 3


def test_the_floor_of_a_hybrid_has_its_projections_and_no_delta_rule():
    model = narrow(step.qwen3_5_step).make_model((2, 32, 4, 256), torch.float32, CPU)
    assert Counter(take_census(model, 2, 32, trained=True)) == {
        Product(64, 64, 8192 + 4096 + 32 + 32, True): 3,
        Product(64, 4096, 64, True): 3,
        Product(64, 64, (2 * 16 + 4 + 4) * 16, True): 1,
        Product(64, 16 * 16, 64, True): 1,
        Product(64, 64, 2 * 96, True): 4,
        Product(64, 96, 64, True): 4,
        Product(64, 64, 256, True, is_head=True): 1,
        Attention(2, 32, 16, 4, 16, 16): 1,
    }


@pytest.mark.parametrize(("trained", "products"), [(True, 3), (False, 2)])
def test_the_floor_does_the_work_that_it_counts(trained, products):
    parts, parameter = [Product(8, 16, 64, trained)] * 5, torch.nn.Parameter(torch.zeros(3))
    floor = floor_step(parts, torch.optim.AdamW([parameter]), torch.float32, CPU)
    with FlopCounterMode(display=False) as counter:
        floor()
    assert counter.get_total_flops() == sum(part.flops for part in parts) == 5 * products * 2 * 8 * 16 * 64
    assert parameter.all()


def test_kernels_are_summed_by_kind_and_overlap_counts_once():
    times = [
        KernelTime("void at::native::vectorized_elementwise_kernel<8>", 20, 50),
        KernelTime("nvjet_tst_128x256_64x4_2x1_v_bz_coopA_TNT", 0, 30),
        KernelTime("triton_red_fused__scaled_dot_product_cudnn_attention_0", 25, 40),
        KernelTime("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_NNT", 100, 110),
        KernelTime("triton_tem_fused_flex_attention_0", 110, 115),
    ]
    assert kernels.seconds_by_kind(times) == {"products": 40e-9, "attention": 5e-9, "other": 20e-9}


def test_the_breakdown_is_saved_and_shown(run, monkeypatch):
    monkeypatch.setattr(Clock, "kernel_times", lambda self, action: [KernelTime("flash_fwd_kernel", 0, 1_250_000)])
    outcome, case, rows = run("qwen3_step", "--device=cpu", "--markdown", *only("plain"))
    assert case.passes[0].floor_kernel_seconds == rows["plain"].kernel_seconds == {"attention": 1.25e-3}
    assert "| attention | 1.25 | 1.25 |" in outcome.out


def test_ligers_patches_end_with_its_variant():
    pytest.importorskip("liger_kernel.transformers.monkey_patch")
    from liger_kernel.ops import fused_moe

    model = narrow(step.qwen3_step).make_model(DENSE, torch.float32, CPU)
    before, forward = dict(vars(modeling_qwen3)), modeling_qwen3.Qwen3ForCausalLM.forward
    with variants.with_tuned_liger(model):
        assert "liger" in modeling_qwen3.apply_rotary_pos_emb.__module__
        assert fused_moe.BLOCK_M_TOKEN == _peers.EXPERT_TILE_ROWS
    assert vars(modeling_qwen3) == before
    assert modeling_qwen3.Qwen3ForCausalLM.forward is forward
    assert fused_moe.BLOCK_M_TOKEN == 64


@pytest.mark.parametrize(
    ("suite", "shape", "parameters"),
    [
        (step.qwen3_step, (1, 1, 28, step.VOCAB), 1_720_574_976),
        (step.qwen3_8b_step, (1, 1, 36, step.VOCAB), 8_190_735_360),
        (step.qwen3_moe_step, (1, 1, 48, step.VOCAB, 128), 30_532_122_624),
        (step.qwen2_step, (1, 1, 28, 151_936), 1_543_714_304),
        (step.qwen2_small_step, (1, 1, 24, 151_936), 494_032_768),
        (step.llama_step, (1, 1, 28, 128_256), 3_212_749_824),
        (step.gpt_oss_step, (1, 1, 24, 201_088, 32), 20_914_757_184),
    ],
    ids=["1.7B", "8B", "30B", "Qwen2.5", "0.5B", "Llama", "gpt-oss"],
)
def test_the_models_are_the_published_ones(suite, shape, parameters):
    assert suite.make_model(shape, torch.bfloat16, torch.device("meta")).num_parameters() == parameters
