"""A Program's sizes, which are integer polynomials in symbols that get their values at run time."""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

_Term = tuple[tuple[str, ...], int]  # the symbols that it multiplies, and its coefficient


class Polynomial:
    """A symbolic size in canonical form. Arithmetic gives an int once no symbol is left."""

    def __init__(self, terms: Sequence[_Term], is_integer: bool = True) -> None:
        """Only a single symbol, which stands for a factor such as 1 / sqrt(n), may be a float."""
        self.terms, self.is_integer = terms, is_integer
        self.symbols = frozenset([name for names, _ in terms for name in names])
        self._text = self.spelled(str)

    def spelled(self, spell_symbol: Callable[[str], str]) -> str:
        terms = [([*map(spell_symbol, names)], k) for names, k in self.terms]
        return " + ".join(["*".join(x if x and k == 1 else [str(k), *x]) for x, k in terms])

    def __add__(self, other: "Size") -> "Size":
        return polynomial_of([*self.terms, *terms_of(other)])

    def __mul__(self, other: "Size") -> "Size":
        return polynomial_of((a + b, i * j) for a, i in self.terms for b, j in terms_of(other))

    def __sub__(self, other: "Size") -> "Size":
        return self + other * -1

    def __rsub__(self, other: int) -> "Size":
        return self * -1 + other

    __radd__, __rmul__ = __add__, __mul__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __repr__(self) -> str:
        return self._text


Size = int | Polynomial


def symbol(name: str, is_integer: bool = True) -> Polynomial:
    return Polynomial([((name,), 1)], is_integer)


def terms_of(size: Size) -> Sequence[_Term]:
    return size.terms if isinstance(size, Polynomial) else [((), size)]


def polynomial_of(terms: Iterable[_Term]) -> Size:
    total = collections.Counter[tuple[str, ...]]()
    for names, coefficient in terms:
        total[tuple(sorted(names))] += coefficient
    kept = sorted([term for term in total.items() if term[1]], reverse=True)
    return Polynomial(kept) if kept and kept[0][0] else total[()]


def value_of(size: Size, values: Mapping[str, int]) -> int:
    return sum([k * math.prod([values[x] for x in names]) for names, k in terms_of(size)])


def substituted(size: Size, name: str, value: int) -> Size:
    terms = terms_of(size)
    return polynomial_of(
        (tuple([x for x in a if x != name]), k * value ** a.count(name)) for a, k in terms
    )


class SizeTable:
    """Collects a Program's sizes, and evaluates them all with one generated function."""

    def __init__(self, symbols: Sequence[str]) -> None:
        self._symbols = symbols
        self.places: dict[Size, int] = {}

    def place_of(self, size: Size) -> int:
        return self.places.setdefault(size, len(self.places))

    @functools.cached_property
    def evaluate(self) -> Callable[[Sequence[Any]], list[Any]]:
        """Maps the symbols' values to the value of each size, at its place."""
        spell = {name: f"x[{at}]" for at, name in enumerate(self._symbols)}.__getitem__
        sizes = [x.spelled(spell) if isinstance(x, Polynomial) else str(x) for x in self.places]
        return eval(f"lambda x: [{', '.join(sizes)}]")
