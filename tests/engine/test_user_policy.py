import hashlib

import pytest

import cbench as api
from tests.support.commands import TINY

SHORTEST_FIRST = """import cbench

class Shortest(cbench.Policy):
    def priority(self, request):
        return request.max_tokens
"""
LONG_THEN_SHORT = [(0, 10, 30), (0, 10, 20), (0, 10, 10)]


@pytest.fixture
def policy(tmp_path):
    (tmp_path / "mine.py").write_text(SHORTEST_FIRST)
    return tmp_path / "mine.py"


def test_a_users_policy_orders_a_simulation_and_its_result_opens_without_the_file(cbench, policy):
    done = cbench.simulate("--max-seqs", 1, "--policy", f"{policy}:Shortest", **cbench.trace(*LONG_THEN_SHORT))
    assert done.requests["queue_s"].round(6).tolist() == [0.3, 0.1, 0]
    digest = hashlib.sha256(policy.read_bytes()).hexdigest()
    policy.write_text("raise SystemExit('it was run')")
    cbench("report", done.folder)
    assert api.load(done.folder).summary["config"]["target"]["runtime"]["policy_sha256"] == digest


@pytest.mark.slow
def test_a_users_policy_orders_the_real_engine(cbench, policy):
    rows = [(0, 10, 1500), (0.02, 10, 30), (0.02, 10, 20), (0.02, 10, 10)]
    done = cbench.run(*TINY, "--max-seqs", 1, "--policy", f"{policy}:Shortest", **cbench.trace(*rows))
    assert done.requests["first_token_s"][1:].is_monotonic_decreasing
    assert "policy_sha256" in done.summary["config"]["target"]["runtime"]


@pytest.mark.slow
def test_a_users_policy_is_swept_beside_a_built_in_one(cbench, policy):
    flags = "--max-seqs", 1, "--policy", f"fcfs,{policy}:Shortest", "--slo", "e2e:350ms", "--workers", 1
    done = cbench.simulate(*flags, command="sweep", **cbench.trace(*LONG_THEN_SHORT))
    attainments = [api.load(path.parent).summary["slo"]["attainment"] for path in done.folder.rglob("summary.json")]
    assert sorted(attainments) == pytest.approx([1 / 3, 2 / 3])


@pytest.mark.parametrize(
    ("old", "new", "code", "message"),
    [
        ("request.max_tokens", "request.size", 1, "mine.py, line 5: AttributeError"),
        ("return request.max_tokens", "request.max_tokens = 1", 1, "mine.py, line 5: AttributeError"),
        ("request.max_tokens", "None", 1, "returned None"),
        ("request.max_tokens", "10**400", 1, "returned a number beyond"),
        ("return request.max_tokens", "import sys; sys.exit(0)", 1, "mine.py, line 5: SystemExit"),
        ("import cbench", "import sys; sys.exit(0)", 2, "mine.py, line 1: SystemExit"),
        ("request):", "request)", 2, "mine.py, line 4: SyntaxError"),
        ("class Shortest", "class Other", 2, "it has Other"),
    ],
)
def test_a_mistake_in_a_policy_is_named(cbench, policy, old, new, code, message):
    policy.write_text(SHORTEST_FIRST.replace(old, new))
    assert message in " ".join(cbench.simulate("--policy", f"{policy}:Shortest", code=code).err.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "message"), [("return 10**400", "returned a number beyond"), ("raise SystemExit(0)", "line 5: SystemExit")]
)
def test_a_mistake_in_a_policy_is_named_on_the_real_engine(cbench, policy, body, message):
    policy.write_text(SHORTEST_FIRST.replace("return request.max_tokens", body))
    done = cbench.run(*TINY, "--policy", f"{policy}:Shortest", code=1)
    assert message in " ".join(done.err.split()) and "Traceback" not in done.out + done.err


def test_a_workload_file_cannot_run_a_policy(cbench, policy):
    assert "never runs code" in cbench.simulate(engine={"policy": f"{policy}:Shortest"}, code=2).err
