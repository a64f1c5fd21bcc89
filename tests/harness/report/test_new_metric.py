import subprocess
import sys

# Runs commands with one more row in the table of metrics, as if harness/metrics.py had been edited.
WITH_A_NEW_METRIC = """
import importlib.util, shlex, sys
spec = importlib.util.find_spec("cbench.harness.metrics")
row = 'Latency("decode", "Decode time", lambda t: t.last_token_s - t.first_token_s, min_limit_s=0.01),'
source = spec.loader.get_source(spec.name).replace("_LATENCIES = (\\n", f"_LATENCIES = (\\n{row}", 1)
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
exec(source, vars(module))
from cbench.harness.cli.main import main
for line in sys.argv[1:]:
    try:
        main(shlex.split(line))
    except SystemExit as ending:
        assert not ending.code, line
"""


def test_a_latency_added_to_the_table_is_shown_everywhere(cbench):
    load = f"--workload {cbench.workload()} --simulate {cbench.profile()} --slo decode:25ms"
    commands = [f"run {load} --out run", "export run", f"sweep {load} --max-seqs 1,2 --workers 1 --out sweep"]
    commands += ["compare run run --out compare", "history . --out history"]
    terminal = subprocess.check_output([sys.executable, "-c", WITH_A_NEW_METRIC, *commands], text=True)
    assert "4 exceeded the Decode time limit" in terminal
    expected = {
        "run/report.html": ['<th scope="row">Decode time', "<h3>Decode time</h3>", '"label":"Decode time"'],
        "run/summary.md": ["| Decode time | ▲ 30 ms"],
        "run/requests.csv": ["decode_s"],
        "run/latency.hlog": ["Tag=decode"],
        "sweep/report.html": ['<th scope="col">Decode time p95', "<h3>Decode time p95</h3>"],
        "compare/report.html": ["Decode time p50"],
        "history/history.json": ["decode_p95_ms"],
    }
    for name, texts in expected.items():
        content = (cbench.home / name).read_text()
        assert [text for text in texts if text not in content] == [], name
