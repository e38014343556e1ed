import pytest

from count_calls import calls_a_layer


@pytest.mark.parametrize("max_cache_len", [None, 500], ids=["growing", "fixed"])
def test_a_token_makes_at_most_30_calls_a_layer(max_cache_len):
    assert 10 < calls_a_layer(max_cache_len).total() <= 30
