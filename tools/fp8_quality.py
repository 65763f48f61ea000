"""What FP8 costs in accuracy. The text is Python's own manual and sources, so nothing but a model is downloaded.

python tools/fp8_quality.py errors MODEL       each product's error on a pretrained model, beside other recipes
python tools/fp8_quality.py perplexity MODEL
python tools/fp8_quality.py train              a small model's loss after 1,000 steps, beside bf16 with several seeds
"""

import json
import sysconfig
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import torch
import transformers
import typer
from torch import Tensor

import arcweld
from arcweld.integrations.transformers import apply

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MANUAL = "\n".join(topics.values())
SCALES = {
    "rows": lambda x: x.abs().amax(1, keepdim=True) / 448,
    "rows, powers of two": lambda x: (x.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2(),
    "tensor": lambda x: x.abs().max() / 448,
}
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
def perplexity(model: str, sequences: int = 8, length: int = 512, bf16: bool = DEVICE == "cuda") -> None:
    network, tokens = load(model, sequences, length, torch.bfloat16 if bf16 else torch.float32)
    for precision in (None, "fp8"):
        apply(network, keep_logits=False, precision=precision)
        with torch.no_grad():
            print(f"{precision or network.dtype}: {network(tokens, labels=tokens).loss.exp():.3f}")


@app.command()
def train(
    steps: int = 1000, seeds: int = 3, width: int = 256, layers: int = 4, batch: int = 32, curves: Path | None = None
) -> None:
    """On bytes, with fp32 parameters under autocast. A seed sets the weights and the batches."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = bytearray(b"".join([MANUAL.encode(), *(each.read_bytes() for each in sources)]))
    windows = torch.frombuffer(text, dtype=torch.uint8).to(DEVICE).unfold(0, 256, 256).long()
    held_out = torch.arange(len(windows), device=DEVICE) % 64 == 0
    trained, tested = windows[~held_out], windows[held_out][: 8 * batch]
    sizes = {"vocab_size": 256, "hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model("llama", **sizes, num_attention_heads=width // 64, use_cache=False)
    factory: Any = transformers.AutoModelForCausalLM
    histories = {}
    for name, precision in (("bf16", None), ("fp8", "fp8")):
        for seed in range(seeds):
            torch.manual_seed(seed)
            model, losses = factory.from_config(config).to(DEVICE), []
            apply(model, precision=precision)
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
                print(f"{name}, seed {seed}: held-out loss {model(tested, labels=tested).loss:.4f}", flush=True)
            histories[f"{name}, seed {seed}"] = torch.stack(losses).tolist()
    if curves:
        curves.write_text(json.dumps(histories))


if __name__ == "__main__":
    app()
