import equinox as eqx
import jax
import numpy as np

from finetune_distilgpt2 import GPT2, finetune

CONFIG = {"n_embd": 32, "n_head": 2, "n_layer": 3, "layer_norm_epsilon": 1e-5}


def tensors():
    """A tiny random model, under the names and in the layout of the published one."""
    block = {"ln_1": [32], "attn.c_attn": [32, 96], "attn.c_proj": [32, 32]}
    block |= {"ln_2": [32], "mlp.c_fc": [32, 64], "mlp.c_proj": [64, 32]}
    layers = {f"h.{i}.{name}": x for i in range(3) for name, x in block.items()}
    layers |= {"ln_f": [32], "wte": [11, 32], "wpe": [8, 32]}
    rng = np.random.default_rng(0)
    return {
        f"transformer.{name}.{field}": rng.normal(0, 0.1, shape).astype("f4")
        for name, sizes in layers.items()
        for field, shape in [("weight", sizes), ("bias", sizes[-1])]
    }


def test_each_phase_learns_and_the_last_trains_all_weights(capsys):
    model, ids = GPT2(tensors(), CONFIG), np.arange(200, dtype="i4") % 11
    tuned, state, losses = finetune(model, ids, 8, 4, 8, rate=1e-2)
    assert all(np.diff(losses) < 0)
    assert not eqx.tree_equal(tuned.tokens, model.tokens)
    assert capsys.readouterr().out.count(": peak") == 2
    adam = state[1].inner_state
    assert adam.count == 24
    assert [adam.start[f"blocks.{i}.up.weight"] for i in range(2)] == [16, 8]
    assert jax.tree.leaves(adam.mu.blocks[0].up.weight)[0].dtype == np.int8
