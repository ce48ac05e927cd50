"""Every operation of the tensor type, and its gradient, against torch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as functional
from support.cluster import NodeError, secret
from support.sweeps import slow_except

from parties.tensor import SecretTensor, crypten

RANDOM = np.random.default_rng(0)


def grid(values):
    """Values that the engine holds exactly, so that differences are the operation's own."""
    return np.round(values * 2**16) / 2**16


def signed(*shape):
    return grid(RANDOM.uniform(0.1, 4, shape) * RANDOM.choice([-1, 1], shape))


def positive(*shape):
    return grid(np.exp(RANDOM.uniform(-1, 6, shape)))


A, B, ROW, MATRIX = signed(4, 5), signed(4, 5), signed(5), signed(5, 3)
PUBLIC = torch.tensor(RANDOM.normal(size=(5, 5)))
CLASSES = np.eye(5)[[0, 3, 3, 1]] * [[1], [1], [0], [1]]
BITS, WEIGHTS = RANDOM.integers(2, size=(4, 5)), np.array([[1], [0], [1], [1]])
IMAGES = signed(2, 2, 4, 5)


def const(like, values):
    return secret(values, like.number.precision) if isinstance(like, SecretTensor) else torch.tensor(values).double()


def settled(x, y):
    SecretTensor.settle(parts := [x * y / 1024, y / 3])
    return parts[0] + parts[1]


# name: (inputs, the operation, torch's spelling of it if that differs)
DIFFERENTIABLE = {
    "add": ([A, ROW], lambda x, y: x + y + 0.5 + PUBLIC[:4]),
    "sub": ([A, ROW], lambda x, y: 1 - (x - y - 2)),
    "neg": ([A], lambda x: -x),
    "mul": ([A, ROW], lambda x, y: x * y),
    "mul public": ([A], lambda x: 3 * x * 0.37 * PUBLIC[:4]),
    "mul itself": ([A], lambda x: x * x + x),
    "square": ([A], lambda x: x.square()),
    "div": ([A, positive(5)], lambda x, y: x / y + x / 7),
    "rdiv": ([A + 5 * np.sign(A)], lambda x: 2 / x),
    "matmul": ([A, MATRIX], lambda x, y: x @ y),
    "matmul public": ([A], lambda x: x @ PUBLIC),
    "sum": ([A], lambda x: x.sum(0) + x.sum(1, keepdim=True) + x.sum()),
    "mean": ([A], lambda x: x.mean(0) + x.mean(1, keepdim=True) + x.mean()),
    "t": ([A], lambda x: x.t()),
    "transpose": ([signed(2, 3, 4)], lambda x: x.transpose(0, 2)),
    "reshape": ([A], lambda x: x.reshape(2, -1)),
    "squeeze": ([A], lambda x: x.unsqueeze(1).squeeze(1).unsqueeze(0).squeeze()),
    "expand": ([ROW], lambda x: x.expand((3, 5))),
    "index": ([A], lambda x: x[1:, 2] + x[np.array([0, 0, 3]), 1]),
    "cat": ([A, B], lambda x, y: crypten.cat([x, y * x], 1), lambda x, y: torch.cat([x, y * x], 1)),
    "clone": ([A], lambda x: x.clone()),
    "at": ([A], lambda x: x.at(30), lambda x: x),
    "masked": ([A], lambda x: x.masked(), lambda x: x),
    "relu": ([np.append(A, 0)], lambda x: x.relu()),
    "amax": ([signed(3, 7)], lambda x: x.amax(1), lambda x: x.amax(1, keepdim=True)),
    "conv2d": (
        [IMAGES, signed(3, 2, 3, 2)],
        lambda x, w: x.conv2d(w, (2, 1), (1, 0)),
        lambda x, w: functional.conv2d(x, w, None, (2, 1), (1, 0)),
    ),
    "avg_pool2d": (
        [IMAGES],
        lambda x: x.avg_pool2d(2) + x.avg_pool2d(3, 2, (1, 0)),
        lambda x: functional.avg_pool2d(x, 2) + functional.avg_pool2d(x, 3, 2, (1, 0)),
    ),
    "max_pool2d": (
        [IMAGES - 600],
        lambda x: x.max_pool2d(2) + x.max_pool2d(3, 2, (1, 0)),
        lambda x: functional.max_pool2d(x, 2) + functional.max_pool2d(x, 3, 2, (1, 0)),
    ),
    "abs": ([np.append(A, 0)], lambda x: x.abs()),
    "sigmoid": ([A * 5], lambda x: x.sigmoid()),
    "exp": ([A * 0.75], lambda x: x.exp()),
    "tanh": ([A * 3], lambda x: x.tanh()),
    "softmax": ([A * 4], lambda x: x.softmax(1) + x.softmax(0)),
    "log_softmax": ([A * 8], lambda x: x.log_softmax(1)),
    "reciprocal": ([positive(20) * np.sign(A.ravel())], lambda x: x.reciprocal()),
    "log": ([positive(20)], lambda x: x.log()),
    "sqrt": ([positive(20)], lambda x: x.sqrt()),
    "inv_sqrt": ([positive(20)], lambda x: x.inv_sqrt(), lambda x: x.rsqrt()),
    "cross_entropy": (
        [A * 3],
        lambda x: x.cross_entropy(const(x, CLASSES)),
        lambda x: functional.cross_entropy(x, const(x, CLASSES)),
    ),
    "binary_cross_entropy_with_logits": (
        [A * 6],
        lambda x: x.binary_cross_entropy_with_logits(const(x, BITS), weight=const(x, WEIGHTS)),
        lambda x: functional.binary_cross_entropy_with_logits(x, const(x, BITS), const(x, WEIGHTS)),
    ),
    "mse_loss": (
        [A],
        lambda x: x.mse_loss(const(x, B), weight=const(x, WEIGHTS)),
        lambda x: ((x - const(x, B)) ** 2 * const(x, WEIGHTS)).mean(),
    ),
}
TIED = np.where(BITS, A, B)
OTHERS = {
    "lt": ([A, TIED], lambda x, y: (x < y) + x.lt(A[0, 0].item()) * 2),
    "le": ([A, TIED], lambda x, y: (x <= y) + x.le(A[0, 0].item()) * 2),
    "gt": ([A, TIED], lambda x, y: (x > y) + x.gt(A[0, 0].item()) * 2),
    "ge": ([A, TIED], lambda x, y: (x >= y) + x.ge(A[0, 0].item()) * 2),
    "gated": ([A, B], lambda x, y: x.gated(y.positive()), lambda x, y: x * (y > 0)),
    "settle": ([A, B], settled, lambda x, y: x * y / 1024 + y / 3),
    "confined": (
        [A],
        lambda x: (first := x.confined(-1, 2, 27))[0] + (x * 2).confined(-4, 3, 27, first[1])[0],
        lambda x: x.clamp(-1, 2) + (x * 2).clamp(-4, 3) * (x >= -1),
    ),
    "rowwise_dot": ([A, B], lambda x, y: x.at(20).rowwise_dot(y.at(20), bound=100), lambda x, y: (x * y).sum(1)),
    "wrapped_into_range": ([A * 60_000], lambda x: x.wrapped_into_range(30), lambda x: x),
    "clamp": ([A], lambda x: x.clamp(-1, 2.5)),
    "inverse": (
        [grid(A @ A.T / 128 + np.eye(4) / 8)],
        lambda x: x.inverse(0.1, 2, 1e-9, 4)[0],
        lambda x: x.inverse() / 4,
    ),
    "logistic": (
        [A * 5],
        lambda x: SecretTensor.cat(list(x.logistic())),
        lambda x: torch.cat([x.sigmoid(), x.sigmoid() * (-x).sigmoid(), functional.softplus(x)]),
    ),
    "softmax_with_logs": (
        [A * 4],
        lambda x: SecretTensor.cat(list(x.softmax_with_logs())),
        lambda x: torch.cat([x.softmax(1), x.log_softmax(1)]),
    ),
    "reciprocal_and_log": (
        [positive(20)],
        lambda x: SecretTensor.cat(list(x.reciprocal_and_log())),
        lambda x: torch.cat([1 / x, x.log()]),
    ),
    "settled": ([A, B], lambda x, y: (x * y).settled(), lambda x, y: x * y),
    "words": ([A], lambda x: x.words(16), lambda x: x * 2**16),
    "sort_by_first": ([signed(2, 37)], lambda x: x.sort_by_first(), lambda x: x[:, x[0].argsort()]),
    "magnitude": ([positive(20)], lambda x: x.magnitude(-4)[0], lambda x: x.log2().floor().exp2()),
}
OPERATIONS = DIFFERENTIABLE | OTHERS
TOLERANCE = {20: 3e-5, 40: 1e-7}
STATED_ERRORS = {"logistic": 1e-6}


def both_ways(name, make, ours):
    """The operation's value, and its inputs' gradients under a fixed gradient of the value."""
    inputs, *spellings = OPERATIONS[name]
    tensors = [make(values, name in DIFFERENTIABLE) for values in inputs]
    value = spellings[0 if ours else -1](*tensors)
    if name not in DIFFERENTIABLE:
        return [value]
    value.backward(make(grid(np.random.default_rng(1).normal(size=tuple(value.shape))), False))
    return [value, *(tensor.grad for tensor in tensors)]


# The number of parties, the dealer, any holders that are named, and the precision.
SETTINGS = [
    (2, "dealer", (), 20),
    (2, "dealer", (), 40),
    (3, "dealer", (), 20),
    (4, "site2", (), 20),
    *(
        pytest.param(setting, marks=pytest.mark.slow)
        for setting in [
            (3, "dealer", (), 40),
            (5, "dealer", (), 20),
            (5, "dealer", (), 40),
            (3, "site0", (), 40),
            (3, "dealer", ("site1", "site2"), 20),
            (2, "site0", ("spare0", "spare1"), 40),
        ]
    ),
]


@pytest.fixture(scope="module", params=SETTINGS, ids=str)
def computed(request, clusters):
    """The operands are one owner's inputs after another, so that every role of the topology gives some."""
    parties, dealer, holders, precision = request.param

    def program(bring):
        owners = itertools.cycle(range(parties))

        def operand(values, requires_grad):
            tensor = bring(next(owners), values, precision)
            tensor.requires_grad = requires_grad
            return tensor

        with crypten.enable_grad():
            return {name: both_ways(name, operand, True) for name in OPERATIONS}

    return clusters(parties, dealer, holders).compute_with_inputs(program), TOLERANCE[precision]


@pytest.mark.parametrize("name", OPERATIONS)
def test_value_and_gradient_match_torch(computed, name):
    results, tolerance = computed
    tolerance = max(tolerance, STATED_ERRORS.get(name, 0))
    expected = both_ways(name, lambda x, grad: torch.tensor(x, dtype=torch.float64, requires_grad=grad), False)
    for ours, theirs in zip(results[name], expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=tolerance, atol=tolerance, strict=False)
        assert np.shape(ours) == theirs.shape


def test_the_suite_covers_every_operation():
    not_arithmetic = {"size", "dim", "nelement", "data", "device", "copy_"}
    covered_within_others = {"unsqueeze", "positive", "unfolded", "approximate_tanh"}
    covered_within_others.add("dense_layer")  # In models/test_networks.py.
    covered_within_others |= {
        "approximate_relu",
        "approximate_probabilities",
        "approximate_sum",
    }  # In test_approximate.py.
    public = {name for name in vars(SecretTensor) if not name.startswith("_")}
    assert public - not_arithmetic - covered_within_others <= set(OPERATIONS)


def test_crypten_modules_train_as_torchs_do(clusters):
    inputs, classes = signed(16, 6), RANDOM.integers(3, size=16)
    torch.manual_seed(0)
    plain = torch.nn.Sequential(torch.nn.Linear(6, 8), torch.nn.ReLU(), torch.nn.Linear(8, 3))
    start = [parameter.detach().clone() for parameter in plain.parameters()]

    def program():
        model = crypten.nn.Sequential(crypten.nn.Linear(6, 8), crypten.nn.ReLU(), crypten.nn.Linear(8, 3))
        for parameter, values in zip(model.parameters(), start, strict=True):
            parameter.data.copy_(values)
        optimiser = crypten.optim.SGD(model.encrypt().parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
        for _ in range(5):
            optimiser.zero_grad()
            with crypten.enable_grad():
                crypten.nn.CrossEntropyLoss()(model(secret(inputs)), secret(np.eye(3)[classes])).backward()
            optimiser.step()
        return list(model.parameters())

    optimiser = torch.optim.SGD(plain.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
    for _ in range(5):
        optimiser.zero_grad()
        functional.cross_entropy(plain(torch.tensor(inputs).float()), torch.tensor(classes)).backward()
        optimiser.step()
    for ours, theirs in zip(clusters(3).compute(program), plain.parameters(), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("erf", lambda x: x.erf_()),
        ("adaptive_avg_pool2d", lambda x: x.adaptive_avg_pool2d(2)),
        ("conv1d", lambda x: x.conv1d(x)),
        ("pow", lambda x: x**2),
        ("__eq__", lambda x: x == x),
        ("__setitem__", lambda x: x.__class__.__setitem__(x, 0, 1)),
        ("weighted_index", lambda x: x.weighted_index()),
        ("stack", lambda x: crypten.stack([x, x])),
        ("get_plain_text", lambda x: x.get_plain_text()),
        ("gradient of clamp", lambda x: x.clamp(0, 1)),
    ],
)
def test_a_missing_operation_is_refused_by_name(clusters, name, use):
    def program():
        with crypten.enable_grad():
            use(secret(A, requires_grad=True))

    with pytest.raises(NodeError, match=f"UnsupportedOperationError: .* no operation '_*{name}_*'"):
        clusters(2).compute(program)


@pytest.mark.parametrize("parties", slow_except([2, 3, 8], 2, 3))
def test_the_rough_tanh_of_training_and_its_gradient(clusters, parties):
    values = np.append(np.linspace(-6, 6, 20_000), [-3999, 3999, -1e6, 1e6])

    def program():
        with crypten.enable_grad():
            found = ((inputs := secret(values, requires_grad=True)) * secret(1)).approximate_tanh()
        found.backward(secret(np.full(len(values), 3)))
        return found, inputs.grad

    found, gradient = clusters(parties).compute(program)
    np.testing.assert_allclose(found[:-2], np.tanh(values[:-2]), atol=0.003)
    np.testing.assert_allclose(gradient[:-2], 3 - 3 * np.tanh(values[:-2]) ** 2, atol=3 * 0.007)
    assert np.abs(found).max() < 1.003


def test_eight_parties(clusters):
    result = clusters(8).compute(lambda: (secret(A) @ secret(MATRIX)).relu().softmax(1))
    np.testing.assert_allclose(result, torch.tensor(A @ MATRIX).relu().softmax(1), atol=3e-5)
