import shlex
import subprocess

import pytest

from cbench.harness.report.commands import changed_options, pieces, wrapped

COMMAND = (
    """echo serve --max-num-seqs 256 --no-prefix-cache --config '{"a": "b  --c"}' --name 'it'"'"'s' end  # on node-0"""
)


def test_a_flag_stays_with_its_value():
    assert pieces(COMMAND)[2:5] == ["--max-num-seqs 256", "--no-prefix-cache", """--config '{"a": "b  --c"}'"""]


@pytest.mark.parametrize("width", [10, 30, 50, 200])
def test_a_shell_reads_a_wrapped_command_as_the_same_words(width):
    text = wrapped(COMMAND, width)
    assert subprocess.check_output(["sh", "-c", text]) == subprocess.check_output(["sh", "-c", COMMAND])
    assert "--max-num-seqs 256" in text and (
        width < 50 or max(len(line) for line in text.splitlines()[:-1] or [""]) <= width
    )


def test_a_changed_option_replaces_the_one_that_was_given():
    given = shlex.split("--url a --url b --no-prefix-cache --max-seqs 4 --tp 2")
    changed = changed_options(given, ["--prefix-cache", "--max-seqs", "8"], without=["--tp"])
    assert shlex.join(changed) == "--url a --url b --prefix-cache --max-seqs 8"
