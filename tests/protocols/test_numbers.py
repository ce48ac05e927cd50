"""Values at which fixed-point libraries are known to go wrong, and seeded sweeps to the edges of each range."""

import numpy as np
import pytest
from scipy import special
from support.cluster import secret

from parties.engine import arithmetic, comparison
from parties.engine.fixed import LIMIT
from parties.engine.inputs import share_known
from parties.engine.ring import encode
from parties.tensor import crypten, words_known_to_parties

UNIT = 2.0**-20


@pytest.fixture
def compute(clusters):
    return clusters(3).compute


def test_a_negative_product_is_exact_every_time(compute):
    products = compute(lambda: (secret(np.full(5000, -4)) * secret(np.full(5000, 0.5))).at(20))
    assert set(products) == {-2}


def test_a_negative_number_decodes(compute):
    assert compute(lambda: secret(-100.999)) == pytest.approx(-100.999, abs=UNIT)


@pytest.mark.parametrize(("precision", "largest"), [(16, 2300), (20, 2047)])
def test_large_products_are_never_more_than_a_unit_off(compute, precision, largest):
    random = np.random.default_rng(0)
    left, right = encode(random.uniform(1800, largest, (2, 400_000)) * random.choice([-1, 1], (2, 400_000)), precision)
    first, second = np.ldexp(left, -precision), np.ldexp(right, -precision)
    products = compute(lambda: (secret(first, precision) * secret(second, precision)).at(precision))
    errors = np.ldexp((encode(products, precision) << precision) - left * right, -precision)
    assert np.abs(errors).max() < 1
    assert abs(errors.mean()) < 0.005


@pytest.mark.parametrize("precision", [20, 40])
@pytest.mark.parametrize(
    ("operation", "argument", "right"),
    [
        ("reciprocal", 254, 1 / 254),
        ("reciprocal", 50_000, 0.00002),
        ("log", 260, np.log(260)),
        ("sqrt", 250, np.sqrt(250)),
        ("inv_sqrt", 0.0001, 100),
        ("sigmoid", 520, 1),
        ("sigmoid", -520, 0),
    ],
)
def test_functions_far_from_one(compute, precision, operation, argument, right):
    value = compute(lambda: getattr(secret(argument, precision), operation)())
    # At 20 bits, 0.0001 is itself 0.14% off.
    assert value == pytest.approx(right, **({"rel": 1e-3, "abs": 2 * UNIT} if precision == 20 else {"rel": 1e-7}))


def test_softmax_of_far_and_of_many_logits(compute):
    far, many = compute(lambda: [secret([0, 520]).softmax(0), secret(np.full(300, 3.3)).softmax(0)])
    assert far == pytest.approx([0, 1], abs=4 * UNIT)
    assert many == pytest.approx(np.full(300, 1 / 300), abs=4 * UNIT)
    assert many.sum() == pytest.approx(1, abs=1e-3)


def test_a_large_cross_entropy(compute):
    assert compute(lambda: secret([[0, 20]]).cross_entropy(secret([[1, 0]]))) == pytest.approx(20, abs=1e-5)


def test_the_mean_of_bits(compute):
    assert compute(lambda: (secret([1, 2, -1, 3]) > 0).mean()) == 0.75


def test_a_tiny_learning_rate_moves_the_weights(compute):
    def program():
        weight = secret(np.zeros(2000), requires_grad=True)
        with crypten.enable_grad():
            (weight * 0.7).sum().backward()
        step = weight.grad * 1e-5
        crypten.optim.SGD([weight], lr=1e-5).step()
        return step, weight

    step, weight = compute(program)
    assert step == pytest.approx(np.full(2000, 7e-6), rel=1e-5)
    assert weight.mean() == pytest.approx(-7e-6, rel=0.01)


def test_a_mean_over_70000_and_its_gradient(compute):
    def program():
        values = secret(np.full(70_000, 1000.5), requires_grad=True)
        with crypten.enable_grad():
            mean = values.mean()
            mean.backward()
        return mean, values.grad

    mean, gradient = compute(program)
    assert mean == pytest.approx(1000.5, rel=1e-6)
    np.testing.assert_allclose(gradient, 1 / 70_000, rtol=1e-5)


@pytest.mark.parametrize("precision", [20, 30, 40])
def test_functions_over_their_whole_domains(compute, precision):
    random, unit = np.random.default_rng(precision), 2.0**-precision
    wide = np.concatenate([2 ** random.uniform(-19, 21.99, 300), 2.0 ** np.arange(-19, 22)])
    wide = np.round(wide / unit) * unit
    both = np.concatenate([random.uniform(-20, 20, 500), wide, -wide, [-16, 16, 16 - unit, -16 - unit]])
    cases = {
        "reciprocal": (np.concatenate([wide, -wide]), lambda x: 1 / x),
        "inv_sqrt": (wide, lambda x: x**-0.5),
        "sqrt": (wide, np.sqrt),
        "log": (wide, np.log),
        "sigmoid": (both, special.expit),
    }
    inputs = {name: values for name, (values, _) in cases.items()}
    results = compute(lambda: {name: getattr(secret(values, precision), name)() for name, values in inputs.items()})
    for name, (values, function) in cases.items():
        tolerance = max(4 * unit, 1.2e-7 if name == "sigmoid" else 2.0**-27)
        np.testing.assert_allclose(results[name], function(values), rtol=tolerance, atol=tolerance, err_msg=name)


def test_precise_products_up_to_the_limit(compute):
    random = np.random.default_rng(0)
    left = 2 ** random.uniform(-20, 21, 5000) * random.choice([-1, 1], 5000)
    right = np.clip(LIMIT / 2 / left * random.random(5000), -LIMIT / 2.1, LIMIT / 2.1)
    left, right = (np.ldexp(encode(side, 40), -40) for side in (left, right))
    np.testing.assert_allclose(compute(lambda: secret(left, 40) * secret(right, 40)), left * right, 1e-15, 2.0**-38)


def ring_input(session, values):
    # Adding zero drops the input's own opening.
    return share_known(session, 0, values).linear(lambda x: x + 0)


@pytest.mark.parametrize("parties", [2, 5])
def test_truncation_and_comparison_at_the_edges_of_the_ring(clusters, parties):
    random = np.random.default_rng(parties)
    widths, shifts = [4, 7, 20, 24, 25, 33, 44, 64], [1, 20, 32, 33, 62]

    def edges(bits):
        top = (1 << bits) - 1
        near = [sign * (1 << power) + step for power in range(bits) for sign in (-1, 1) for step in (-1, 0, 1)]
        return np.clip([*near, top, -top, *random.integers(-top, top, 301, endpoint=True)], -top, top)

    compared, shifted = {width: edges(width - 1) for width in widths}, edges(62)

    def program(session):
        zero = np.zeros(1, np.int64)
        bits = [comparison.below(ring_input(session, compared[width]), zero, width).value() for width in widths]
        quotients = arithmetic.truncate(*((ring_input(session, shifted), shift) for shift in shifts))
        return [np.array(result.share) for result in bits + quotients]

    results = [sum(shares) for shares in zip(*clusters(parties).in_session(program)[:-1], strict=True)]
    for width, bits in zip(widths, results, strict=False):
        np.testing.assert_array_equal(bits[0], compared[width] < 0)
    for shift, quotient in zip(shifts, results[len(widths) :], strict=True):
        assert set(quotient - (shifted >> shift)) <= {0, 1}


def test_sorting_every_small_size(compute):
    rows = [np.random.default_rng(size).integers(-9, 9, (1, 3, size)) for size in range(1, 20)]
    for given, result in zip(rows, compute(lambda: [secret(row).sort_by_first() for row in rows]), strict=True):
        np.testing.assert_array_equal(result, np.sort(given))


@pytest.mark.parametrize("precision", [0, 12, 16])
def test_any_word_is_tamed(clusters, precision):
    words = np.append(np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 5000), [-(2**63), 2**63 - 1, 2**62])

    def program():
        wrapped_into_range = words_known_to_parties(words, 44).wrapped_into_range(precision)
        return wrapped_into_range + 0, wrapped_into_range.clamp(-2, 2)

    wrapped_into_range, clamped = clusters(3).compute(program)
    assert np.abs(wrapped_into_range).max() < 2**21
    assert (clamped == wrapped_into_range.clip(-2, 2)).all()
