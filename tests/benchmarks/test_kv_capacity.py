import pytest

from benchmarks.kv_capacity import main


@pytest.mark.parametrize(("logged_gib", "code"), [(19.53, 0), (23, 1)])
def test_a_logged_cache_outside_the_tolerance_fails_the_script(tmp_path, capsys, logged_gib, code):
    rows = [f"google/gemma-3-27b-it,--gpu-memory-utilization 0.95,51.45,{logged_gib}", "someone/other,,1,2"]
    (path := tmp_path / "logs.csv").write_text("\n".join(["model,options,weights_gib,kv_gib", *rows]))
    assert main([str(path)]) == code and "its shape is not known" in capsys.readouterr().out
