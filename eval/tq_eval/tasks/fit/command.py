from argparse import ArgumentParser, Namespace

from ...inputs.arguments import add, count
from ...inputs.paper import SMALL_MODEL

ABOUT = "How long a context fits in a given memory, weights included, with and without compression."


def add_arguments(parser: ArgumentParser) -> None:
    add(parser, "--model", str, "a Hub name or a folder; only its config is read", SMALL_MODEL)
    add(parser, "--memory", str, "all that the process may take on its device, such as 24GB", required=True)
    add(parser, "--device", str, "where the model will run (default: as on this machine)", choices=("cpu", "cuda"))
    dtypes = ("auto", "float32", "bfloat16", "float16")
    add(parser, "--dtype", str, "auto is the model's own on a GPU, else float32", "auto", choices=dtypes)
    add(parser, "--tokens", count, "also give the peak at this length")
    parser.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")


def run(given: Namespace) -> None:
    from ...running.models import Model
    from .measure import run_fit

    model = Model(given.model, dtype_name=given.dtype, trust_remote_code=given.trust_remote_code)
    run_fit(model, given.memory, device_type=given.device, tokens=given.tokens)
