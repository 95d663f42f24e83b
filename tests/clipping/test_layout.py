"""The folders of `_clipping` are stages, and each imports only from those after it."""

import re
from pathlib import Path

import pytest

from jaxattn import _clipping

STAGES = ["inputs", "jaxpr", "factors"]


@pytest.mark.parametrize("stage", STAGES)
def test_no_import_circle_joins_the_folders(stage):
    folder = Path(_clipping.__file__).parent / stage
    source = "".join(x.read_text() for x in folder.glob("*.py"))
    imported = set(re.findall(r"from jaxattn\._clipping(?:\.| import )(\w+)", source))
    assert stage in imported
    assert imported <= {*STAGES[STAGES.index(stage) :], "manual"}
