"""What FP8 costs in accuracy. The text is Python's own manual and sources, so nothing but a model is downloaded.

python tools/fp8_quality.py errors MODEL       each product's error on a pretrained model, beside other recipes
python tools/fp8_quality.py perplexity MODEL
python tools/fp8_quality.py train              a small model's loss after 1,000 steps, beside bf16 with several seeds
python tools/fp8_quality.py plot CURVES IMAGE  draws what `train --curves` saved

A MODEL is a name on the Hugging Face Hub, or a folder.
"""

import json
import multiprocessing
import sysconfig
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import torch
import transformers
import typer
from matplotlib.figure import Figure
from torch import Tensor

import arcweld
from arcweld.integrations.transformers import apply

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
USUAL_DTYPE = "bfloat16" if DEVICE == "cuda" else "float32"
MANUAL = "\n".join(topics.values())
SCALES = {
    "rows": lambda x: x.abs().amax(1, keepdim=True) / 448,
    "rows, powers of two": lambda x: (x.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2(),
    "tensor": lambda x: x.abs().max() / 448,
}
STEPS_IN_A_POINT = 10
app = typer.Typer(help=__doc__, add_completion=False)


def load(name: str, sequences: int, length: int, dtype: torch.dtype) -> tuple[Any, Tensor]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer(MANUAL, verbose=False).input_ids[: sequences * length], device=DEVICE)
    return model.to(DEVICE), tokens.view(sequences, length)


def rounded(x: Tensor, recipe: str) -> Tensor:
    scales: Tensor = SCALES[recipe](x).clamp(min=1e-30)
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def error_by_row(result: Tensor, truth: Tensor) -> float:
    """Of the rows that aren't zero."""
    norms = truth.double().norm(dim=1)
    return float(((result - truth).double().norm(dim=1) / norms)[norms > 0].square().mean().sqrt())


@app.command()
def errors(model: str, every: int = 7) -> None:
    network, tokens = load(model, 2, 512, torch.float32)
    network.requires_grad_(False).enable_input_require_grads()
    seen = []
    for layer in network.base_model.layers[::every].modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda layer, inputs, out: seen.append((layer.weight, inputs[0], out)))
    upstreams = torch.autograd.grad(network(tokens, labels=tokens).loss, [out for *_, out in seen])
    table = defaultdict(list)
    for (parameter, inputs, _), gradient in zip(seen, upstreams, strict=True):
        x, weight, upstream = (each.detach().flatten(0, -2) for each in (inputs, parameter, gradient))
        leaves = x.clone().requires_grad_(), weight.clone().requires_grad_()
        out = arcweld.linear(*leaves, precision="fp8")
        operands = {"forward": (x, weight), "grad_x": (upstream, weight.T), "grad_weight": (upstream.T, x.T)}
        results = out.detach(), *torch.autograd.grad(out, leaves, upstream)
        for (product, (a, b)), ours in zip(operands.items(), results, strict=True):
            others = {recipe: rounded(a, recipe) @ rounded(b, recipe).T for recipe in SCALES}
            for recipe, result in (others | {"arcweld": ours}).items():
                table[product, recipe].append(error_by_row(result, a @ b.T))
    print(f"{len(seen)} layers: the mean error, and the worst layer's ratio to scales by row")
    for (product, recipe), values in table.items():
        worst = max(own / plain for own, plain in zip(values, table[product, "rows"], strict=True))
        print(f"{product:12}{recipe:21}{fmean(values):.2%}  {worst:.2f}")


@app.command()
def perplexity(model: str, sequences: int = 8, length: int = 512, dtype: str = USUAL_DTYPE) -> None:
    network, tokens = load(model, sequences, length, getattr(torch, dtype))
    for precision in (None, "fp8"):
        layers = len(apply(network, keep_logits=False, precision=precision).fp8)
        with torch.no_grad():
            print(f"{network.dtype}, {layers} layers in FP8: {network(tokens, labels=tokens).loss.exp():.3f}")


def train_one(steps: int, width: int, layers: int, batch: int, precision: str, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join([MANUAL.encode(), *(each.read_bytes() for each in sources)]))
    windows = torch.frombuffer(text, dtype=torch.uint8).to(DEVICE).unfold(0, 256, 256).long()
    held_out = torch.arange(len(windows), device=DEVICE) % 64 == 0
    trained, tested = windows[~held_out], windows[held_out][: 8 * batch]
    sizes = {"vocab_size": 256, "hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model("llama", **sizes, num_attention_heads=width // 64, use_cache=False)
    factory: Any = transformers.AutoModelForCausalLM
    torch.manual_seed(seed)
    model, losses = factory.from_config(config).to(DEVICE), []
    apply(model, precision="fp8" if precision == "fp8" else None)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.1, cycle_momentum=False)
    for rows in torch.randint(len(trained), (steps, batch)).to(DEVICE):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(trained[rows], labels=trained[rows]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16):
        final = float(model(tested, labels=tested).loss)
    points = [round(float(each.mean()), 4) for each in torch.stack(losses).cpu().split(STEPS_IN_A_POINT)]
    return {"precision": precision, "seed": seed, "held_out": round(final, 4), "losses": points}


@app.command()
def train(
    steps: int = 1000, seeds: int = 3, width: int = 256, layers: int = 4, batch: int = 32, curves: Path | None = None
) -> None:
    """On bytes, with fp32 parameters under autocast. A seed sets the weights and the batches.

    Such a model is bound by the host, so each run has a process of its own.
    """
    run = partial(train_one, steps, width, layers, batch)
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(run, precision, seed) for precision in ("bf16", "fp8") for seed in range(seeds)]
        runs = [each.result() for each in futures]
    if curves:
        device = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
        settings = {"device": device, "steps": steps, "width": width, "layers": layers, "batch": batch}
        curves.write_text(json.dumps(settings | {"runs": runs}) + "\n")
    bf16, fp8 = ([each["held_out"] for each in runs if each["precision"] == name] for name in ("bf16", "fp8"))
    print(f"Held-out loss by seed: bf16 {bf16}, FP8 {fp8}")
    spread = (max(bf16) - min(bf16)) / fmean(bf16)
    print(f"FP8's mean is {fmean(fp8) / fmean(bf16) - 1:+.2%} from bf16's, whose seeds span {spread:.2%}")


@app.command()
def plot(curves: Path, image: Path) -> None:
    """The training loss, and each run's distance from bf16's mean."""
    saved = json.loads(curves.read_text())
    losses = torch.tensor([run["losses"] for run in saved["runs"]])
    mean = losses[[run["precision"] == "bf16" for run in saved["runs"]]].mean(0)
    steps = (torch.arange(1, len(mean) + 1) * STEPS_IN_A_POINT).clamp(max=saved["steps"])
    figure = Figure((9, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for run, curve in zip(saved["runs"], losses, strict=True):
        label, color = ("bf16", "tab:blue") if run["precision"] == "bf16" else ("FP8", "tab:orange")
        left.plot(steps, curve, color=color, linewidth=1, label=None if run["seed"] else label)
        right.plot(steps, 100 * (curve / mean - 1), color=color, linewidth=1)
    for axes, title in ((left, "Training loss, a line for each seed"), (right, "Above bf16's mean, in %")):
        axes.set(title=title, xlabel="Step")
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    left.legend(title=saved["device"], frameon=False)
    figure.savefig(image, dpi=90)


if __name__ == "__main__":
    app()
