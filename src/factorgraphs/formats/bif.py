"""The Bayesian Interchange Format, as bnlearn, JavaBayes, pgmpy and pyAgrum write it.

    variable wet { type discrete [ 2 ] { no, yes }; }
    probability ( wet | rain ) { (no) 0.9, 0.1; default 0.2, 0.8; }

A `table` entry lists the whole table, with the child varying slowest and the last parent fastest.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from factorgraphs.arrays import Floats
from factorgraphs.errors import FormatError, ModelError, did_you_mean
from factorgraphs.formats.text import NotANumber, excerpt, line_of, weights
from factorgraphs.model.categorical import BadRow, Categorical
from factorgraphs.model.graph import FactorGraph
from factorgraphs.model.snapshot import DirectedCycle
from factorgraphs.model.variables import Variable

MAX_DEFAULTED_ENTRIES = 1 << 22
"""How many table entries the `default` rows of one file may stand for, beyond the file's own length."""

_FLAGS = re.IGNORECASE | re.DOTALL
_QUOTED = r'"[^"\n]*+"'
_IGNORED = re.compile(
    rf"""{_QUOTED}
    | (?P<blank> //[^\n]*+ | /\*.*?(?:\*/|\Z) )
    | (?P<before>[{{;]) (?P<property> (?:\s|//[^\n]*+|/\*(?:(?!\*/).)*+\*/)*+ property[\s"] (?:{_QUOTED}|[^;{{}}]|\{{[^;{{}}]*+\}})*+ ) (?=;)""",
    _FLAGS | re.VERBOSE,
)
_BLOCK = re.compile(
    rf'\s*+(network|variable|probability)\b((?:{_QUOTED}|[^{{}}"]++)*+)'
    rf'\{{((?:{_QUOTED}|[^{{}}"]++|\{{(?:{_QUOTED}|[^{{}}"]++)*+\}})*+)\}}[\s;]*+',
    _FLAGS,
)
_TYPE = re.compile(r"[\s;]*+type\s++discrete\s*+\[\s*+(\d{1,9})\s*+\]\s*+\{(.*)\}[\s;]*+", _FLAGS)
_ENTRY = re.compile(
    rf'[\s;]*+(?:\(((?:{_QUOTED}|[^;"()]++|\([^;()]*+\))*+)\)|(table|default)\b|)([^;]++)', _FLAGS
)
_WORD = re.compile(r'"([^"\n]*)"|([^\s,"]+)')
_FIELD = re.compile(r'"([^"\n]*)"|([^\s,"](?:[^,"]*[^\s,"])?)')


class _Block(NamedTuple):
    """The place of a block's keyword, what follows it, and the place of the text between its braces."""

    position: int
    header: str
    body_from: int
    body_to: int


def parse(text: str) -> FactorGraph:
    return _Reader(text).read()


class _Reader:
    def __init__(self, text: str) -> None:
        if "/" in text or "property" in text.lower():
            text = _IGNORED.sub(_blanked, text)
        self._text = text
        self._graph = FactorGraph()
        self._variables: dict[str, Variable] = {}
        self._defaults_left = MAX_DEFAULTED_ENTRIES + len(text)

    def _error(self, position: int, message: str) -> FormatError:
        start = len(self._text) - len(self._text[position:].lstrip("; \t\n"))
        return FormatError(message, line_of(self._text, min(start, len(self._text.rstrip()))))

    def read(self) -> FactorGraph:
        blocks: dict[str, list[_Block]] = {"network": [], "variable": [], "probability": []}
        for keyword, block in self._blocks():
            blocks[keyword].append(block)
        if not blocks["variable"]:
            raise FormatError("the file declares no variable.")
        declared_at, table_at = {}, {}
        try:
            for block in blocks["variable"]:
                declared_at[self._declare(block)] = block.position
            for block in blocks["probability"]:
                child = self._add_table(block)
                if child in table_at:
                    raise ModelError(f"{child!r} has a second probability block.")
                table_at[child] = block.position
            for name in declared_at.keys() - table_at.keys() and declared_at:
                if name not in table_at:
                    raise self._error(
                        declared_at[name], f"{name!r} has no probability block. Is the file cut short?"
                    )
            self._graph.snapshot()
        except DirectedCycle as error:
            raise self._error(table_at[error.child], str(error)) from None
        except ModelError as error:
            raise self._error(block.position, str(error)) from None
        return self._graph

    def _blocks(self) -> Iterator[tuple[str, _Block]]:
        text, position = self._text, 0
        while match := _BLOCK.match(text, position):
            yield match[1].lower(), _Block(match.start(1), match[2].strip(), *match.span(3))
            position = match.end()
        if rest := text[position:].strip():
            if re.match(r"(network|variable|probability)\b", rest, _FLAGS):
                problem = f"the block {excerpt(rest)} is not closed, or has a stray brace or quote. Is the file cut short?"
            else:
                problem = f"expected a network, variable or probability block, found {excerpt(rest)}."
            raise self._error(position, problem)

    def _declare(self, block: _Block) -> str:
        name = block.header.strip('"')
        match = _TYPE.fullmatch(self._text, block.body_from, block.body_to)
        if not match:
            found = excerpt(self._text[block.body_from : block.body_to])
            raise self._error(
                block.body_from, f"{name!r} needs 'type discrete [ n ] {{ states }};', not {found}."
            )
        states = _names(match[2], int(match[1]))
        if len(states) != int(match[1]):
            raise self._error(
                block.body_from, f"{name!r} declares {match[1]} states and lists {len(states)}."
            )
        self._variables[name] = self._graph.discrete(name, states)
        return name

    def _family(self, header: str) -> list[Variable]:
        """The child, then its parents."""
        if not (header.startswith("(") and header.endswith(")")):
            raise ModelError(f"expected 'probability ( child | parents )', found {excerpt(header)}.")
        inside = header[1:-1]
        names = [a or b for a, b in _FIELD.findall(inside if inside.count('"') else inside.replace("|", ","))]
        if not all(name in self._variables for name in names):
            names = [a or b for a, b in re.findall(r'"([^"\n]*)"|([^\s,|"]+)', inside)]
        for name in names or [""]:
            if name not in self._variables:
                raise ModelError(f"{name!r} is not declared.{did_you_mean(name, self._variables)}")
        return [self._variables[name] for name in names]

    def _add_table(self, block: _Block) -> str:
        child, *parents = self._family(block.header)
        entries = _ENTRY.findall(self._text[block.body_from : block.body_to].rstrip("; \t\n"))
        try:
            table, origin = self._assemble(child, parents, entries)
            try:
                self._graph.add(Categorical(child, table, given=parents))
            except BadRow as error:
                row = np.ravel_multi_index(error.index, table.shape[:-1]) if parents else 0
                raise _BadEntry(origin[row], str(error)) from None
        except _BadEntry as error:
            matches = _ENTRY.finditer(self._text, block.body_from, block.body_to)
            raise self._error(
                next(itertools.islice(matches, error.entry, None)).start(), str(error)
            ) from None
        return child.declaration.name

    def _assemble(
        self, child: Variable, parents: list[Variable], entries: list[tuple[str, str, str]]
    ) -> tuple[Floats, list[int]]:
        """The table, and for each of its rows the entry that gave it."""
        size, shape = child.cardinality, [parent.cardinality for parent in parents]
        row_count = math.prod(shape)
        lookups = [(parent.declaration.domain.positions, parent.cardinality) for parent in parents]
        words: list[str] = []
        entry_of_given: list[int] = []  # For each row of numbers in `words`.
        given_for_row: dict[int, int] = {}
        default = None
        for entry, (states, keyword, listed) in enumerate(entries):
            values = listed.replace(",", " ").split()
            is_whole = not states and keyword.lower() != "default"
            if len(values) != (wanted := size * row_count if is_whole else size):
                raise _BadEntry(
                    entry,
                    f"{child.name!r} needs {wanted:,} numbers here, not {len(values):,}: {excerpt(listed)}.",
                )
            known = len(given_for_row)
            if states:
                given_for_row[_row_number(entry, states, parents, lookups)] = len(entry_of_given)
                is_new = len(given_for_row) > known
            elif is_whole:
                if parents and not keyword:
                    raise _BadEntry(entry, f"expected a row, 'table' or 'default', found {excerpt(listed)}.")
                values = [word for row in range(row_count) for word in values[row::row_count]]
                given_for_row |= {row: len(entry_of_given) + row for row in range(row_count)}
                is_new = not known
            else:
                default, is_new = len(entry_of_given), default is None
            if not is_new:
                raise _BadEntry(entry, f"this row of {child.name!r} is given twice.")
            words += values
            entry_of_given += [entry] * (len(values) // size)
        if len(given_for_row) < row_count:
            self._allow_default(child, parents, given_for_row, default)
        try:
            given = weights(words).reshape(-1, size)
        except NotANumber as error:
            raise _BadEntry(
                entry_of_given[error.index // size], f"in the table of {child.name!r}, {error}"
            ) from None
        source = np.full(row_count, default or 0)
        source[list(given_for_row)] = list(given_for_row.values())
        return given[source].reshape(*shape, size), np.array(entry_of_given)[source].tolist()

    def _allow_default(
        self, child: Variable, parents: list[Variable], rows: dict[int, int], default: int | None
    ) -> None:
        if default is None:
            missing = next(row for row in itertools.count() if row not in rows)
            states = next(
                itertools.islice(itertools.product(*(parent.states for parent in parents)), missing, None)
            )
            raise ModelError(
                f"{child.name!r} has no " + (f"row for ({', '.join(states)})." if parents else "table.")
            )
        entries = child.cardinality * math.prod(parent.cardinality for parent in parents)
        self._defaults_left -= entries
        if self._defaults_left < 0:
            raise ModelError(
                f"the table of {child.name!r} would have {entries:,} entries, far more than the file holds. "
                f"Default rows may stand for {MAX_DEFAULTED_ENTRIES:,} entries in all."
            )


class _BadEntry(Exception):
    """A fault in the `entry`-th statement of a probability block."""

    def __init__(self, entry: int, message: str) -> None:
        super().__init__(message)
        self.entry = entry


def _row_number(
    entry: int, states: str, parents: list[Variable], lookups: list[tuple[dict[object, int], int]]
) -> int:
    row = 0
    try:
        for label, (positions, count) in zip(states.split(", "), lookups, strict=True):
            row = row * count + positions[label]
    except (KeyError, ValueError):  # Spaced or quoted in another way, or wrong.
        labels = _names(states, len(parents))
        if len(labels) != len(parents):
            raise _BadEntry(
                entry, f"({states}) should name {len(parents)} states, one for each parent."
            ) from None
        row = 0
        for label, parent in zip(labels, parents, strict=True):
            try:
                row = row * parent.cardinality + parent.declaration.domain.position(label, parent.name)
            except ModelError as error:
                raise _BadEntry(entry, str(error)) from None
    return row


def _names(text: str, count: int) -> list[str]:
    """Names between commas, which may hold spaces; or, if that is not `count` of them, between spaces."""
    fields = [quoted or plain for quoted, plain in _FIELD.findall(text)]
    return (
        fields
        if len(fields) == count or "," in text
        else [quoted or plain for quoted, plain in _WORD.findall(text)]
    )


def _blanked(match: re.Match[str]) -> str:
    """Comments and properties become their line breaks, so that line numbers hold."""
    if match.lastgroup is None:
        return match[0]
    return (match["before"] or " ") + "\n" * match[0].count("\n")
