"""What comes before attention: RoPE, and the write into a paged cache."""

from torch import Tensor

from hocket.kernels.kv_cache.store import store_slots, store_slots_torch
from hocket.kernels.standalone.rope import turn, turn_torch
from hocket.ops._checks import INDICES, check
from hocket.ops._operator import choose, operator


def apply_rope(q: Tensor, k: Tensor | None, cos_sin: Tensor, positions: Tensor, *, interleaved: bool = False) -> None:
    """Applies RoPE in place to `q` and `k`, each [tokens, heads, head_dim].

    `cos_sin` is [positions, n]: cosines, then sines. Among a head's first n channels, i pairs with i + n / 2, or, if
    they are `interleaved`, 2i pairs with 2i + 1.
    """
    check("q", q, ("tokens", "heads", "size"), dense=1)
    check("k", k, (len(q), "kv heads", q.shape[2]), [q.dtype], beside=q, dense=1, optional=True)
    check("cos_sin", cos_sin, ("positions", "n"), beside=q, dense=2)
    check("positions", positions, (len(q),), INDICES, beside=q, dense=1)
    head_dim = q.shape[2]
    rotary_dim = cos_sin.shape[1]
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ValueError(f"cos_sin must have an even width from 2 to {head_dim}, not {rotary_dim}.")
    _apply_rope(q, k, cos_sin, positions, interleaved)


def write_cache(k: Tensor, v: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    """Writes each token of `k` and `v`, [tokens, kv heads, head_dim], at its slot: `page * page size + offset`.

    A slot outside the cache, such as -1, is skipped. The caches are as `paged_attention` takes them.
    """
    check("k", k, ("tokens", "kv heads", "size"), dense=1)
    check("v", v, (*k.shape[:2], "value size"), [k.dtype], beside=k, dense=1)
    keys, values = cache_views(key_cache, value_cache, k, kv_heads=k.shape[1], value_dim=v.shape[2])
    check("slots", slots, (len(k),), INDICES, beside=k, dense=1)
    _write_cache(k, v, keys, values, slots)


def write_latent_cache(latent: Tensor, rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, slots: Tensor) -> None:
    """This is `write_cache` for MLA. The inputs are [tokens, channels], the caches [pages, page size, channels]."""
    check("latent", latent, ("tokens", "rank"), dense=1)
    check("rope", rope, (len(latent), "rope size"), [latent.dtype], beside=latent, dense=1)
    check_latent_caches(latent_cache, rope_cache, latent, rope)
    check("slots", slots, (len(latent),), INDICES, beside=latent, dense=1)
    _write_cache(latent[:, None], rope[:, None], latent_cache[:, :, None], rope_cache[:, :, None], slots)


def cache_views(
    keys: Tensor, values: Tensor, x: Tensor, kv_heads: int | str = "kv heads", value_dim: int | str = "value size"
) -> tuple[Tensor, Tensor]:
    """Checks the caches against the queries or keys `x`, and returns them as the kernels see them."""
    head_dim = x.shape[2]
    check("key_cache", keys, None, [x.dtype], beside=x, dense=1)
    if keys.ndim != 5:
        check("key_cache", keys, ("pages", "page size", kv_heads, head_dim))
        check("value_cache", values, (*keys.shape[:3], value_dim), [x.dtype], beside=x, dense=1)
        return keys, values

    # In this layout, a key's channels lie in runs, and a value's tokens lie side by side.
    num_pages, num_heads, num_runs, page_size, run = keys.shape
    check("key_cache", keys, ("pages", kv_heads, "size / x", "page size", "x"), dense=3)
    if num_runs * run != head_dim:
        raise ValueError(f"key_cache must hold heads of size {head_dim}, not {num_runs} * {run}.")
    check("value_cache", values, (num_pages, num_heads, value_dim, page_size), [x.dtype], beside=x, dense=2)
    return keys.permute(0, 3, 1, 2, 4), values.permute(0, 3, 1, 2)[..., None]


def check_latent_caches(latents: Tensor, ropes: Tensor, latent: Tensor, rope: Tensor) -> None:
    check("latent_cache", latents, ("pages", "page size", latent.shape[-1]), [latent.dtype], beside=latent, dense=1)
    check("rope_cache", ropes, (*latents.shape[:2], rope.shape[-1]), [latent.dtype], beside=latent, dense=1)


@operator(lambda *_: None, writes=["q", "k"])
def _apply_rope(q: Tensor, k: Tensor | None, angles: Tensor, positions: Tensor, interleaved: bool) -> None:
    if q.numel():
        choose(q, turn, turn_torch)(q, k, angles, positions, interleaved)


@operator(lambda *_: None, writes=["keys", "values"])
def _write_cache(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    if k.numel() and keys.numel():
        choose(k, store_slots, store_slots_torch)(k, v, keys, values, slots)
