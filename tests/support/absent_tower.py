"""Prints the bytes that a dummy model's tower needs on an H100, and those planned for it.

python -m tests.support.absent_tower FOLDER
"""

import sys

import jax
from PIL import Image

from nebulajax.engine.settling import settle_config
from nebulajax.hardware.cards import CARDS, Device
from nebulajax.hardware.discovery import Machine
from nebulajax.kernels.whole import LongRowKernels, whole_ops_for
from nebulajax.planning.encoders import plan_encoders, without_encoders_room
from nebulajax.planning.models import open_models
from nebulajax.programs.encoding import see
from nebulajax.tools.check.absent import absent_devices


def compiled_bytes(setup):
    vision = setup.model.vision
    size = vision.most_patches

    def program(tensors, patches, counts):
        ops = whole_ops_for(counts, size, LongRowKernels(platform="gpu"))
        return see(vision.spec, setup.dtype, tensors, patches, ops)

    with absent_devices(setup.card, 1) as (device,):

        def shaped(shape, dtype):
            sharding = jax.sharding.SingleDeviceSharding(device)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        tensors = {name: shaped(shape, "bfloat16") for name, shape in vision.spec.shapes().items()}
        (few,) = vision.patches(Image.new("RGB", (64, 64)))
        patches = jax.tree.map(lambda array: shaped((size, *array.shape[1:]), array.dtype), few)
        lowered = jax.jit(program).lower(tensors, patches, shaped((1,), "int32"))
        memory = lowered.compile().memory_analysis()
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes


def main(folder):
    card = CARDS["h100"]
    machine = Machine(free_host_bytes=64 << 30, devices=(Device(card, card.memory_bytes),))
    options = {"model": folder, "load_format": "dummy", "platform": "gpu"}
    config, machine = settle_config(None, options, machine)
    (left,) = without_encoders_room(config, machine, open_models(config)).devices
    setup = plan_encoders(config, machine).tower.setup
    print(compiled_bytes(setup), card.memory_bytes - left.free_bytes)


if __name__ == "__main__":
    main(*sys.argv[1:])
