"""Whether a run fits its device, settled before step 1."""

from typing import NamedTuple

from darkpy.backends.device import Device
from darkpy.data.scales import training_sizes
from darkpy.errors import DarkpyError
from darkpy.graph import footprint
from darkpy.graph.architecture import Architecture
from darkpy.training.checks import divisors
from darkpy.training.ema import averaged_steps


class NoRoom(DarkpyError):
    """A run needs more memory than its device has."""


class Fit(NamedTuple):
    mini_batches: int  # the subdivisions that run as one pass
    validation_batch: int
    passes: footprint.Footprint


def _mergeable(architecture: Architecture, device: Device, ranks: int) -> list[int]:
    """The numbers of a rank's subdivisions that give the same results in one pass as apart."""
    config = architecture.config
    if not device.merges_passes or any(layer.runs_on_host for layer in architecture.layers):
        return [1]
    return [
        count
        for count in divisors(config.subdivisions // ranks)
        if count == 1 or all(head.warm_up_images % (count * config.mini_batch) == 0 for head in architecture.heads)
    ]


def check_memory(
    architecture: Architecture, device: Device, ranks: int, validates: bool, weights_loaded: bool, photo_bytes: int = 0
) -> Fit:
    """Refuses a run that would not fit, and says how large its passes and those of validation can be.

    It counts the weights, the optimiser, the passes at the largest size that random= draws, the workspaces, the
    copy that saving makes, and validation. `photo_bytes` are the loader's, where it shares the device's memory.
    """
    config = architecture.config
    sizes = training_sizes(architecture)
    largest = architecture
    if len(sizes) > 1:  # building each size also checks that it suits the network
        largest = [architecture.resized(size.width, size.height) for size in sizes][-1]

    fixed = footprint.derived_weight_bytes(architecture, device) + footprint.transfer_bytes(architecture)
    fixed += photo_bytes
    if not weights_loaded:
        fixed += footprint.weight_bytes(architecture)
    if averaged_steps(config):
        fixed += footprint.weight_bytes(architecture)
    usable = footprint.usable_bytes(device)

    def passes(batch: int, validation_batch: int) -> footprint.Footprint:
        training = footprint.training_footprint(largest, device, batch)
        if not validates:
            return training
        plans = min(2, validation_batch)  # the second is for the last few images
        return training.beside(footprint.inference_footprint(architecture, device, validation_batch, plans))

    def needed(batch: int, validation_batch: int = 1) -> int:
        return fixed + passes(batch, validation_batch).total_bytes

    if needed(config.mini_batch) > usable:
        fitting = next((count for count in divisors(config.batch) if needed(config.batch // count) <= usable), None)
        raise NoRoom(
            f"{config.mini_batch} images a pass need about {needed(config.mini_batch) / 1e9:.1f} GB, but "
            f"{device.description} has room for {usable / 1e9:.1f} GB. "
            + (f"Pass --subdivisions {fitting}." if fitting else "Even one image a pass would not fit.")
        )
    counts = _mergeable(architecture, device, ranks)
    mini_batches = max(count for count in counts if needed(count * config.mini_batch) <= usable)
    validation_batch = device.max_batch
    while validation_batch > 1 and needed(mini_batches * config.mini_batch, validation_batch) > usable:
        validation_batch //= 2
    return Fit(mini_batches, validation_batch, passes(mini_batches * config.mini_batch, validation_batch))
