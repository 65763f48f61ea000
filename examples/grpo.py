"""Teaches a small chat model to answer sums rightly and briefly, by GRPO. It never holds a batch's logits.

python examples/grpo.py
"""

import argparse
import random
import re
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import arcweld
from arcweld.integrations.transformers import token_logps

IGNORE = -100
MAX_ANSWER_TOKENS = 14


def is_right(answer: str, total: int) -> bool:
    return re.findall(r"\d+", answer)[-1:] == [str(total)]


def sample(model: Any, tokenizer: Any, questions: list[str]) -> tuple[Tensor, Tensor]:
    """Prompts and answers as tokens, and the answers again with `IGNORE` after each one's end."""
    chats = [[{"role": "system", "content": ""}, {"role": "user", "content": question}] for question in questions]
    # The questions have equally many tokens, so no prompt needs padding.
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt").to(model.device)
    # A model's own settings may reshape its distribution, and then the answers wouldn't be the policy's.
    unshaped = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
    tokens = model.generate(**prompts, **unshaped, do_sample=True, max_new_tokens=MAX_ANSWER_TOKENS)
    answers = tokens[:, prompts.input_ids.shape[1] :]
    is_end = answers == tokenizer.eos_token_id
    return tokens, answers.masked_fill(is_end.cumsum(1) > is_end.int(), IGNORE)


def train_step(model: Any, optimizer: torch.optim.Optimizer, tokens: Tensor, target: Tensor, rewards: Tensor) -> float:
    """`rewards` is `[questions, group]`. Returns the answers' mean entropy."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    labels = torch.nn.functional.pad(target, (tokens.shape[1] - target.shape[1], 0), value=IGNORE)
    mask = labels[:, 1:] != IGNORE

    stats = token_logps(model, tokens, labels=labels)
    # Each batch gets one update, so the policy that sampled it is this one.
    arcweld.policy_loss(stats.logp, stats.logp.detach(), advantages.view(-1, 1), mask).loss.backward()

    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    assert stats.entropy is not None
    return stats.entropy[mask].mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small chat model with GRPO.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a model's name or folder")
    parser.add_argument("--device", default="cuda" if arcweld.backend("cuda") else "cpu")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--questions", type=int, default=2, help="in each step")
    parser.add_argument("--group", type=int, default=8, help="answers to each question")
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.questions < 1 or args.group < 2:
        parser.error("a step needs at least 1 question, and 2 answers to compare")

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    optimizer = torch.optim.Adam(model.to(args.device).parameters(), args.learning_rate, fused=True)

    for step in range(1, args.steps + 1):
        sums = [(random.randint(1, 5), random.randint(1, 5)) for _ in range(args.questions)]
        sums = [pair for pair in sums for _ in range(args.group)]
        tokens, target = sample(model, tokenizer, [f"What is {a} plus {b}? Be brief." for a, b in sums])
        answers = tokenizer.batch_decode(tokens[:, -target.shape[1] :], skip_special_tokens=True)
        # The reward is 1 for an answer that is right and ends in time.
        right = torch.tensor([is_right(answer, sum(pair)) for answer, pair in zip(answers, sums, strict=True)])
        rewards = (right.to(args.device) & (target == tokenizer.eos_token_id).any(1)).float()
        entropy = train_step(model, optimizer, tokens, target, rewards.view(-1, args.group))
        print(f"step {step:3}  reward {rewards.mean():.2f}  entropy {entropy:.2f}  {answers[0]!r}", flush=True)


if __name__ == "__main__":
    main()
