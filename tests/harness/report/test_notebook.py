import asyncio
import json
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
    assert "Best by goodput: --max-seqs 32" in sweep and "meets the SLO, which" in comparison
