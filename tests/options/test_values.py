import pytest

from xentcli.options import values


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("64MiB", 64 << 20),
        ("2GB", 2 * 10**9),
        ("1.5g", 15 * 10**8),
        ("4096", 4096),
        (4096, 4096),
        ("1 kib", 1024),
    ],
)
def test_sizes(text, size):
    assert values.size(text) == size


@pytest.mark.parametrize(
    ("parse", "given"),
    [
        *((values.size, text) for text in ("", "0", "-1", "MiB", "1e999", "5 apples", True)),
        *((values.chunk_sizes, text) for text in ("", "0,1", "-2", "1,,2", "1.5", [])),
        *((values.condition, text) for text in ("kl_mean", "kl_mean=1", "kl_mean>nan", ">1", 3)),
        *((values.number(), text) for text in ("nan", "inf", "one", True, [1])),
        *((values.integer(1, 9), text) for text in (0, "10", 1.5, True, "9" * 5000)),
    ],
    ids=lambda value: str(value)[:12],
)
def test_refusals(parse, given):
    with pytest.raises(ValueError):
        parse(given)


def test_a_condition_holds_of_a_null():
    at_least = values.condition("accuracy >= 0.5")
    assert [bool(at_least.met_in({"accuracy": value})) for value in (0.4, 0.5, None)] == [False, True, True]
