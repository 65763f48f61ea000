"""Trains a head whose vocabulary is cut over the ranks. The losses are the same for any number of ranks.

torchrun --standalone --nproc-per-node 2 examples/vocab_parallel.py
"""

import argparse
import os

import torch
import torch.distributed as dist

import arcweld


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a vocabulary-parallel head, under torchrun.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if arcweld.backend("cuda") else "cpu")
    parser.add_argument("--vocab", type=int, default=50257)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    if args.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Shards may be uneven. Making one is a collective, so do it once.
    start, end = args.vocab * rank // ranks, args.vocab * (rank + 1) // ranks
    shard = arcweld.VocabShard(None, start, end - start, args.vocab)
    weight = torch.zeros(shard.size, args.width, device=args.device, requires_grad=True)

    # Every rank has the same tokens, and its own copy of the layers below the head.
    torch.manual_seed(0)
    features = torch.randn(args.tokens, args.width).to(args.device)
    target = torch.randint(args.vocab, (args.tokens,)).to(args.device)
    body = torch.nn.Linear(args.width, args.width).to(args.device)
    optimizer = torch.optim.Adam([weight, *body.parameters()], lr=5e-3)

    for step in range(1, args.steps + 1):
        with torch.autocast(args.device, torch.bfloat16, enabled=args.device == "cuda"):
            loss = arcweld.linear_cross_entropy(body(features), weight, target, shard=shard)
        # This sums the hidden states' gradient over the ranks, so the copies of the body stay equal.
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
