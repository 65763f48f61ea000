"""The programs in `examples/`, at small sizes."""

import json
import math
import os
import re
import runpy
import subprocess
import sys
from importlib import metadata
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.models import PRETRAINED, batch, tiny_model

EXAMPLES = Path(__file__).parents[2] / "examples"
DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.unsanitized])]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figures(output, name):
    return [float(figure) for figure in re.findall(rf"\b{name} (\S+)", output)]


def assert_learns_from_a_flat_start(losses, vocab):
    assert losses[0] == pytest.approx(math.log(vocab), abs=2e-4)
    assert all(later < earlier for earlier, later in pairwise(losses))
    assert losses[-1] < losses[0] - 1


def save_first_layers(folder, layers):
    """Of a real model, with its tokenizer."""
    AutoModelForCausalLM.from_pretrained(PRETRAINED, num_hidden_layers=layers).save_pretrained(folder)
    AutoTokenizer.from_pretrained(PRETRAINED).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    return save_first_layers(tmp_path_factory.mktemp("pretrained"), 2)


@pytest.mark.download
def test_grpo(run, pretrained):
    output = run("grpo.py", f"--model {pretrained} --device cpu --steps 2 --questions 1 --group 4")
    assert [0 <= reward <= 1 for reward in figures(output, "reward")] == [True, True]
    assert all(entropy > 0 for entropy in figures(output, "entropy"))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_grpo_step_favours_the_rewarded_answer(family):
    model = tiny_model(family)
    tokens = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 6, 7, 8]])

    def answer_logps():
        return model(tokens).logits[:, 1:-1].log_softmax(-1).gather(-1, tokens[:, 2:, None]).sum((1, 2))

    before = answer_logps()
    entropy = torch.distributions.Categorical(logits=model(tokens).logits[:, 1:-1]).entropy().mean().item()
    train_step = runpy.run_path(str(EXAMPLES / "grpo.py"))["train_step"]
    optimizer, rewards = torch.optim.SGD(model.parameters(), 0.01), torch.tensor([[0.0, 1.0]])
    assert train_step(model, optimizer, tokens, tokens[:, 2:], rewards) == pytest.approx(entropy, abs=1e-4)
    assert (answer_logps() - before).sign().tolist() == [-1, 1]


@pytest.mark.download
def test_distill(run, pretrained, tmp_path):
    models = f"--teacher {pretrained} --student {save_first_layers(tmp_path, 1)}"
    output = run("distill.py", f"{models} --device cpu --steps 2 --questions 2 --answer-tokens 4")
    before, after = figures(output, "held-out")
    assert 0 < after < before


@pytest.mark.download
def test_lora(run, pretrained, tmp_path):
    output = run("lora.py", f"--model {pretrained} --device cpu --steps 3 --questions 2 --save {tmp_path}/adapters")
    before, after = figures(output, "held-out")
    assert 0 < after < before
    assert "linear × 14" in output
    assert (tmp_path / "adapters" / "adapter_model.safetensors").is_file()


def test_distillation_counts_the_positions_that_predict_an_answer():
    student, teacher, inputs = tiny_model("llama"), tiny_model("phi", hidden_size=64), batch()
    tokens, is_real, is_answer = inputs["input_ids"], inputs["attention_mask"], inputs["labels"] != -100
    log_p, log_q = (
        each(tokens, is_real).logits[:, :-1][is_answer[:, 1:]].log_softmax(-1) for each in (student, teacher)
    )
    divergence = runpy.run_path(str(EXAMPLES / "distill.py"))["divergence"]
    loss = divergence(student, teacher, tokens, is_real, is_answer, "forward_kl")
    torch.testing.assert_close(loss, (log_q.exp() * (log_q - log_p)).sum(-1).mean())


@pytest.mark.parametrize("device", DEVICES)
def test_decode_graph(run, device):
    output = run("decode_graph.py", f"--device {device} --layers 2 --heads 2 --vocab 1000 --steps 8")
    decoded = dict(re.findall(r"(\w+): .* tokens \[(.*)\]", output))
    assert list(decoded) == (["eager", "graph"] if device == "cuda" else ["eager"])
    assert len(set(decoded.values())) == 1
    assert len(set(decoded["eager"].split(", "))) > 4


@pytest.mark.parametrize("device", DEVICES)
def test_train_graph(run, device):
    output = run("train_graph.py", f"--device {device} --layers 1 --vocab 256 --tokens 8 --steps 3")
    losses = {way: json.loads(values) for way, values in re.findall(r"(\w+): .* losses (.*)", output)}
    assert list(losses) == (["eager", "graph"] if device == "cuda" else ["eager"])
    for each in losses.values():
        assert each[2] < each[1] > each[0], "the warm-up has learnt only the first batch"
        assert each == pytest.approx(losses["eager"], abs=0.05)


@pytest.mark.parametrize("device", DEVICES)
def test_vocab_parallel(run, monkeypatch, device):
    """One rank runs in this process, and two under torchrun."""
    sizes = f"--device {device} --vocab 1001 --width 128 --tokens 64 --steps 6"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    alone = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with mock.patch.dict(os.environ, alone):
        losses = figures(run("vocab_parallel.py", sizes), "loss")
    assert_learns_from_a_flat_start(losses, vocab=1001)
    if device == "cpu" or torch.cuda.device_count() > 1:
        torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
        command = [sys.executable, *torchrun.split(), EXAMPLES / "vocab_parallel.py", *sizes.split()]
        output = subprocess.check_output(command, text=True, timeout=180)
        assert figures(output, "loss") == pytest.approx(losses, abs=2e-4 if device == "cpu" else 2e-2)


@pytest.mark.parametrize("device", DEVICES)
def test_a_cpp_project_uses_the_installed_package(device, tmp_path):
    package = metadata.distribution("arcweld").locate_file("arcweld")
    options = [f"-DCMAKE_PREFIX_PATH={package}", f"-DWITH_CUDA={device == 'cuda'}", "-DCMAKE_CXX_FLAGS=-Wall -Werror"]
    subprocess.run(["cmake", "-S", EXAMPLES / "cpp", "-B", tmp_path, *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)

    output = subprocess.check_output([tmp_path / "train_head"], text=True)
    assert f"on {device}" in output
    assert_learns_from_a_flat_start(figures(output, "loss"), vocab=1000)
    libraries = re.findall(r"^\s*(\S+)", subprocess.check_output(["ldd", tmp_path / "train_head"], text=True), re.M)
    assert f"libarcweld.so.{metadata.version('arcweld').rpartition('.')[0]}" in libraries
    assert not [name for name in libraries if re.search("python|torch|tvm", name)]
