"""The check of flags, on made-up wheels that declare flags as the real ones do."""

import zipfile

import pytest

from benchmarks.server_flags import check, main

VLLM = {
    "vllm/config/cache.py": """
CacheDType = Literal["auto", "fp8", "bfloat16"]
class CacheConfig:
    cache_dtype: CacheDType = "auto"
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    enable_prefix_caching: bool = True
    transfer: TransferConfig | None = None
class TransferConfig:
    kv_connector: str | None = None
    kv_role: Literal["kv_producer", "kv_consumer"] | None = None
""",
    "vllm/engine/arg_utils.py": """
def add_cli_args(group):
    cache_kwargs = get_kwargs(CacheConfig)
    group.add_argument("--kv-cache-dtype", **cache_kwargs["cache_dtype"])
    group.add_argument("--gpu-memory-utilization", **cache_kwargs["gpu_memory_utilization"])
    group.add_argument("--kv-transfer-config", **cache_kwargs["transfer"])
    group.add_argument("--enable-prefix-caching", **{**cache_kwargs["enable_prefix_caching"], "default": None})
""",
    "vllm/envs.py": "VLLM_ALLOW_LONG_MAX_MODEL_LEN: bool = False",
}
SGLANG = {
    "sglang/srt/arg_groups/fields/model.py": """
KV_CHOICES = ["auto", "fp8_e4m3"]
class Model:
    kv_cache_dtype: A[str, Arg(choices=KV_CHOICES)] = "auto"
    disable_radix_cache: A[bool, "Turns it off."] = False
    tp_size: A[int, Arg(help="GPUs.")] = 1
"""
}
SENDER = '--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_producer"}'
FILES = {"vllm": VLLM, "sglang": SGLANG}


def wheel(folder, server, old="", new=""):
    path = folder / f"{server}-9.9-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in FILES[server].items():
            archive.writestr(name, text.replace(old, new))
    return path


@pytest.mark.parametrize(
    ("server", "flag", "old", "new", "problem"),
    [
        ("vllm", "--kv-cache-dtype fp8", '"--kv-cache-dtype"', '"--cache-dtype"', "there is no such flag"),
        ("vllm", SENDER, "kv_connector", "connector", "it has no kv_connector"),
        ("vllm", SENDER, '"kv_producer"', '"kv_both"', "it takes kv_both, kv_consumer"),
        ("vllm", "--kv-cache-dtype fp8", '"fp8"', '"fp8_e4m3"', "it takes auto, bfloat16, fp8_e4m3"),
        ("vllm", "--gpu-memory-utilization 1.0", "le=1", "lt=1", "it has the bound lt=1"),
        ("vllm", "--gpu-memory-utilization 0.98", "float", "int", "it takes a whole number"),
        ("vllm", "--no-enable-prefix-caching", "bool = True", "int = 1", "there is no such flag"),
        ("vllm", "VLLM_ALLOW_LONG_MAX_MODEL_LEN", "LONG_", "", "there is no such environment variable"),
        ("sglang", "--disable-radix-cache", '"Turns it off."', "Arg(no_cli=True)", "there is no such flag"),
        ("sglang", "--disable-radix-cache", "A[bool", "A[int", "it needs a value"),
        ("sglang", "--kv-cache-dtype fp8_e4m3", "fp8_e4m3", "fp8", "it takes auto, fp8"),
        ("sglang", "--tp-size 2", 'help="GPUs."', 'cli_name="--tp"', "there is no such flag"),
    ],
)
def test_a_flag_passes_until_the_source_changes(tmp_path, server, flag, old, new, problem):
    assert dict(check(server, wheel(tmp_path, server)))[flag] is None
    assert dict(check(server, wheel(tmp_path, server, old, new)))[flag] == problem


def test_a_missing_flag_fails_the_script(tmp_path, capsys):
    assert main(["--vllm", str(wheel(tmp_path, "vllm")), "--sglang", str(wheel(tmp_path, "sglang"))]) == 1
    assert "there is no such flag" in capsys.readouterr().out
