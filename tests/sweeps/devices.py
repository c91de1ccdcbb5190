"""A step on 8 simulated devices beside the same on one. Call it in a fresh process."""

import re

import jax
import numpy as np

from hybrid_jax import BlockConfig, MeshConfig, ModelConfig
from hybrid_jax.checks.accuracy import relative_error
from hybrid_jax.training import mesh, sharding
from hybrid_jax.training.program import Program, Rows

MEMBERS, BATCH, LENGTH, SEPARATOR = 2, 4, 56, 0
COLLECTIVE = (
    r"= (\(.*?\)|\S+) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\S*\("
)


def build(layers, sizes):
    block = BlockConfig(mlp_expansion=2, mlp_bias=True)
    model = ModelConfig(vocab_size=12, width=16, layers=layers, block=block, embedding_dropout=0.1)
    config = MeshConfig(**{"ensemble": 1, "data": 1} | sizes)
    mesh.check(config, model, BATCH)
    return Program(
        model, 1.0, 0.99, mesh.build(config, MEMBERS, BATCH), None, False, None, SEPARATOR
    )


def sums(program):
    """Documents start at random, and on the edge of a shard."""
    rng = np.random.default_rng(0)
    tokens, labels = rng.integers([[[[0]]], [[[-1]]]], 12, (2, MEMBERS, BATCH, LENGTH), np.int32)
    tokens[:, 0, LENGTH // 2], tokens[:, 1] = SEPARATOR, tokens[:, 1].clip(1)
    rows = Rows(tokens, labels, rng.integers(99, size=(MEMBERS, BATCH), dtype=np.uint32))
    state = program.init(np.arange(MEMBERS, dtype=np.uint32))
    # So that no zero among the first weights hides a fault.
    moved = jax.tree.map(
        lambda x: np.float32(x + rng.normal(0, 0.1, x.shape)), jax.device_get(state.parameters)
    )
    held = max(x.addressable_shards[0].data.size for x in jax.tree.leaves(state.parameters))
    state = program.place(state._replace(parameters=moved))
    return jax.device_get(program.gradients(state, rows, np.ones(MEMBERS, bool))), held


def collectives(program):
    """In the compiled step: each one's kind, its shapes, and whether it crosses the ensemble."""
    ids, found = program.mesh.size // program.mesh.shape[sharding.ENSEMBLE], []
    for traced in program.traced_step(MEMBERS, BATCH, LENGTH):
        for line in traced.lower().compile().as_text().splitlines():
            if match := re.search(COLLECTIVE, line):
                crosses = any(len({x // ids for x in group}) > 1 for group in groups(line, program))
                shapes = [
                    tuple(map(int, re.findall(r"\d+", x)))
                    for x in re.findall(r"\[(.*?)\]", match[1])
                ]
                found.append((match[2], shapes, crosses))
    return found


def groups(line, program):
    text = re.search(r"(?:replica_groups|source_target_pairs)=(.*)", line)[1]
    if listed := re.match(r"\{(\{.*?\})\}", text):
        return [map(int, x.split(",")) for x in re.findall(r"\{(.*?)\}", listed[1])]
    if iota := re.match(r"\[(.*?)\]<=\[(.*?)\](?:T\((.*?)\))?", text):
        shape, sizes, order = (x and list(map(int, x.split(","))) for x in iota.groups())
        return (
            np.arange(program.mesh.size)
            .reshape(sizes)
            .transpose(order or range(len(sizes)))
            .reshape(shape)
        )
    names, sizes = zip(*re.findall(r"'(\w+)'=(\d+)", text), strict=True)
    along = [names.index(x) for x in re.findall(r"'(\w+)'", re.search(r"\] \{(.*?)\}", text)[1])]
    grid = np.arange(program.mesh.size).reshape(list(map(int, sizes)))
    return (
        np.moveaxis(grid, along, range(len(along)))
        .reshape(np.prod([grid.shape[x] for x in along]), -1)
        .T
    )


def compare(layers, meshes):
    """For each mesh: the worst error, a device's share of an array, the collectives."""
    expected, whole = sums(build(layers, {}))
    results = []
    for sizes in meshes:
        actual, held = sums(program := build(layers, sizes))
        errors = jax.tree.leaves(jax.tree.map(relative_error, actual, expected))
        results.append((max(errors), held / whole, collectives(program)))
    return results
