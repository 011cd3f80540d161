from hypothesis import given
from hypothesis import strategies as st

from attnfast.program.sizes import SizeTable, symbol, value_of

EXPRESSIONS = st.recursive(
    st.sampled_from(["a", "b", "0", "1", "3"]),
    lambda inner: st.builds("({} {} {})".format, inner, st.sampled_from("+-*"), inner),
)
SYMBOLS = {name: symbol(name) for name in "ab"}


@given(EXPRESSIONS, st.integers(0, 99), st.integers(0, 99))
def test_a_polynomial_has_the_value_of_its_expression(expression, a, b):
    size, table = eval(expression, dict(SYMBOLS)), SizeTable("ab")
    place = table.place_of(size)
    assert value_of(size, {"a": a, "b": b}) == table.evaluate([a, b])[place] == eval(expression)


@given(EXPRESSIONS, EXPRESSIONS, EXPRESSIONS)
def test_equal_polynomials_compare_equal(x, y, z):
    x, y, z = (eval(expression, dict(SYMBOLS)) for expression in (x, y, z))
    assert len({x * (y + z), z * x + y * x}) == 1 and type(x - x) is int
