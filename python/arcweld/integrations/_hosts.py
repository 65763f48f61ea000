"""What the integrations share: finding a host, refusing one whose hook has changed, and stopping a bad run."""

import inspect
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from types import ModuleType

import torch
from torch import Tensor


def import_host(host: str) -> ModuleType:
    """Imports the package `host`, which the extra of the same name installs."""
    if find_spec(host) is None:
        raise ModuleNotFoundError(
            f'arcweld.integrations.{host} needs {host}, which is not installed: pip install "arcweld[{host}]"',
            name=host,
        )
    return import_module(host)


def unknown_release(host: str, difference: str) -> RuntimeError:
    """The error for a release whose hook isn't the one we know. `difference` says what was found."""
    version = import_module(host).__version__
    return RuntimeError(f"arcweld.integrations.{host} doesn't support {host} {version}: {difference}")


def require_function(host: str, path: str, parameters: str) -> None:
    """Raises unless `path`, as "module:name", has a `forward` whose parameters after the context are `parameters`."""
    import_host(host)
    try:
        forward = resolve_name(path).forward
    except (ImportError, AttributeError) as error:
        raise unknown_release(host, f"{path} can't be loaded: {error}") from error
    found = ", ".join(list(inspect.signature(forward).parameters)[1:])
    if found != parameters:
        raise unknown_release(host, f"{path} must take ({parameters}), but takes ({found})")


def stop_at_bad_labels(labels: Tensor, vocab: int, ignore_index: int) -> None:
    """A device assertion, as in PyTorch's loss. On a GPU the ops only give NaN, which `Trainer`'s logs hide."""
    if labels.is_cuda:
        is_valid = (labels.clamp(0, vocab - 1) == labels) | (labels == ignore_index)
        torch._assert_async(is_valid.all(), "a label is outside the vocabulary")
