"""Times training steps on SPU's SEMI2K. Prints the seconds of each, as JSON.

The parties are threads that talk through memory, as in SPU's simulator. Compiling and sharing are not timed.

Usage: spu_peer.py PARTIES BATCH STEPS WIDTH...
"""

import itertools
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from spu import api, libspu
from spu.utils import frontend


def step(layers, inputs, labels):
    """Backward is written out, so that SPU too is spared the value of the loss."""
    activations = [inputs]
    for weight, bias in layers[:-1]:
        activations.append(jax.nn.relu(activations[-1] @ weight + bias))
    logits = activations[-1] @ layers[-1][0] + layers[-1][1]
    chances = jax.nn.sigmoid(logits) if labels.shape[1] == 1 else jax.nn.softmax(logits)
    gradient, rate, updated = chances - labels, 0.1 / len(inputs), []
    for (weight, bias), below in zip(layers[::-1], activations[::-1], strict=True):
        updated.insert(0, (weight - rate * (below.T @ gradient), bias - rate * gradient.sum(0)))
        if below is not inputs:
            gradient = (gradient @ weight.T) * (below > 0)
    return updated


def main(parties, batch, steps, *widths):
    random = np.random.default_rng(0)
    layers = [(random.normal(0, 0.05, pair), np.zeros(pair[1])) for pair in itertools.pairwise(widths)]
    arguments = (layers, random.normal(size=(batch, widths[0])), random.random((batch, widths[-1])))
    arguments = jax.tree_util.tree_map(np.float32, arguments)
    flat = jax.tree_util.tree_leaves(arguments)
    secret = libspu.Visibility.VIS_SECRET
    names = [f"in{place}" for place in range(len(flat))]
    program, _ = frontend.compile(
        frontend.Kind.JAX,
        step,
        arguments,
        {},
        names,
        [secret] * len(flat),
        lambda outputs: [f"out{place}" for place in range(len(outputs))],
    )
    config = libspu.RuntimeConfig(protocol=libspu.ProtocolKind.SEMI2K, field=libspu.FieldType.FM64)
    shares = [api.Io(parties, config).make_shares(array, secret) for array in flat]
    link = libspu.link.Desc()
    for rank in range(parties):
        link.add_party(f"party{rank}", f"thread{rank}")

    def run(rank):
        runtime = api.Runtime(libspu.link.create_mem(link, rank), config)
        for name, share in zip(names, shares, strict=True):
            runtime.set_var(name, share[rank])
        seconds = []
        for _ in range(1 + steps):
            started = time.perf_counter()
            runtime.run(program)
            seconds.append(time.perf_counter() - started)
        return seconds[1:]

    with ThreadPoolExecutor(parties) as pool:
        print(json.dumps(next(pool.map(run, range(parties)))))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
