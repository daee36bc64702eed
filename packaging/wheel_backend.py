"""The build backend: Maturin's, with the `rucx` program and `libucp.so.0` added to the wheel."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import maturin
from maturin import (
    build_editable,
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

# These become `bin/` and `lib/rucx/` of the environment, so the program finds its library as in any other package.
PLACES = {"rucx": "scripts/rucx", "libucp.so": "data/lib/rucx/libucp.so.0"}


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    name: str = maturin.build_wheel(wheel_directory, config_settings, metadata_directory)
    built = _build_workspace()
    with tempfile.TemporaryDirectory() as folder:
        _wheel_tool("unpack", "--dest", folder, Path(wheel_directory, name))
        (tree,) = Path(folder).iterdir()
        for file, place in PLACES.items():
            target = tree / f"{tree.name}.data" / place
            target.parent.mkdir(parents=True)
            shutil.copy(built[file], target)
        _wheel_tool("pack", "--dest-dir", wheel_directory, tree)
    return name


def _build_workspace() -> dict[str, Path]:
    """Returns the files that Cargo has made, by name."""
    command = ["cargo", "build", "--locked", "--release", "--workspace", "--exclude", "rucx-python"]
    command += ["--message-format", "json-render-diagnostics"]
    messages = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()
    paths = (Path(file) for message in messages for file in json.loads(message).get("filenames", []))
    return {path.name: path for path in paths}


def _wheel_tool(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "wheel", *arguments], check=True)
