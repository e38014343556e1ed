"""Public data at pinned revisions. It is fetched once, and read from the cache after that."""

import hashlib
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import UserError, first_line

LONGBENCH_REPOSITORY = "zai-org/LongBench"
LONGBENCH_REVISION = "5e628be450b7e67fb7ae6e201bd6d8f7056f7672"
ARCHIVE_SHA256 = "cb45b11a4133c6bc1d6a44b0f8e701335ff1e543195db1103472e575857f7f64"
PROMPTS_SHA256 = "56d22ad4f382169c2b8a11ff4c982a4a1bea096c8152b0f0b85b64686b157c30"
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


def _checked(path: str, sha256: str) -> Path:
    with open(path, "rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise ValueError(f"{path} does not have the published SHA-256; delete it to fetch it again")
    return Path(path)


def longbench_records() -> zipfile.Path:
    """Members are read straight from the archive: an extraction could be seen half done by another process."""
    from huggingface_hub import hf_hub_download

    with _fetching("LongBench", "--data"):
        archive = hf_hub_download(LONGBENCH_REPOSITORY, "data.zip", repo_type="dataset", revision=LONGBENCH_REVISION)
        return zipfile.Path(_checked(archive, ARCHIVE_SHA256), "data/")


def longbench_prompts() -> Path:
    with _fetching("LongBench's prompt templates", "--prompts") as manager:
        return _checked(manager.download(f"{GITHUB}/{_PROMPTS}"), PROMPTS_SHA256)


def essays() -> list[Path]:
    with _fetching("Paul Graham's essays", "--haystack builtin") as manager:
        return [Path(manager.download(f"{GITHUB}/{_ESSAYS}/{name}.txt")) for name in _ESSAY_NAMES.split()]
