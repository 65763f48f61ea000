"""Arcweld needs none of its hosts."""

import re
import subprocess
import sys
import tomllib
from importlib import import_module
from pathlib import Path

import pytest
import torch

from arcweld import integrations
from arcweld.integrations._imports import when_imported

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def test_importing_arcweld_imports_no_host():
    script = "import sys, arcweld; from arcweld.integrations import *; print(*sys.modules)"
    modules = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert modules >= {f"arcweld.integrations.{host}" for host in integrations.__all__}
    assert not modules & {*integrations.__all__, "accelerate", "peft"}


def test_a_module_is_patched_once_it_has_been_imported(tmp_path, monkeypatch):
    (tmp_path / "late_host.py").write_text("hook = 7")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    when_imported("late_host", lambda _: seen.append("an earlier patch"))
    when_imported("late_host", lambda module: seen.append(module.hook))
    assert not seen
    assert import_module("late_host").hook == 7
    assert seen == [7]
    when_imported("late_host", seen.append)
    assert seen == [7, sys.modules.pop("late_host")]


@pytest.mark.parametrize("host", integrations.__all__)
def test_a_missing_host_names_its_extra(monkeypatch, host):
    monkeypatch.setitem(sys.modules, host, None)
    arguments = [torch.nn.Linear(1, 1)] if host == "transformers" else []
    with pytest.raises(ModuleNotFoundError, match=re.escape(f'pip install "arcweld[{host}]"')):
        getattr(integrations, host).apply(*arguments)
    assert any(requirement.startswith(host) for requirement in PROJECT["optional-dependencies"][host])
