"""A short training step of a patched model with random weights, eagerly and as one CUDA graph.

python examples/train_graph.py
"""

import argparse
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import arcweld

QWEN2_5_0_5B = {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2}
WARMUP_STEPS = 3


def make_model(layers: int, vocab: int) -> Any:
    config = AutoConfig.for_model(
        "qwen2", **QWEN2_5_0_5B, num_hidden_layers=layers, vocab_size=vocab, tie_word_embeddings=True, use_cache=False
    )
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def train(model: Any, batches: list[torch.Tensor], *, in_graph: bool) -> tuple[list[float], float]:
    """Each step's loss, and the mean seconds of one."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True, capturable=in_graph)
    # A graph reads and writes the same memory at each replay.
    tokens, last_loss = batches[0].clone(), torch.zeros((), device=model.device)

    def step() -> None:
        # No padding and no packing. A capture can't look, and transformers would build a dense mask.
        loss = model(input_ids=tokens, labels=tokens, attention_mask={"full_attention": None}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        last_loss.copy_(loss.detach())

    for _ in range(WARMUP_STEPS):
        step()
    run = step
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        run = graph.replay

    last_loss.item()  # Waits for the GPU.
    start, losses = time.perf_counter(), []
    for batch in batches:
        tokens.copy_(batch)
        run()
        losses.append(last_loss.item())
    return losses, (time.perf_counter() - start) / len(batches)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a random model with Qwen2.5-0.5B's widths, in a CUDA graph.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if arcweld.backend("cuda") else "cpu")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--vocab", type=int, default=151_936)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    for way in ("eager", "graph") if args.device == "cuda" else ("eager",):
        torch.manual_seed(0)
        with torch.device(args.device):
            model, pair = make_model(args.layers, args.vocab), torch.randint(args.vocab, (2, 1, args.tokens))
        arcweld.integrations.transformers.apply(model)
        losses, seconds = train(model, [pair[step % 2] for step in range(args.steps)], in_graph=way == "graph")
        print(f"{way}: {1000 * seconds:.1f} ms a step; losses {[round(loss, 3) for loss in losses]}")


if __name__ == "__main__":
    main()
