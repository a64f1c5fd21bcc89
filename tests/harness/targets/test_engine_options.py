import pytest

from cbench.engine.core.config import EngineOptions
from tests.support.commands import TINY

TWO_CLASSES = [{"name": "a", "priority": 1, "deadline": "9s"}, {"name": "b"}]


@pytest.mark.parametrize("flags", [("--device", "cuda"), ("--threads", 2), ("--random-weights",)], ids=str)
def test_an_option_that_a_simulation_ignores_gets_a_warning(cbench, flags):
    done = cbench.simulate(*flags)
    assert flags[0] in done.warnings["option_ignored"] and flags[0] in done.out + done.err


@pytest.mark.parametrize("policy", ["priority", "deadline", "fair"])
def test_a_policy_with_nothing_to_go_on_gets_a_warning(cbench, policy):
    assert f"--policy {policy}" in cbench.simulate("--policy", policy, priority=3).warnings["option_ignored"]
    assert "option_ignored" not in cbench.simulate("--policy", policy, classes=TWO_CLASSES).warnings


@pytest.mark.slow
def test_the_real_engine_warns_of_an_idle_policy_and_not_of_its_own_options(cbench):
    warnings = cbench.run(*TINY, "--policy", "priority").summary["warnings"]
    assert [w["message"].split()[0] for w in warnings if w["code"] == "option_ignored"] == ["--policy"]


def test_every_option_is_a_flag_and_is_stored_with_the_run(cbench):
    stored = cbench.simulate("--max-num-seqs", 3, engine={"max-wait": "2s"}).summary["config"]["target"]
    assert list(stored["engine_options"]) == list(EngineOptions().model_dump())
    assert (stored["engine_options"]["max_seqs"], stored["engine_options"]["max_wait"]) == (3, 2)


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        (("--policy", "Priorty"), "priority"),
        (("--router", "least_loaded"), "least-loaded"),
        (("--model", "Llama3.1-8B"), "llama-3.1-8b"),
    ],
)
def test_a_misspelt_value_gets_a_suggestion(cbench, flags, hint):
    assert f"did you mean {hint}?" in " ".join(cbench.simulate(*flags, code=2).err.split())
