"""Why a layer cannot take some tokens, in words that name the cure."""

from torch import Tensor

from tq_kernels.store import Store


def require_tokens(index: int, keys: Tensor, values: Tensor) -> None:
    if keys.dim() != 4 or keys.shape[:-1] != values.shape[:-1] or keys.device != values.device:
        raise ValueError(
            f"Layer {index} needs keys and values of [batch, heads, tokens, dim] on one device that differ "
            f"in dim at most, not {tuple(keys.shape)} and {tuple(values.shape)}. Leave it out with skip_layers."
        )


def mismatch(index: int, store: Store, keys: Tensor, values: Tensor) -> str | None:
    sizes = (
        ("batch size", store.row_count, keys.shape[0]),
        ("KV head count", store.heads, keys.shape[1]),
        ("key size", store.key_dim, keys.shape[3]),
        ("value size", store.value_dim, values.shape[3]),
    )
    return next((wrong_size(index, name, held=held, given=given) for name, held, given in sizes if held != given), None)


def wrong_size(index: int, name: str, *, held: int, given: int) -> str:
    cure = "For other inputs or another model, use a new cache."
    if name == "batch size":
        cure = f"To expand a prefix for beams or samples, call batch_repeat_interleave. {cure}"
    return f"Layer {index} of this cache holds {name} {held}, but was given {name} {given}. {cure}"
