"""Evidence as a JSON object: a state, null, or `{"likelihood": weights}` for each name."""

import json
from typing import Any

from factorgraphs.errors import FormatError, ModelError
from factorgraphs.model.evidence import Likelihood


def parse(text: str) -> dict[str, Any]:
    try:
        case = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise FormatError(f"this is neither JSON ({error.msg}) nor UAI evidence.", error.lineno) from None
    except (RecursionError, ValueError) as error:
        raise FormatError(str(error)) from None
    if not isinstance(case, dict):
        raise FormatError('JSON evidence is one object, such as {"wet": "yes"}.')
    return {name: _soft(name, value) if isinstance(value, dict) else value for name, value in case.items()}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if members.setdefault(name, value) != value:
            raise ValueError(f"{name!r} is given twice, with different values.")
    return members


def _soft(name: str, value: dict[str, Any]) -> Likelihood:
    if list(value) != ["likelihood"]:
        raise FormatError(f'soft evidence on {name!r} is written {{"likelihood": [0.8, 0.2]}}.')
    try:
        return Likelihood(value["likelihood"])
    except ModelError as error:
        raise FormatError(f"{name!r}: {error}") from None
