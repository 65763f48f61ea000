"""Prints one group of requirements: `run`, `base` to build and run, `verl`, or an extra in pyproject.toml."""

import sys
import tomllib
from pathlib import Path

# An isolated build would fetch these itself. The Makefile's incremental one doesn't.
BUILD_TOOLS = ["cmake>=3.26", "ninja"]
# The release that the tests run on. The extra of this name takes any.
VERL = ["verl==0.9.1"]


def main(group: str) -> None:
    config = tomllib.loads(Path("pyproject.toml").read_text())
    run = config["project"]["dependencies"]
    base = [*config["build-system"]["requires"], *BUILD_TOOLS, *run]
    groups = config["project"]["optional-dependencies"] | {"run": run, "base": base, "verl": VERL}
    print("\n".join(groups[group]))


if __name__ == "__main__":
    main(sys.argv[1])
