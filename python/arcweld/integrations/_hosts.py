"""What every integration says when its host is missing, or is a release that it doesn't know."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType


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
