import asyncio
import json
import re
from pathlib import Path

NOTEBOOK = Path(__file__).parents[3] / "docs" / "example.ipynb"


def test_the_example_notebook_runs_and_its_results_show_themselves(cbench):
    cells = [cell["source"] for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]

    async def run_as_a_kernel_does():
        names, shown = {}, []
        for *statements, expression in cells:
            exec("".join(statements), names)
            shown.append(eval(expression, names)._repr_html_())
        return shown

    run, slowest, sweep, comparison = asyncio.run(run_as_a_kernel_does())
    assert "SLO missed" in run and "queue_s" in slowest and "<script" not in run
    verdicts = [re.sub("<.*?>", "", re.search('id="verdict">(.*)', html)[1]) for html in (sweep, comparison)]
    assert "--max-seqs 32" in verdicts[0] and "meets the SLO" in verdicts[1]
