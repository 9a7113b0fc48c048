"""Train on four devices, with the weights split (FSDP) or only the state (ZeRO-1)."""

import itertools

import equinox as eqx
import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import eqopt
import gpt


def share(tree: object) -> float:
    """The part of a tree's bytes that one device holds."""
    arrays = jax.tree.leaves(tree)
    held = sum(x.addressable_shards[0].data.nbytes for x in arrays)
    return held / sum(x.nbytes for x in arrays)


def main(steps: int = 30, depth: int = 2) -> dict[str, tuple[float, float, float]]:
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,))
    whole, split = (NamedSharding(mesh, PartitionSpec(*x)) for x in ([], ["data"]))
    model = gpt.GPT(width=32, depth=depth, heads=2, key=jax.random.key(0))
    data = itertools.islice(gpt.batches(gpt.load_data()[0], 8), steps)
    batches = [jax.device_put(batch, split) for batch in data]

    adamw, results = eqopt.AdamW(3e-3), {}
    for name, opt, sharding in [
        ("FSDP", adamw, split),
        ("ZeRO-1", eqopt.ShardState(adamw, "data"), whole),
    ]:
        placed = eqx.filter_shard(model, sharding)
        trained, state, history = eqopt.fit(gpt.loss, placed, opt, batches)
        results[name] = float(history["loss"][-1]), share(trained), share(state)
        print(
            "{}: loss {:.4f}; a device holds {:.0%} of the weights and {:.0%} of the "
            "state.".format(name, *results[name])
        )
    return results


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)  # simulated, if there are no others
    main()
