"""Distils a small chat model into a smaller one, on the teacher's own answers. The loss holds neither's logits.

python examples/distill.py
"""

import argparse
import itertools
import random
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import arcweld

QUESTIONS = ("What is {}?", "Why does {} matter?", "Explain {} to a child.", "Give one fact about {}.")
TOPICS = "steel rain music gravity bread sleep the_moon electricity a_river money a_forest chess"


def load(name: str, device: str) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokens = torch.arange(2, device=device)[None]
    with torch.no_grad():
        if not torch.allclose(model.get_output_embeddings()(hidden_states(model, tokens)), model(tokens).logits):
            raise SystemExit(f"{name} scales or caps its logits, which this program doesn't tell the loss")
    return model


def hidden_states(model: Any, tokens: Tensor, attention_mask: Tensor | None = None) -> Tensor:
    hidden: Tensor = model.base_model(tokens, attention_mask=attention_mask, use_cache=False).last_hidden_state
    return hidden


def answer(teacher: Any, tokenizer: Any, questions: list[str], length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Prompts and answers as tokens, which of those are real, and which are the answers'."""
    chats = [[{"role": "system", "content": ""}, {"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    tokens = teacher.generate(**prompts.to(teacher.device), do_sample=True, max_new_tokens=length)
    is_end = tokens[:, prompts.input_ids.shape[1] :] == tokenizer.eos_token_id
    is_answer = is_end.cumsum(1) <= is_end.int()
    is_prompt = prompts.attention_mask.bool()
    return tokens, torch.cat([is_prompt, is_answer], 1), torch.cat([torch.zeros_like(is_prompt), is_answer], 1)


def divergence(student: Any, teacher: Any, tokens: Tensor, is_real: Tensor, is_answer: Tensor, kind: str) -> Tensor:
    """The mean over the positions that predict an answer's token. The two models' widths may differ."""
    with torch.no_grad():
        teacher_hidden = hidden_states(teacher, tokens, is_real)[:, :-1]
    hidden = hidden_states(student, tokens, is_real)[:, :-1]
    head, teacher_head = student.get_output_embeddings(), teacher.get_output_embeddings()
    heads = hidden, head.weight, teacher_hidden, teacher_head.weight, head.bias, teacher_head.bias
    return arcweld.linear_distill_loss(*heads, kind=kind, mask=is_answer[:, 1:]).loss


def main() -> None:
    parser = argparse.ArgumentParser(description="Distils a chat model into a smaller one with the same vocabulary.")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a model's name or folder")
    parser.add_argument("--student", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="likewise")
    parser.add_argument("--device", default="cuda" if arcweld.backend("cuda") else "cpu")
    parser.add_argument("--kind", default="forward_kl", choices=["forward_kl", "reverse_kl", "jsd"])
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--questions", type=int, default=4, help="in each step, and held out")
    parser.add_argument("--answer-tokens", type=int, default=24)
    parser.add_argument("--learning-rate", type=float, default=3e-5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", help="a folder for the student")
    args = parser.parse_args()
    questions = [each.format(topic.replace("_", " ")) for topic, each in itertools.product(TOPICS.split(), QUESTIONS)]
    if not 1 <= args.questions <= len(questions) // 2:
        parser.error(f"--questions must be from 1 to {len(questions) // 2}")

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    random.shuffle(questions)
    tokenizer: Any = AutoTokenizer.from_pretrained(args.teacher, padding_side="left")
    teacher, student = load(args.teacher, args.device), load(args.student, args.device)
    optimizer = torch.optim.Adam(student.parameters(), args.learning_rate, fused=True)
    held_out = answer(teacher, tokenizer, questions[: args.questions], args.answer_tokens)

    @torch.no_grad()
    def report(when: str) -> None:
        print(f"{when:6}  held-out {divergence(student, teacher, *held_out, args.kind):.4f}", flush=True)

    report("before")
    for step in range(1, args.steps + 1):
        asked = random.sample(questions[args.questions :], args.questions)
        loss = divergence(student, teacher, *answer(teacher, tokenizer, asked, args.answer_tokens), args.kind)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step:3}  loss {loss.item():.4f}", flush=True)
    report("after")
    if args.save:
        student.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
