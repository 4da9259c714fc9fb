"""Lowers a program for an RTX 4090 on a machine that has none."""

import contextlib

import jax


def lower_for_cuda(trace):
    """`trace` returns a traced program. The result is its StableHLO."""
    context = contextlib.nullcontext()
    if jax.__version_info__ >= (0, 11):
        card = jax.sharding.AbstractDevice("NVIDIA GeForce RTX 4090", 1, "cuda")
        mesh = jax.sharding.AbstractMesh((), (), abstract_device=card)
        context = jax.sharding.use_abstract_mesh(mesh)
    with context:
        return trace().lower(lowering_platforms=("cuda",)).as_text()
