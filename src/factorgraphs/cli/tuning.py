"""The options of the approximate methods, as flags."""

from argparse import SUPPRESS, ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields

from factorgraphs.errors import ModelError, listing
from factorgraphs.model import methods
from factorgraphs.model.approximations import Approximation
from factorgraphs.model.methods import Elimination, JunctionTree, Method

METHODS = {
    name: kind for name, kind in methods.METHODS.items() if issubclass(kind, Elimination | Approximation)
}
"""The optimisers have a command of their own."""
_OPTIONS: dict[str, tuple[type, str]] = {
    "seconds": (float, "the time allowed"),
    "max_entries": (int, "the most entries of any table"),
    "i_bound": (int, "the most variables of any table"),
    "weighted": (bool, "whether mini-buckets are weighted; if not, one pass each way"),
    "strong": (bool, "whether real variables are eliminated before discrete ones"),
    "schedule": (str, "flooding, sequential or residual"),
    "damping": (float, "the weight that an old message keeps"),
    "tolerance": (float, "stop once the residual is below this"),
    "max_iterations": (int, "stop after so many iterations"),
    "samples": (int, "how many to draw"),
    "particles": (int, "how many points stand for each variable"),
    "chains": (int, "how many chains share the samples"),
    "burn_in": (int, "the sweeps that each chain discards"),
    "seed": (int, "makes the random choices repeatable"),
}


def add_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("options of the approximate methods")
    for name, (kind, meaning) in _OPTIONS.items():
        if kind is bool:
            group.add_argument(_flag(name), action=BooleanOptionalAction, default=SUPPRESS, help=meaning)
            continue
        metavar = {int: "N", float: "X", str: "NAME"}[kind]
        group.add_argument(_flag(name), type=kind, default=SUPPRESS, metavar=metavar, help=meaning)


def chosen_method(options: Namespace) -> Method:
    given = {name: value for name, value in vars(options).items() if name in _OPTIONS}
    method = options.method or JunctionTree.name
    for name in given:
        takers = [each for each, kind in METHODS.items() if name in (field.name for field in fields(kind))]
        if method not in takers:
            raise ModelError(f"{_flag(name)} is no option of {method}. It needs --method {listing(takers)}.")
    return METHODS[method](**given)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
