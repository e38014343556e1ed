"""Public data at pinned revisions. It is fetched once, and read from the cache after that."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import UserError, first_line

LONGBENCH_REPOSITORY = "zai-org/LongBench"
LONGBENCH_REVISION = "5e628be450b7e67fb7ae6e201bd6d8f7056f7672"
GITHUB = "https://raw.githubusercontent.com"
_PROMPTS = "THUDM/LongBench/2e00731f8d0bff23dc4325161044d0ed8af94c1e/LongBench/config/dataset2prompt.json"
_ESSAYS = "FranxYao/Long-Context-Data-Engineering/2b38d528a98d61a846fbeacc9d9754e0a59cc3ff/eval/needle/PaulGrahamEssays"
_ESSAY_NAMES = """
addiction aord apple avg before bias boss copy corpdev desres diff ecw founders foundervisa gap gba gh goodtaste hubs
iflisp island know langdes laundry love mod newideas nft philosophy popular pow rootsoflisp rss siliconvalley
startuplessons submarine sun superangels todo unions useful vb vcsqueeze vw want web20 weird wisdom worked
"""


@contextmanager
def _fetching(what: str, way_out: str) -> Iterator[Any]:
    import datasets

    datasets.disable_progress_bars()
    try:
        # A pinned file cannot change, so a cached copy is used without asking the server.
        yield datasets.DownloadManager(download_config=datasets.DownloadConfig(use_etag=False))
    except Exception as error:  # three HTTP clients lie underneath, with no error class in common
        cause = first_line(error).rstrip(".")
        raise UserError(f"Cannot download {what} ({cause}). Check the network, or pass {way_out}.") from None


def longbench_records() -> Path:
    """The archive is read directly, as `datasets` no longer runs this data set's loading script."""
    from huggingface_hub import hf_hub_download

    with _fetching("LongBench", "--data") as manager:
        archive = hf_hub_download(LONGBENCH_REPOSITORY, "data.zip", repo_type="dataset", revision=LONGBENCH_REVISION)
        return Path(manager.extract(archive), "data")


def longbench_prompts() -> Path:
    with _fetching("LongBench's prompt templates", "--prompts") as manager:
        return Path(manager.download(f"{GITHUB}/{_PROMPTS}"))


def essays() -> list[Path]:
    with _fetching("Paul Graham's essays", "--haystack builtin") as manager:
        return [Path(manager.download(f"{GITHUB}/{_ESSAYS}/{name}.txt")) for name in _ESSAY_NAMES.split()]
