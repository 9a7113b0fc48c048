import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from rich.console import Console

import eqopt
from eqopt import describe, select
from gpt import GPT
from tests.catalog import OPTIMIZERS
from tests.helpers import line, mlp


def test_stages_and_bytes_of_each_leaf():
    route = eqopt.Route(
        (select.matrices, eqopt.AdamW(0.1, mask=False)), default=optax.sgd(0.1, 0.9)
    )
    opt = eqopt.MultiSteps(eqopt.Chain(eqopt.ClipByGlobalNorm(1.0), route), 2)
    table = describe(eqopt.Freeze(opt, select.path("layers.1")), mlp())
    assert str(table).startswith("First MultiSteps > ClipByGlobalNorm, then:")
    assert [line(table, f"layers.{x}") for x in ("0.w", "0.b", "1.w")] == [
        "[0] AdamW: layers.0.weight (3, 2) 72 B no decay",
        "[default] Optax: layers.0.bias (3,) 24 B",
        "frozen: layers.1.weight (1, 3) 0 B",
    ]
    assert "13 parameters (4 frozen) in 52 B of float32" in str(table)
    assert "!" not in str(table)


def test_a_transformer_fits_a_terminal():
    opt = eqopt.ApplyIfFinite(eqopt.Chain(eqopt.Clip(1.0), eqopt.NorMuon(0.1)))
    text = str(describe(opt, eqx.filter_eval_shape(GPT, 128, 4, key=jax.random.key(0))))
    assert len(text.splitlines()) <= 20 and max(map(len, text.splitlines())) <= 80
    assert text.count("ApplyIfFinite") == text.count("AdamW") == 1


def test_dtypes_are_listed_where_they_differ():
    table = describe(eqopt.SGD(0.1), {"a": jnp.ones(2), "b": jnp.ones(2, "complex64")})
    assert line(table, "b") == "SGD: b (2,) complex64 0 B"


def test_the_total_is_the_real_states_for_every_optimizer():
    model = mlp()
    for name, opt in OPTIMIZERS.items():
        state = eqx.filter_eval_shape(opt.init, model)
        total = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
        assert describe(opt, model).state_bytes == total, name


def test_like_leaves_share_a_line_and_nothing_is_allocated():
    block = {"w": jax.ShapeDtypeStruct((10**5, 10**5), jnp.float32)}
    table = describe(eqopt.Adam(0.1), {"blocks": [block] * 12})
    assert line(table, "blocks").startswith("Adam: blocks.0-11.w (x12)")
    assert line(table, "blocks").endswith("960 GB")


def test_branches_and_views():
    table = describe(eqopt.Graft(eqopt.Muon(0.1), eqopt.SGD(0.1)), mlp())
    found = line(table, "layers.0.weight")
    assert "Graft > [direction] Muon" in str(table) and "[magnitude] SGD:" in found
    assert found.endswith("matrix of 3x2")


def test_a_raw_gradient_is_flagged():
    table = describe(eqopt.Masked(eqopt.SGD(0.1), select.matrices), mlp())
    assert "raw gradient" in line(table, "layers.0.bias")
    assert "raw gradient" not in line(table, "layers.0.weight")


def test_names_stay_text():
    table = describe(eqopt.SGD(0.1), {"<script>[/bold]": jnp.ones(2)})
    assert "&lt;script&gt;[/bold]" in table._repr_html_()
    assert "<script>" not in table._repr_html_()
    with (console := Console()).capture() as capture:
        console.print(table)
    assert "<script>[/bold]" in capture.get()


def test_frozen_rows_count_and_a_common_remark_stands_once():
    opt = eqopt.Freeze(eqopt.SGD(0.1), select.path("*")[:1])
    text = str(describe(opt, {"a": jnp.ones((4, 3)), "b": jnp.ones(4)}))
    assert "16 parameters (4 frozen)" in text and text.count("25% frozen") == 1
