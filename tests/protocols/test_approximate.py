"""The 32-bit ring and the approximate functions of a training step, at the edges of their ranges."""

import numpy as np
import pytest
import torch
from scipy import special
from support.cluster import secret
from support.sweeps import slow_except

from parties.engine import approximate, ring32
from parties.engine.arithmetic import multiply, open_masked, truncate
from parties.engine.bilinear import ELEMENTWISE
from parties.engine.fixed import Fixed
from parties.engine.shared import Shared
from parties.tensor import SecretTensor, crypten

UNIT = 2.0**-approximate.PRECISION
pytestmark = pytest.mark.parametrize("parties", slow_except([2, 3, 8], 2, 3))


def scattered(session, values):
    """Uniform shares, without an opening."""
    if session.is_dealer:
        return Shared(session, np.zeros_like(values))
    return Shared(session, values * session.is_leader + session.zero(values.shape).astype(values.dtype))


def as_product(values, requires_grad=False):
    """As a layer gives them: not yet truncated. And the leaf that they come from."""
    leaf = secret(values, requires_grad=requires_grad)
    return leaf * secret(1), leaf


def edges(bits):
    top, random = (1 << bits) - 1, np.random.default_rng(bits)
    return np.concatenate([np.repeat([-top, -1, 0, 1, top], 400), random.integers(-top, top, 2000)])


def test_widening_and_a_half_opening_are_exact(clusters, parties):
    narrow, wide = edges(30), edges(62) >> 20 << 20

    def program(session):
        (first,) = ring32.widened(scattered(session, narrow.astype(np.int32)))
        (second,) = truncate((scattered(session, wide), 20))
        open_masked(second)
        return [own.share for own in (first, second, multiply(first, second, ELEMENTWISE))]

    first, second, product = np.sum(clusters(parties).in_session(program)[:-1], axis=0)
    np.testing.assert_array_equal([first, second, product], [narrow, wide >> 20, narrow * (wide >> 20)])


@pytest.mark.parametrize("factor", [1, 2.0**-11, 2.0**-30])
def test_a_rough_step_is_unbiased_and_half_a_unit_off_for_each_party(clusters, parties, factor):
    values = np.round(np.append(np.random.default_rng(0).normal(size=20_000), [-1023.9, 1023.9]) * 2**20) / 2**20

    def program():
        SecretTensor.settle(steps := [secret(values) * secret(0.75 + 2**-18) * factor], approximately=True)
        return steps[0]

    errors = (clusters(parties).compute(program) - values * (0.75 + 2**-18) * factor) * 2**20
    assert np.abs(errors).max() <= parties / 2
    assert abs(errors.mean()) < 0.04


def test_relu_and_its_gradient(clusters, parties):
    random = np.random.default_rng(0)
    values = np.concatenate([[-16383, 16383, 0], random.normal(size=3000), np.arange(-64, 64) * UNIT])
    gradient = np.append([16383, -16383], random.normal(size=len(values) - 2))

    def program():
        with crypten.enable_grad():
            inputs, leaf = as_product(values, True)
            found = inputs.approximate_relu()
        found.backward(secret(gradient))
        return found, leaf.grad

    (found, slopes), error = clusters(parties).compute(program), (parties / 2 + 0.1) * UNIT
    np.testing.assert_allclose(found, values.clip(0), atol=error, rtol=0)
    assert found.min() == 0
    np.testing.assert_allclose(slopes, gradient * (found > 0), atol=error, rtol=0)


@pytest.mark.parametrize("factor", [1, 2.0**-12, 2.0**-15, 2.0**-40])
def test_a_narrow_product_keeps_its_digits_at_any_learning_rate(clusters, parties, factor):
    random = np.random.default_rng(0)
    left, right = np.round(random.normal(size=(2, 64, 64)) * 2**20) / 2**20

    def program():
        product = ring32.narrow_matmul((secret(left) * factor).number, secret(right).number, 20)
        SecretTensor.settle(steps := [SecretTensor(product)], approximately=True)
        return steps[0]

    errors = (clusters(parties).compute(program) - left @ right * factor) * 2**20
    assert np.abs(errors).max() < (parties + 1) / 2 + 0.02
    assert abs(errors.mean()) < 0.06


def test_dense_layers_beside_a_relu_agree_with_torch(clusters, parties):
    random = np.random.default_rng(0)
    shapes = [(50, 6), (9, 6), (9,), (4, 9), (4,)]
    values = [np.round(random.normal(size=shape) * 2**20) / 2**20 for shape in shapes]
    values[0][:3] *= 1500  # Outliers, whose activations come near the end of the range.
    gradient = np.round(random.normal(size=(50, 4)) * 2**20) / 2**20

    def program():
        with crypten.enable_grad():
            weights = [secret(own, requires_grad=True) for own in values[1:]]
            hidden = secret(values[0]).dense_layer(*weights[:2], before_relu=True).approximate_relu()
            outputs = hidden.dense_layer(*weights[2:], after_relu=True)
        outputs.backward(secret(gradient) * 2.0**-10)
        SecretTensor.settle(steps := [weight.grad for weight in weights], approximately=True)
        return outputs, *steps

    inputs, *weights = (torch.tensor(own, requires_grad=True) for own in values)
    expected = torch.nn.functional.linear(torch.nn.functional.linear(inputs, *weights[:2]).relu(), *weights[2:])
    expected.backward(torch.tensor(gradient) * 2.0**-10)
    outputs, *steps = clusters(parties).compute(program)
    np.testing.assert_allclose(outputs, expected.detach(), atol=5 * parties * UNIT, rtol=0)
    for step, weight in zip(steps, weights, strict=True):
        np.testing.assert_allclose(step, weight.grad, atol=5 * parties * UNIT, rtol=0)


def test_sigmoid(clusters, parties):
    repeated = np.repeat([-9, -3, 3, 7], 4000)
    values = np.concatenate(
        [np.linspace(-20, 20, 4000), np.repeat([-2e6, 2e6, -9480, 9480, -15.99, -15, 14.01, 15.99], 50), repeated]
    )
    weights = np.arange(len(values)) % 5 > 0

    def program():
        return SecretTensor(approximate.sigmoid(as_product(values)[0].number, secret(weights).number))

    errors = clusters(parties).compute(program) - special.expit(values) * weights
    assert np.abs(errors).max() < 2e-4
    assert np.abs(errors[-len(repeated) :].reshape(-1, 4000).mean(1)).max() < 3e-6


@pytest.mark.parametrize("classes", [3, 10, approximate.MAX_SOFTMAX_CLASSES, approximate.MAX_SOFTMAX_CLASSES + 1])
def test_the_gradient_of_cross_entropy(clusters, parties, classes):
    random = np.random.default_rng(classes)
    logits = random.normal(size=(6, 40, classes)) * np.array([0, 0.1, 1, 5, 30, 1e4])[:, None, None]
    logits = (logits + random.normal(0, 100, (6, 40, 1))).clip(-3999, 3999).reshape(-1, classes)
    target = np.eye(classes)[random.integers(classes, size=240)] * (np.arange(240) % 7 > 0)[:, None]

    def program():
        with crypten.enable_grad():
            inputs, leaf = as_product(logits, True)
            inputs.cross_entropy(secret(target), skip_forward=True, approximately=True).backward(0.3)
        return leaf.grad

    plain = torch.tensor(logits, requires_grad=True)
    torch.nn.functional.cross_entropy(plain, torch.tensor(target), reduction="sum").backward()
    np.testing.assert_allclose(clusters(parties).compute(program) * 240 / 0.3, plain.grad, atol=2e-4, rtol=0)


def test_a_rough_sum(clusters, parties):
    left, right = np.round(np.random.default_rng(0).uniform(-30, 30, (2, 5000)) * 2**20) / 2**20
    found = clusters(parties).compute(
        lambda: SecretTensor.approximate_sum([secret(left) * secret(right), secret(left)], 20)
    )
    np.testing.assert_allclose(found, left * right + left, atol=parties * 2.0**-20, rtol=0)


def test_any_word_is_confined_and_has_a_bounded_sigmoid(clusters, parties):
    """Private training rests on both. The words near the wrap are those that two comparisons disagree on."""
    near = 2**31 + np.arange(-70_000, 70_000, 37)
    given = np.concatenate([np.random.default_rng(0).integers(-(2**63), 2**63 - 1, 4000), near << 21, near << 28])

    def program():
        values = SecretTensor(Fixed(scattered(secret(0).number.ring.session, given[:, None]), 36, 20))
        return values.confined(-2, 2, 16)[0], values.approximate_probabilities(secret(np.ones((len(given), 1))))

    confined, chances = clusters(parties).compute(program)
    assert (confined.min(), confined.max()) == (-2, 2)
    assert np.abs(chances - 0.5).max() < 0.501
