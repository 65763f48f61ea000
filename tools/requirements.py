"""Prints the requirements of one group in pyproject.toml: `base` to build and run, or the name of an extra."""

import sys
import tomllib
from pathlib import Path

# An isolated build would fetch these itself. The Makefile's incremental one doesn't.
BUILD_TOOLS = ["cmake>=3.26", "ninja"]


def main(group: str) -> None:
    config = tomllib.loads(Path("pyproject.toml").read_text())
    project = config["project"]
    base = [*config["build-system"]["requires"], *BUILD_TOOLS, *project["dependencies"]]
    print("\n".join(base if group == "base" else project["optional-dependencies"][group]))


if __name__ == "__main__":
    main(sys.argv[1])
