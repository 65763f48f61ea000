"""Prints each token's log-prob under a pretrained language model, and the text's perplexity.

python examples/score_text.py "The capital of France is Paris."
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import arcweld
from arcweld.integrations.transformers import token_logps


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Scores a text under a pretrained language model.")
    parser.add_argument("text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or folder")
    parser.add_argument("--device", default="cuda" if arcweld.backend("cuda") else "cpu")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    token_ids = tokenizer(args.text, return_tensors="pt").input_ids.to(args.device)
    length = token_ids.shape[1]
    if length < 2:
        parser.error(f"the text must have at least 2 tokens, but has {length}")
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    if length > model.config.max_position_embeddings:
        parser.error(f"the model takes {model.config.max_position_embeddings} tokens, but the text has {length}")

    logps = token_logps(model.to(args.device), token_ids, entropy=False).logp[0]
    for token_id, logp in zip(token_ids[0, 1:].tolist(), logps.tolist(), strict=True):
        print(f"{logp:9.4f}  {tokenizer.decode(token_id)!r}")
    print(f"perplexity {(-logps.mean()).exp():.4f} over {len(logps)} tokens")


if __name__ == "__main__":
    main()
