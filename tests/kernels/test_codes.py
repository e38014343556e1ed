import pytest
import torch

from helpers import TRITON, device_for, relative_error
from tq_hf.codebooks import CURVES, build_codec, curved_segment
from tq_kernels import coding
from tq_kernels.backend import select_backend
from tq_kernels.bitpack import pack_streams, unpack_streams
from tq_kernels.format import Fit, Pages, Segment

SEGMENTS = [
    *((curved_segment(40, width),) for width in range(1, 9)),
    (Segment(8, 8), Segment(32, 5)),
    (Segment(16, 3), Segment(24, 2), Segment(40, 1, Fit.RESIDUAL)),
    (Segment(40, 1, Fit.RESIDUAL),),
]


def round_trip(writer, reader, segments, tokens, cuts=()):
    device = torch.device(device_for("triton" if "triton" in (writer, reader) else "cpu"))
    pages = Pages.empty(build_codec(segments, 0).to(device), *tokens.shape[:2], centred=False).with_room(
        tokens.shape[2]
    )
    for start, stop in zip((0, *cuts), (*cuts, tokens.shape[2]), strict=True):
        coding.write(select_backend(writer, device), pages, tokens[:, :, start:stop].to(device), start)
    coords = select_backend(reader, device).decode(pages, 0, pages.capacity)
    return coding.unfold(pages, coords)[:, :, : tokens.shape[2]].cpu()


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
    "segments", SEGMENTS, ids=lambda segments: "+".join(f"{s.width}{s.fit.name}" for s in segments)
)
def test_kernels_write_and_read_the_reference_format(backend, segments):
    tokens = torch.randn(1, 2, 150, 40) * torch.rand(150, 1)
    tokens[0, 0, 7] = 0
    reference = round_trip("torch", "torch", segments, tokens)
    assert relative_error(round_trip("torch", backend, segments, tokens), reference) < 1e-6
    written = round_trip(backend, "torch", segments, tokens, cuts=(37, 38))
    same = (written - reference).norm(dim=3) <= 1e-5 * tokens.norm(dim=3)
    assert same.float().mean() > 0.98  # rounding settles a few ties the other way
    assert relative_error(written, tokens) == pytest.approx(relative_error(reference, tokens), rel=0.01)


@pytest.mark.parametrize("width", range(1, 9))
def test_curves_reach_their_stated_distortion(width):
    segment = curved_segment(512, width)
    tokens = torch.randn(1, 1, 2000, 512)
    codec = build_codec((segment,), 0)
    levels = codec.levels[0] * 512**0.5 / segment.radius
    error = (
        tokens.flatten()[:, None] - levels[torch.bucketize(tokens.flatten(), (levels[1:] + levels[:-1]) / 2)][:, None]
    )
    assert float(error.square().mean()) == pytest.approx(CURVES[width].distortion, rel=0.08)
