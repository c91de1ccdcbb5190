"""Downloads the wheels that an offline x86-64 Linux host lacks for the hardware check.

Run `python -m benchmarks.download_wheels --installed=FILE --output_directory=DIRECTORY` on a
machine that has a package index. FILE is the host's `pip list --format=json`.
"""

import collections
import importlib.metadata
import json
import pathlib
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence

from absl import app, flags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

_INSTALLED = flags.DEFINE_string("installed", None, "The host's `pip list --format=json`.")
_OUTPUT_DIRECTORY = flags.DEFINE_string("output_directory", None, "Receives the wheels.")
_PYTHON_VERSION = flags.DEFINE_string("python_version", "3.12", "The host's Python version.")
_PEERS = flags.DEFINE_list(
    "peers",
    # FLA's backward pass needs tilelang on Hopper, and FlashQLA brings it.
    ["fla-core", "flash-qla", "jax-linear-attention"],
    "The packages to time beside this library.",
)

_TEST_REQUIREMENTS = ("hypothesis", "pytest")
# These must match the host's driver, so its own builds stay.
_HOST_PACKAGES = ("jax", "jaxlib", "torch", "triton")
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(35, 16, -1)]


def main(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected argument {argv[1]!r}.")
    try:
        packages = json.loads(pathlib.Path(str(_INSTALLED.value)).read_bytes())
        installed = {str(canonicalize_name(x["name"])): x["version"] for x in packages}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"--installed must be the output of `pip list --format=json`: {error!r}")
    project = tomllib.loads((pathlib.Path(__file__).parents[1] / "pyproject.toml").read_text())
    requirements = [*project["project"]["dependencies"], *_TEST_REQUIREMENTS, *_PEERS.value]
    directory = pathlib.Path(str(_OUTPUT_DIRECTORY.value))
    wheels = list(download_missing(requirements, installed, directory, _PYTHON_VERSION.value))
    print(*(wheel.name for wheel in wheels), sep="\n")
    print(f"{len(wheels)} wheels, {sum(x.stat().st_size for x in wheels) / 1e6:.0f} MB")


def download_missing(
    requirements: Iterable[str],
    installed: Mapping[str, str],
    directory: pathlib.Path,
    python_version: str,
) -> Iterator[pathlib.Path]:
    """Yields a wheel for each requirement, direct or not, that `installed` does not satisfy."""
    environment = {"python_version": python_version, "python_full_version": f"{python_version}.0"}
    environment |= {
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": "x86_64",
    }
    pending, downloaded = collections.deque(map(Requirement, requirements)), set()
    directory.mkdir(parents=True, exist_ok=True)
    while pending:
        requirement = pending.popleft()
        name = canonicalize_name(requirement.name)
        if name in downloaded or (name in installed and installed[name] in requirement.specifier):
            continue
        if name in _HOST_PACKAGES:
            print(f"The host lacks {requirement}, which is not downloaded.", file=sys.stderr)
            continue
        downloaded.add(name)
        wheel = _download_wheel(f"{name}{requirement.specifier}", directory, python_version)
        for dependency in _read_dependencies(wheel):
            scopes = (environment | {"extra": extra} for extra in ("", *requirement.extras))
            if dependency.marker is None or any(map(dependency.marker.evaluate, scopes)):
                pending.append(dependency)
        yield wheel


def _download_wheel(requirement: str, directory: pathlib.Path, python_version: str) -> pathlib.Path:
    """Replaces any other version in `directory`, since pip refuses to install two."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", requirement]
    command += ["--only-binary=:all:", f"--python-version={python_version}"]
    command += [f"--platform={name}" for name in (*_PLATFORMS, "manylinux2014_x86_64")]
    with tempfile.TemporaryDirectory(dir=directory) as temporary:
        if subprocess.run([*command, f"--dest={temporary}"]).returncode:
            sys.exit(f"pip found no wheel of {requirement} for Python {python_version}.")
        (wheel,) = pathlib.Path(temporary).iterdir()
        for other in directory.glob("*.whl"):
            if parse_wheel_filename(other.name)[0] == parse_wheel_filename(wheel.name)[0]:
                other.unlink()
        return wheel.replace(directory / wheel.name)


def _read_dependencies(wheel: pathlib.Path) -> list[Requirement]:
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (x for x in zipfile.Path(archive).iterdir() if x.name.endswith(".dist-info"))
        return list(map(Requirement, importlib.metadata.PathDistribution(metadata).requires or ()))


if __name__ == "__main__":
    flags.mark_flags_as_required([_INSTALLED, _OUTPUT_DIRECTORY])
    app.run(main)
