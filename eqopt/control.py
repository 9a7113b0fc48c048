"""Control flow and compilation helpers that accept Modules with non-array leaves."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.core
import jax.numpy as jnp
import jax.tree_util as jtu
from jax import lax
from jaxtyping import ArrayLike

from ._numerics.packed import Packed, pack
from ._protocol.starts import has_counts, with_entries_of
from ._typing import PyTree, checked

__all__ = [
    "cached_jit",
    "in_jit",
    "maybe_do",
    "maybe_static_cond",
    "print_arg_shapes",
    "scan",
]


@checked
def maybe_static_cond(
    pred: ArrayLike,
    true_fn: Callable[[Any], Any],
    false_fn: Callable[[Any], Any],
    val: Any,
) -> Any:
    """`true_fn(val)` if `pred`, else `false_fn(val)`.

    When `pred` is known, only its branch is run or traced. When it is a tracer this is
    one `lax.cond`: the results must have the same structure, shapes and dtypes, and
    the same non-array leaves, except that Python numbers which differ become arrays.

    Args:
        pred: A scalar.
        true_fn: Called with `val` if `pred` is true.
        false_fn: Called with `val` otherwise.
        val: Any tree.

    Examples:
        >>> from eqopt.control import maybe_static_cond
        >>> maybe_static_cond(True, lambda x: x + 1, lambda x: 1 / 0, 2)
        3
    """
    if jnp.shape(pred) != ():
        raise ValueError(
            f"`pred` must be a scalar, but has shape {jnp.shape(pred)}. Reduce it with "
            "`.any()` or `.all()`, or choose element by element with `jnp.where`."
        )
    if not isinstance(pred, jax.core.Tracer):
        return true_fn(val) if pred else false_fn(val)

    others = []  # the non-array leaves of each branch's result

    def branch(fn: Callable[[Any], Any]) -> Callable[[Packed], PyTree]:
        def run(packed: Packed) -> PyTree:
            result = fn(packed.unpack())
            others.append(eqx.filter(result, eqx.is_array, inverse=True))
            return eqx.filter(result, eqx.is_array_like)

        return run

    def merge(path: jtu.KeyPath, chosen: Any, first: Any, second: Any) -> Any:
        if first is not None and first == second:
            return first
        if chosen is None and first != second:
            raise ValueError(
                f"`pred` is traced, so both branches must return the same non-array "
                f"leaves, but `result{jtu.keystr(path)}` is {first!r} in one and "
                f"{second!r} in the other."
            )
        return chosen

    chosen = lax.cond(pred, branch(true_fn), branch(false_fn), pack(val))
    return jax.tree.map_with_path(merge, chosen, *others, is_leaf=lambda x: x is None)


@checked
def maybe_do(pred: ArrayLike, do_fn: Callable[[Any], Any], operand: Any) -> Any:
    """`do_fn(operand)` if `pred`, else `operand`.

    It can be differentiated. Under `vmap` a batched `pred` skips no work.

    Args:
        pred: A scalar.
        do_fn: Returns a tree with the structure, shapes and dtypes of `operand`.
        operand: Any tree.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from eqopt.control import maybe_do
        >>> x = jnp.array([-2, 3])
        >>> jax.vmap(lambda x: maybe_do(x < 0, jnp.negative, x))(x).tolist()
        [2, 3]
    """
    return maybe_static_cond(pred, do_fn, lambda x: x, operand)


@checked
def in_jit() -> bool:
    """Whether operations are being recorded into a program instead of being run.

    True under `jit`, `eval_shape` and in the bodies of `lax` control flow; false under
    a bare `grad` or `vmap`.

    Examples:
        >>> import jax
        >>> from eqopt.control import in_jit
        >>> in_jit(), bool(jax.jit(in_jit)())
        (False, True)
    """
    # Only a staging trace captures an operation that has no traced input.
    return isinstance(lax.iota("int32", 0), jax.core.Tracer)


def _numbers_to_arrays(tree: PyTree) -> PyTree:
    # Numbers inside a Module are its settings, such as a dropout rate.
    return jax.tree.map(
        lambda x: jnp.asarray(x) if eqx.is_array_like(x) else x,
        tree,
        is_leaf=lambda x: isinstance(x, eqx.Module),
    )


def _scan_length(xs: PyTree, length: int | None) -> int:
    lengths = {} if length is None else {"length": length}
    for path, x in jax.tree.leaves_with_path(eqx.filter(xs, eqx.is_array)):
        name = f"xs{jtu.keystr(path)}"
        if x.ndim == 0:
            raise ValueError(f"`{name}` is a scalar: it has no axis to scan over.")
        lengths[name] = len(x)
    if not lengths:
        raise ValueError("`xs` holds no array, so `length` must be given.")
    (first, steps), *rest = lengths.items()
    if steps < 0:
        raise ValueError(f"`length` must be at least 0, but got {steps}.")
    for name, other in rest:
        if other != steps:
            raise ValueError(
                f"`{first}` gives {steps} steps, but `{name}` gives {other}; they "
                "must agree."
            )
    return steps


def _check_carry(before: Packed, after: Packed) -> None:
    was, now = before.frame.structure, after.frame.structure
    if was != now:
        raise TypeError(
            f"`f` must return a carry with the structure of `init`, {was}, but "
            f"returned {now}."
        )
    olds = jax.tree.leaves_with_path(before.unpack())
    for (path, old), new in zip(olds, jax.tree.leaves(after.unpack()), strict=True):
        if eqx.is_array(old) and eqx.is_array(new):
            weak = jax.typeof(old).weak_type or jax.typeof(new).weak_type
            same = old.shape == new.shape and (
                weak or jax.typeof(old).dtype == jax.typeof(new).dtype
            )
        else:
            same = not (eqx.is_array(old) or eqx.is_array(new)) and old == new
        if not same:
            raise TypeError(
                f"`f` changed `carry{jtu.keystr(path)}` from {eqx.tree_pformat(old)} "
                f"to {eqx.tree_pformat(new)}. Arrays must keep their shape and dtype, "
                "and other leaves their value."
            )


@checked
def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
) -> tuple[Any, Any]:
    """`lax.scan` inside `jit`, and a Python loop outside, where a debugger works.

    Python numbers in the carry and the outputs become arrays, unless they are inside a
    Module. Those, and all other non-array leaves, are the same at every step.

    Args:
        f: Maps `(carry, x)` to `(carry, y)`.
        init: The first carry.
        xs: A tree whose arrays are sliced along their first axis, or `None`.
        length: The number of steps; needed when `xs` holds no array.
        reverse: Whether to go from the last slice to the first.
        unroll: As for `lax.scan`; it has no effect outside `jit`.

    Returns:
        The last carry, and the `y`s stacked in the order of `xs`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from eqopt.control import scan
        >>> total, partial = scan(lambda c, x: (c + x, c), 0, jnp.arange(1, 4))
        >>> int(total), partial.tolist()
        (6, [0, 1, 3])
    """
    steps = _scan_length(xs, length)

    def body(carry: Packed, x: Packed) -> tuple[Packed, Packed]:
        new, y = _numbers_to_arrays(f(carry.unpack(), x.unpack()))
        _check_carry(pack(with_entries_of(new, carry.unpack())), pack(new))
        return pack(new), pack(y)

    carry, xs = pack(_numbers_to_arrays(init)), pack(xs)
    if steps == 0 or in_jit():  # with no steps, only tracing finds the shape of `y`
        if has_counts(init):  # a first step may add to an optimizer's state
            body = jax.jit(body)
            x = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), xs)
            after = jax.eval_shape(body, carry, x)[0].unpack()
            carry = pack(with_entries_of(after, carry.unpack()))
        carry, ys = lax.scan(body, carry, xs, steps, reverse, unroll)
    else:
        order = -1 if reverse else 1
        outputs = []
        for i in range(steps)[::order]:
            carry, y = body(carry, jax.tree.map(lambda x, i=i: jnp.asarray(x[i]), xs))
            outputs.append(y)
        ys = jax.tree.map(lambda *y: jnp.stack(y), *outputs[::order])
    return carry.unpack(), ys.unpack()


# A program lasts as long as its function, which it holds weakly. What the caller gets
# holds the function strongly, and so is itself cached only while the caller keeps it.
_programs: dict[Any, Callable[..., Packed]] = {}
_handles: weakref.WeakValueDictionary[Any, Callable[..., Any]] = (
    weakref.WeakValueDictionary()
)


def _call_module(*args: Any, _module: Callable[..., Any], **kwargs: Any) -> Any:
    return _module(*args, **kwargs)


@checked
def cached_jit(fn: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile `fn`, and give the same compiled function for the same arguments.

    As with `eqx.filter_jit`, arrays are traced and all other leaves are static. Unlike
    it, this frees `fn` and its compiled programs once nothing else refers to them.

    Args:
        fn: A function, or a callable Module, whose arrays are then traced too.
        **options: Keywords of `jax.jit`, such as `donate_argnums`.

    Examples:
        >>> from eqopt.control import cached_jit
        >>> def double(x):
        ...     return 2 * x
        >>> cached_jit(double) is cached_jit(double)
        True
    """
    if isinstance(fn, eqx.Module):
        return eqx.Partial(cached_jit(_call_module, **options), _module=fn)

    # A bound method is a new object at each access: follow its instance instead.
    make_ref = weakref.WeakMethod if inspect.ismethod(fn) else weakref.ref
    forget = _programs.pop  # bound now: globals are gone when the interpreter exits
    ref: Any = make_ref(fn, lambda _: forget(key, None))
    key = ref, pack(options).frame

    if key not in _programs:

        def run(*args: Packed, **kwargs: Packed) -> Packed:
            keywords = {name: x.unpack() for name, x in kwargs.items()}
            return pack(ref()(*(x.unpack() for x in args), **keywords))

        run.__signature__ = inspect.signature(fn)  # pyright: ignore
        _programs[key] = jax.jit(run, **options)
    program = _programs[key]

    @functools.wraps(fn)  # `__wrapped__` is the strong reference
    def handle(*args: Any, **kwargs: Any) -> Any:
        keywords = {name: pack(x) for name, x in kwargs.items()}
        return program(*map(pack, args), **keywords).unpack()

    return _handles.setdefault(key, handle)


@checked
def print_arg_shapes(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Decorate `fn` to print its arguments, with each array as a dtype and shape.

    Beneath a `jit` it prints once for each trace, which shows what caused a recompile.

    Examples:
        >>> import jax.numpy as jnp
        >>> from eqopt.control import print_arg_shapes
        >>> @print_arg_shapes
        ... def scale(x, by):
        ...     return x * by
        >>> _ = scale(jnp.ones((2, 3), "float32"), by=2)
        scale(f32[2,3], by=2)
    """
    name = getattr(fn, "__name__", type(fn).__name__)

    @functools.wraps(fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        shown = [eqx.tree_pformat(x) for x in args]
        shown += [f"{key}={eqx.tree_pformat(x)}" for key, x in kwargs.items()]
        print(f"{name}({', '.join(shown)})")
        return fn(*args, **kwargs)

    return wrapper
