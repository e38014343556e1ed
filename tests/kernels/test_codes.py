import pytest
import torch

from helpers import TRITON, relative_error
from stores import device_for
from tq_hf.spec.tables import build_tables, curved_segment
from tq_hf.vectors import pages
from tq_kernels.bitpack import pack_streams, unpack_streams
from tq_kernels.format import CURVES, TRELLIS_CURVES, Codec, Scaling, Segment, page_count
from tq_kernels.plan import plan_of
from tq_kernels.pool import Codebook, Pool
from tq_kernels.selection import select_backend

SEGMENTS = [
    *((curved_segment(40, width),) for width in range(1, 9)),
    tuple(
        curved_segment(channels, width)._replace(scaling=Scaling.SAME_NORM) for channels, width in ((16, 4), (24, 1))
    ),
    pytest.param((curved_segment(8, 4, trellis=True), curved_segment(32, 1, trellis=True)), marks=pytest.mark.slow),
    pytest.param((curved_segment(10, 3, trellis=True), curved_segment(30, 2, trellis=True)), marks=pytest.mark.slow),
    (Segment(8, 8), Segment(32, 5)),
    (Segment(16, 3), Segment(24, 2), Segment(40, 1, Scaling.RESIDUAL)),
    (Segment(40, 1, Scaling.RESIDUAL),),
]

WIDENED = (curved_segment(40, 8), curved_segment(40, 3)._replace(scaling=Scaling.RESIDUAL))


@pytest.fixture
def round_trip(monkeypatch):
    def run(writer, reader, segments, tokens, cuts=()):
        device = torch.device(device_for("triton" if "triton" in (writer, reader) else "cpu"))
        monkeypatch.setattr(pages, "backend_for_vectors", lambda pool: select_backend(writer, device))
        codec = Codec(segments, tokens.shape[1], centred=False)
        codebook = Codebook.of(plan_of([codec]), [build_tables(codec, 0)], device)
        pool, (levels, rotation) = Pool.empty(codebook, page_count(len(tokens))), codebook.tables(codec)
        for start, stop in zip((0, *cuts), (*cuts, len(tokens)), strict=True):
            pages.write(pool, start, tokens[start:stop].to(device))
        coords = select_backend(reader, device).unpack(pool.strip(0), codec, levels)
        return (coords @ rotation).flatten(0, 1)[: len(tokens)].cpu()

    return run


@pytest.mark.parametrize("width", range(1, 9))
def test_a_stream_is_its_codes_in_little_endian_order(width):
    codes = torch.randint(1 << width, (16, 5))
    words = pack_streams(codes, width)
    for stream in range(5):
        number = sum(int(code) << (index * width) for index, code in enumerate(codes[:, stream]))
        assert words[:, stream].contiguous().numpy().astype("<i2").tobytes() == number.to_bytes(2 * width, "little")
    assert torch.equal(unpack_streams(words), codes.int())


@pytest.mark.parametrize("backend", ["numba", TRITON])
@pytest.mark.parametrize(
    "segments", SEGMENTS, ids=lambda segments: "+".join(f"{s.width}{'t' * s.trellis}{s.scaling.name}" for s in segments)
)
def test_kernels_write_and_read_the_reference_format(round_trip, backend, segments):
    tokens = torch.randn(300, 40) * torch.rand(300, 1)
    tokens[7] = 0
    reference = round_trip("torch", "torch", segments, tokens)
    assert relative_error(round_trip("torch", backend, segments, tokens), reference) < 1e-6
    written = round_trip(backend, "torch", segments, tokens, cuts=(37, 38))
    # Rounding settles ties either way, so tokens may differ from the reference's, but may not be worse.
    errors, reference_errors = (written - tokens).norm(dim=1), (reference - tokens).norm(dim=1)
    assert (errors <= 1.1 * reference_errors).all()
    assert ((errors - reference_errors).abs() <= 0.01 * reference_errors).float().mean() > 0.98
    assert relative_error(written, tokens) == pytest.approx(relative_error(reference, tokens), rel=0.01)


@pytest.mark.parametrize("backend", ["torch", "numba", TRITON])
def test_a_scale_keeps_either_the_inner_product_or_the_norm(round_trip, backend):
    tokens, unbiased = torch.randn(128, 40), curved_segment(40, 1)
    decoded = round_trip(backend, "torch", (unbiased,), tokens)
    assert torch.allclose((decoded * tokens).sum(1), tokens.square().sum(1), rtol=0.01)
    decoded = round_trip(backend, "torch", (unbiased._replace(scaling=Scaling.SAME_NORM),), tokens)
    assert torch.allclose(decoded.norm(dim=1), tokens.norm(dim=1), rtol=0.01)


@pytest.mark.parametrize("width", range(1, 9))
def test_curves_reach_their_stated_distortion(width):
    segment = curved_segment(512, width)
    tokens = torch.randn(1, 1, 2000, 512)
    levels = build_tables(Codec((segment,), 512, centred=False), 0).levels[0] * 512**0.5 / segment.radius
    error = (
        tokens.flatten()[:, None] - levels[torch.bucketize(tokens.flatten(), (levels[1:] + levels[:-1]) / 2)][:, None]
    )
    assert float(error.square().mean()) == pytest.approx(CURVES[width].distortion, rel=0.08)


@pytest.mark.parametrize("width", TRELLIS_CURVES)
def test_trellis_codes_reach_their_stated_distortion(round_trip, width):
    tokens, segment = torch.randn(256, 512), curved_segment(512, width, trellis=True)
    cosines = torch.cosine_similarity(round_trip("numba", "torch", (segment,), tokens), tokens)
    assert 1 - float(cosines.square().mean()) == pytest.approx(segment.distortion, rel=0.05)


@pytest.mark.parametrize("backend", ["torch", "numba", pytest.param("triton", marks=[*TRITON.marks, pytest.mark.slow])])
@pytest.mark.parametrize(
    "segments", [*SEGMENTS, WIDENED, *((curved_segment(40, width, trellis=True),) for width in TRELLIS_CURVES)]
)
def test_no_codec_has_a_bias(round_trip, backend, segments):
    tokens = torch.randn(8192 if backend == "numba" else 2048, 40)
    errors = round_trip(backend, "torch", segments, tokens) - tokens
    by_chance = errors.std() / len(tokens) ** 0.5
    assert errors.mean(0).square().mean().sqrt() < 1.4 * by_chance


@pytest.mark.parametrize("backend", ["torch", "numba", TRITON])
def test_a_second_code_holds_what_the_widest_has_missed(round_trip, backend):
    tokens = torch.randn(256, 40)
    widest, widened = (round_trip(backend, backend, segments, tokens) for segments in (WIDENED[:1], WIDENED))
    assert relative_error(widened, tokens) < relative_error(widest, tokens) / 4
