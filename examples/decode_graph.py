"""Greedy decoding with a random gated-delta model, one CUDA graph replay for each token. The CPU runs it eagerly.

python examples/decode_graph.py
"""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import arcweld

HEAD_SIZE = 128
CAPTURE_WARMUP_STEPS = 3


class Layer(nn.Module):
    """The gated delta rule and a SwiGLU MLP. `pool` holds a state for each slot."""

    pool: Tensor

    def __init__(self, heads: int, slots: int) -> None:
        super().__init__()
        width = heads * HEAD_SIZE
        self.sizes = [width, width, width, heads, heads]
        self.project_in = nn.Linear(width, sum(self.sizes), bias=False)
        self.project_out = nn.Linear(width, width, bias=False)
        self.gate_up = nn.Linear(width, 6 * width, bias=False)
        self.down = nn.Linear(3 * width, width, bias=False)
        self.A_log, self.dt_bias = nn.Parameter(torch.randn(heads) - 3), nn.Parameter(torch.randn(heads))
        self.register_buffer("pool", torch.zeros(slots, heads, HEAD_SIZE, HEAD_SIZE))

    def forward(self, x: Tensor, residual: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        *qkv, a, b = self.project_in(x).split(self.sizes, -1)
        q, k, v = (part.unflatten(-1, (-1, HEAD_SIZE)) for part in qkv)
        mixed = arcweld.gdn_decode(q, k, v, a, b, self.A_log, self.dt_bias, self.pool, state_layout="vk", slots=slots)
        x, residual = arcweld.add_rms_norm(self.project_out(arcweld.rms_norm(mixed).flatten(-2)), residual)
        return arcweld.add_rms_norm(self.down(arcweld.gated_activation(self.gate_up(x))), residual)


class Model(nn.Module):
    def __init__(self, layers: int, heads: int, vocab: int, slots: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab, heads * HEAD_SIZE)
        self.layers = nn.ModuleList(Layer(heads, slots) for _ in range(layers))
        self.head = nn.Linear(heads * HEAD_SIZE, vocab, bias=False)

    def forward(self, tokens: Tensor, slots: Tensor) -> Tensor | None:
        """The likeliest token to follow each of `tokens`, which is `[batch, 1]`."""
        residual = self.embedding(tokens)
        x = arcweld.rms_norm(residual)
        for layer in self.layers:
            x, residual = layer(x, residual, slots)
        # Only the argmax is used, so any valid target will do.
        return arcweld.linear_token_stats(x, self.head.weight, tokens, entropy=False, argmax=True).argmax


def capture(step: Callable[[], None]) -> Callable[[], None]:
    """A function that replays `step` on the same tensors, with whatever they hold by then."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(CAPTURE_WARMUP_STEPS):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Decodes with a random gated-delta model, in a CUDA graph.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if arcweld.backend("cuda") else "cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=8)
    parser.add_argument("--vocab", type=int, default=32768)
    parser.add_argument("--steps", type=int, default=32)
    args = parser.parse_args()

    torch.manual_seed(0)
    with torch.device(args.device):
        model = Model(args.layers, args.heads, args.vocab, slots=2 * args.batch)
        # A server would write new tokens and slots into these between replays, with a slot of -1 for an idle row.
        tokens, slots = torch.randint(args.vocab, (args.batch, 1)), torch.randperm(2 * args.batch)[: args.batch]
    first_tokens = tokens.clone()
    for parameter in model.parameters():
        parameter.data = parameter.to(torch.bfloat16 if args.device == "cuda" else torch.float32)

    def step() -> None:
        tokens.copy_(model(tokens, slots))

    ways = {"eager": step, "graph": capture(step)} if args.device == "cuda" else {"eager": step}
    for name, run in ways.items():
        tokens.copy_(first_tokens)
        for pool in model.buffers():
            pool.zero_()
        start, decoded = time.perf_counter(), []
        for _ in range(args.steps):
            run()
            decoded.append(tokens[0].item())
        print(f"{name}: {1000 * (time.perf_counter() - start) / args.steps:.3f} ms a step; tokens {decoded}")


if __name__ == "__main__":
    main()
