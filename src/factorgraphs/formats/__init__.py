"""Model and evidence files. A format is one module and one line in `_READERS`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from factorgraphs.errors import FormatError, listing
from factorgraphs.formats import bif, json_evidence, uai
from factorgraphs.formats.text import COMPRESSED_SUFFIXES, read_text
from factorgraphs.model.graph import FactorGraph

Content = TypeVar("Content")

_READERS: dict[str, Callable[[str], FactorGraph]] = {"bif": bif.parse, "uai": uai.parse}


def read(path: str | os.PathLike[str], format: str | None = None) -> FactorGraph:
    """Read a model, compressed or not. The file's suffix gives the format, unless `format` does."""
    name = format.lower() if format else _suffix(Path(path))
    if name not in _READERS:
        cause = f"{format!r} is no known format" if format else "its name does not tell its format"
        raise FormatError(f"{path}: {cause}. The formats are {listing(_READERS)}.")
    return _parse(path, _READERS[name])


def read_evidence(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read one case from a JSON object or a UAI `.evid` file. Names and states are checked by the query."""
    return _parse(
        path,
        lambda text: (uai.parse_evidence if text.lstrip()[:1] in "0123456789#" else json_evidence.parse)(
            text
        ),
    )


def _suffix(path: Path) -> str:
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path
    return plain.suffix.lower().removeprefix(".")


def _parse(path: str | os.PathLike[str], parse: Callable[[str], Content]) -> Content:
    try:
        return parse(read_text(path))
    except FormatError as error:
        place = f"{path}, line {error.line}" if error.line else path
        raise FormatError(f"{place}: {error}", error.line) from None
