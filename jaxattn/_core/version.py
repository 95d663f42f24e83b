"""The version of both packages, which is written only in pyproject.toml."""

import importlib.metadata
import tomllib
from pathlib import Path


def find_version(root: Path = Path(__file__).parents[2]) -> str:
    """Returns the version of the packages that lie in the folder `root`."""
    # A checkout comes first, because it hides any release that is installed beside it.
    try:
        project = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]
        if project["name"] == "jaxattn":
            return project["version"]
    except (OSError, ValueError, KeyError):
        pass  # There is no such file, or it is another project's.
    try:
        return importlib.metadata.version("jaxattn")
    except importlib.metadata.PackageNotFoundError:
        return "0+unknown"  # The folders were copied without their metadata.


__version__ = find_version()
