"""The figures that TurboQuant's paper (arXiv:2504.19874) reports for its first model."""

MODEL = "meta-llama/Llama-3.1-8B-Instruct"
CONTEXT = 131_072  # its tokens
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # stands in for it on a laptop
ESSAYS_SHA256 = "b3a70ebc054f2eab5057baf3c4b7e857711472be8086240a516fd29b648ad857"  # the 49, joined in name order
NEEDLE_LENGTHS = (4_000, 104_000)
LONGBENCH_RECORDS, LONGBENCH_MAX_LENGTH = 3668, 100_000
CATEGORIES = ("SingleQA", "MultiQA", "Summarization", "Few-shot", "Synthetic", "Code")

# Table 1: bits, the categories, and the mean of the 13 tasks. KIVI's 3 and 5 bits are taken to be 2 and 4-bit codes.
LONGBENCH = {
    "full": (16, 45.29, 45.16, 26.55, 68.38, 59.54, 46.28, 50.06),
    "kivi:2": (3, 43.38, 37.99, 27.16, 68.38, 59.50, 44.68, 48.50),
    "kivi:4": (5, 45.04, 45.70, 26.47, 68.57, 59.55, 46.41, 50.16),
    "polarquant": (3.9, 45.18, 44.48, 26.23, 68.25, 60.07, 45.24, 49.78),
    "paper-script:2.5": (2.5, 44.16, 44.96, 24.80, 68.01, 59.65, 45.76, 49.44),
    "paper-script:3.5": (3.5, 45.01, 45.31, 26.00, 68.63, 59.95, 46.17, 50.06),
}
# The paper gives no widths here, only "a quarter of the memory". These methods are the nearest to that from below.
NEEDLE = {
    "full": 0.997,
    "paper-script:3.5": 0.997,
    "polarquant": 0.995,
    "kivi:2": 0.981,
    "pyramidkv:0.25": 0.895,
    "snapkv:0.25": 0.858,
}


def is_its_model(name: str) -> bool:
    """Whether this is the paper's model, also under its older name, in a mirror, or in a folder."""
    return name.rstrip("/\\").lower().endswith("llama-3.1-8b-instruct")
