import operator
import random

from dparrays.graph.symbols import Symbols, resolved

FUNCTIONS = [operator.add, operator.sub, operator.mul, operator.mul, operator.floordiv, operator.mod, max]


def arithmetic(seed, sizes):
    """With branches, which become guards."""
    draw, values = random.Random(seed), list(sizes)
    for _ in range(8):
        a, b = draw.sample([*values[-3:], draw.choice([-2, 0, 1, 2, 4, 6])], 2)
        function = draw.choice(FUNCTIONS)
        values.append(a if function in (operator.floordiv, operator.mod) and b == 0 else function(a, b))
    return values


def test_a_tape_gives_pythons_integers_wherever_its_guards_pass():
    passed = 0
    for seed in range(400):
        symbols = Symbols([5, 12])
        sizes = arithmetic(seed, symbols.given)
        for numbers in ([5, 12], [7, 30], [12, 5], [6, 6]):
            if (values := symbols.evaluate(numbers)) is not None:
                assert list(resolved(sizes, values)) == arithmetic(seed, numbers)
                passed += numbers != [5, 12]
    assert 600 < passed < 1200


def test_a_padded_convolution_keeps_its_size():
    (size,) = Symbols([56]).given
    assert (size + 2 - 3) // 1 + 1 is size
    assert size * 64 * size is size * size * 8 * 8
