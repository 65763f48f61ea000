"""A model's source file as a later release of transformers might have it."""

import importlib.util
import inspect
import sys

import pytest


def modeling(package):
    return pytest.importorskip(f"transformers.models.{package}.modeling_{package}")


def edited(package, old, new, folder, monkeypatch):
    original, path = modeling(package), folder / f"modeling_{package}.py"
    text = inspect.getsource(original)
    assert old in text
    path.write_text(text.replace(old, new))
    spec = importlib.util.spec_from_file_location(original.__name__, path)
    release = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, release)
    spec.loader.exec_module(release)
    return release
