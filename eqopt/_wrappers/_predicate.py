import jax.numpy as jnp
from jaxtyping import ArrayLike


def as_predicate(value: ArrayLike, source: str) -> ArrayLike:
    """What the user's function `source` returned, if it is one bool."""
    if jnp.shape(value) != ():
        raise ValueError(
            f"`{source}` must give one bool, but gave shape {jnp.shape(value)}. Reduce "
            "the result with `jnp.all` or `jnp.any`."
        )
    return value
