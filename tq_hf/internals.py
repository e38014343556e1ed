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
from .cache.spec import CacheSpec
from .checks import MAX_DIM, require_size
from .files.replacing import replacing
from .host.config import context_length, stable_rotary_length
from .host.running import prefill_progress, read_zeros
from .host.versions import CACHE_KEYWORD, SUPPORTS_BATCHING, cropped_length
from .memory import held_bytes, tensors
from .prefill.chunks import automatic_chunk
from .prefixes.disk import Folder
from .prefixes.kept import Found, KeptPrefixes
from .profiles.passages import built_in_texts
from .profiles.profile import head_shares
from .spec.adaptive import AdaptiveRecipe
from .spec.kinds import whole_history_layers
from .spec.recipe import Ceilings
from .spec.shapes import LayerShape, meta_model, shape_of_exact, shapes_of_model
from .spec.sizes import cache_bytes
from .spec.tables import curved_segment, haar_rotation
