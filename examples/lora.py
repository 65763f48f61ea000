"""Teaches a small chat model a fixed form of answer, by LoRA. Its adapters run inside their layers' products.

python examples/lora.py
"""

import argparse
import random
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import arcweld

IGNORE = -100
CAPITALS = """France:Paris Japan:Tokyo Italy:Rome Spain:Madrid Egypt:Cairo Canada:Ottawa Peru:Lima Kenya:Nairobi
    Norway:Oslo Greece:Athens Poland:Warsaw Ireland:Dublin Austria:Vienna Portugal:Lisbon Cuba:Havana Sweden:Stockholm
    Germany:Berlin Russia:Moscow China:Beijing Thailand:Bangkok Finland:Helsinki Hungary:Budapest Chile:Santiago"""
HELD_OUT = 4


def prompt(tokenizer: Any, country: str) -> list[int]:
    chat = [{"role": "system", "content": ""}, {"role": "user", "content": f"What is the capital of {country}?"}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def make_batch(tokenizer: Any, facts: list[list[str]], device: str) -> dict[str, Tensor]:
    """Only the answers have labels. The padding follows them, so it needs no mask."""
    tokens, labels = [], []
    for country, capital in facts:
        question = prompt(tokenizer, country)
        answer = tokenizer.encode(f'{{"country": "{country}", "capital": "{capital}"}}{tokenizer.eos_token}')
        tokens.append(torch.tensor(question + answer))
        labels.append(torch.tensor([IGNORE] * len(question) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(tokens, True).to(device), "labels": pad(labels, True, IGNORE).to(device)}


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a chat model with LoRA, to answer in JSON.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or folder")
    parser.add_argument("--device", default="cuda" if arcweld.backend("cuda") else "cpu")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--questions", type=int, default=4, help="in each step")
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="a folder for the adapters")
    args = parser.parse_args()
    facts = [each.split(":") for each in CAPITALS.split()]
    held_out, facts = facts[:HELD_OUT], facts[HELD_OUT:]
    if not 1 <= args.questions <= len(facts):
        parser.error(f"--questions must be from 1 to {len(facts)}")

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    config = LoraConfig(r=args.rank, lora_alpha=2 * args.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(model.to(args.device), config)
    print(arcweld.integrations.transformers.apply(model))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], args.learning_rate)

    @torch.no_grad()
    def report(when: str) -> None:
        loss = model.eval()(**make_batch(tokenizer, held_out, args.device)).loss
        question = torch.tensor([prompt(tokenizer, held_out[0][0])], device=args.device)
        tokens = model.generate(question, attention_mask=torch.ones_like(question), do_sample=False, max_new_tokens=16)
        answer = tokenizer.decode(tokens[0, question.shape[1] :], skip_special_tokens=True)
        print(f"{when:6}  held-out {loss:.4f}  {answer!r}", flush=True)

    report("before")
    model.train()
    for step in range(1, args.steps + 1):
        loss = model(**make_batch(tokenizer, random.sample(facts, args.questions), args.device), use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
    report("after")
    if args.save:
        model.save_pretrained(args.save)


if __name__ == "__main__":
    main()
