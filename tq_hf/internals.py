"""All that `tq_eval` uses beyond the public names. It is not a public API, and changes without notice."""

from tq_kernels import operations
from tq_kernels.bitpack import CODES_PER_STREAM, pack_streams, unpack_streams
from tq_kernels.calls import Attention
from tq_kernels.format import PAGE, Codec, Segment
from tq_kernels.progress import reporting
from tq_kernels.sdpa import without_cudnn
from tq_kernels.selection import select_backend
from tq_kernels.torch_backend.codes import nearest

from .attention.call import AttentionCall
from .attention.stand_ins import StandIn, Step, stand_ins
from .budget.free import free_bytes
from .budget.working import Forward, activation_bytes_of_config, working_bytes
from .cache.cache import spec_of
from .cache.probing import widths_of
from .checks import MAX_DIM, require_size
from .compat import CACHE_KEYWORD, SUPPORTS_BATCHING, cropped_length
from .files.replacing import replacing
from .identity.checkpoints import file_digest, folder_digest
from .memory import held_bytes, tensors
from .prefill.chunks import automatic_chunk
from .prefixes.disk import Folder
from .prefixes.kept import Found, KeptPrefixes
from .profiles.passages import built_in_texts
from .profiles.profile import head_shares
from .running import prefill_progress
from .spec.adaptive import AdaptiveRecipe
from .spec.cache import CacheSpec
from .spec.kinds import whole_history_layers
from .spec.model import context_length, stable_rotary_length
from .spec.recipe import Ceilings
from .spec.shapes import LayerShape, meta_model, read_zeros, shape_of_exact, shapes_of_model
from .spec.sizes import cache_bytes
from .spec.tables import curved_segment, haar_rotation

__all__ = [  # noqa: RUF022 (grouped by use)
    # Running a model against any cache, and counting bytes.
    "CACHE_KEYWORD",
    "SUPPORTS_BATCHING",
    "held_bytes",
    "tensors",
    "without_cudnn",
    "reporting",
    "prefill_progress",
    # A process's peak, measured and predicted.
    "CacheSpec",
    "Forward",
    "activation_bytes_of_config",
    "automatic_chunk",
    "cache_bytes",
    "context_length",
    "meta_model",
    "require_size",
    "shapes_of_model",
    "stable_rotary_length",
    "working_bytes",
    # Sizing methods for a prompt.
    "LayerShape",
    "free_bytes",
    "read_zeros",
    "shape_of_exact",
    "spec_of",
    "widths_of",
    # Resuming a run.
    "file_digest",
    "folder_digest",
    "replacing",
    # Baselines that stand where our layers do, and see the queries as they do.
    "whole_history_layers",
    "cropped_length",
    "AttentionCall",
    "StandIn",
    "Step",
    "stand_ins",
    # Baselines that rotate and pack bits.
    "haar_rotation",
    "nearest",
    "CODES_PER_STREAM",
    "pack_streams",
    "unpack_streams",
    "MAX_DIM",
    # Ablations of the default recipe.
    "AdaptiveRecipe",
    "Ceilings",
    "Codec",
    "Segment",
    "curved_segment",
    # `tq-eval profile`.
    "built_in_texts",
    "head_shares",
    # Timing a look-up alone.
    "Folder",
    "Found",
    "KeptPrefixes",
    # Timing a kernel alone.
    "operations",
    "Attention",
    "select_backend",
    "PAGE",
]
