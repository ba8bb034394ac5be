"""The table of rules, and what a rule is told of its node."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from ortrocm.shapes.facts import Facts

# A rule takes a Step and the node's inputs. None stands for an output that it does not know.
Function = Callable[..., Facts | tuple[Facts | None, ...]]
F = TypeVar("F", bound=Function)


@dataclass
class Conditions:
    """What the rules have found so far that a padded run must respect."""

    limit: float = math.inf  # The axis may be no longer than this.
    splits: bool = True  # No slice along the axis depends on another, or on its own place.
    ordinary: bool = False  # The feed's numbers must be of a moderate size, and its masks binary.


@dataclass
class Step:
    operator: str
    attributes: dict[str, Any]
    outputs: int
    opset: int
    half: bool  # Floats are compiled as fp16.
    conditions: Conditions

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def limit_to(self, size: int) -> None:
        self.conditions.limit = min(self.conditions.limit, size)

    def forbid_splitting(self) -> None:
        self.conditions.splits = False

    def axes(self, given: Facts | None) -> list[int]:
        """Later opsets take as an input what earlier ones take as an attribute."""
        return given.integers() if given else list(self.get("axes", ()))


class Rule(NamedTuple):
    function: Function
    attributes: frozenset[str]  # A node with any other is refused.
    size_inputs: Collection[int]  # Only these inputs may hold N as a value.


RULES: dict[str, Rule] = {}


def rule(
    operators: str, attributes: str = "", size_inputs: Collection[int] = ()
) -> Callable[[F], F]:
    def register(function: F) -> F:
        for operator in operators.split():
            RULES[operator] = Rule(function, frozenset(attributes.split()), size_inputs)
        return function

    return register
