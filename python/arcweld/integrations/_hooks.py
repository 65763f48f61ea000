"""Checks that a host's autograd function is the one that an integration stands in for."""

import inspect
from pkgutil import resolve_name

from arcweld.integrations._hosts import import_host, unknown_release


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
