import pytest
from click.shell_completion import ShellComplete

from xentcli.cli.commands import build


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("so", ["softmax"]),
        ("loss --tempe", ["--temperature"]),
        ("loss --backend c", ["cpu", "cuda"]),
        ("update a b --op a", ["assign", "add"]),
        ("softmax x --dtype b", ["bfloat16"]),
        ("compare a b --fail-if kl_me", ["kl_mean", "kl_median"]),
        ("run --fail-if loss_m", ["loss_mean"]),
        ("loss --threads ", []),
    ],
)
def test_words(line, offered):
    *before, typed = line.split(" ")
    items = ShellComplete(build(), {}, "xent", "").get_completions(before, typed)
    assert [item.value for item in items] == offered


@pytest.mark.parametrize(
    "line", ["loss ", "loss a ", "loss a b -o ", "loss --mask ", "loss --plot ", "run ", "info a "]
)
def test_paths_are_left_to_the_shell(line):
    *before, typed = line.split(" ")
    assert [item.type for item in ShellComplete(build(), {}, "xent", "").get_completions(before, typed)] == [
        "file"
    ]
