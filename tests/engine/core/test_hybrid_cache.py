import pytest

from cbench.engine.core.footprint import CacheSpec, Footprint
from cbench.engine.core.request import Submit
from tests.support.checking import run_checked

# A token in every layer takes 4 bytes, so a step's kv_used_tokens is a quarter of the bytes held.
FULL = {"layers": 1, "token_bytes": 1}
WINDOWED = [FULL, {"layers": 3, "token_bytes": 1, "span": 64}]
CHUNKED = [FULL, {"layers": 3, "token_bytes": 1, "span": 64, "is_chunked": True}]
MAMBA = [{"layers": 1, "token_bytes": 4}, {"layers": 2, "state_bytes": 200, "block_tokens": 64, "num_states": 2}]


def text(name, length):
    return [name] * length


def one_by_one(prompts, cache, max_tokens=1, **options):
    """The cached tokens of each prompt, when each is sent after the last has ended."""
    submits = [Submit(number, list(prompt), max_tokens, arrival=5.0 * number) for number, prompt in enumerate(prompts)]
    script = run_checked(submits, cache=cache, **options)
    return [script.finished[submit.id].stats.cached_tokens for submit in submits]


def test_a_sequence_holds_its_window_and_in_its_prefill_one_step_more():
    steps = run_checked([Submit(0, text(5, 800), 33)], cache=WINDOWED, token_budget=128).steps
    window = 64 + 16  # it can begin and end within a block
    assert {step.kv_used_tokens for step in steps if step.prefill_tokens} == {(800 + 3 * (window + 128)) // 4}
    assert [step.kv_used_tokens for step in steps[-32:]] == [(n + 3 * window) // 4 for n in [816] * 16 + [832] * 16]


def test_a_window_grows_until_it_is_full_and_a_chunk_is_emptied():
    def window_tokens(cache):
        steps = run_checked([Submit(0, text(5, 16), 145)], cache=cache).steps[2::16]
        return [(4 * step.kv_used_tokens - 32 - 16 * number) // 3 for number, step in enumerate(steps)]

    assert window_tokens(WINDOWED) == [32, 48, 64, 80, 80, 80, 80, 80, 80]
    assert window_tokens(CHUNKED) == [32, 48, 64, 16, 32, 48, 64, 16, 32]


@pytest.mark.parametrize("max_seqs", [8, 64])
def test_as_many_run_as_fit_whatever_max_seqs_allows(max_seqs):
    submits = [Submit(number, text(5 + number, 480), 160) for number in range(12)]
    steps = run_checked(submits, cache=WINDOWED, kv_blocks=76, max_seqs=max_seqs, on_full="wait").steps
    assert max(step.running for step in steps) == 76 * 16 * 4 // (640 + 3 * 80) == 5


def test_states_limit_short_sequences():
    submits = [Submit(number, text(5 + number, 4), 20) for number in range(12)]
    steps = run_checked(submits, cache=MAMBA, kv_blocks=52, max_seqs=64, on_full="wait").steps
    assert max(step.running for step in steps) == 52 * 16 * 4 // (400 + 64 * 4) == 5


def test_a_request_longer_than_the_cache_in_tokens_runs_if_its_layers_fit():
    longest = Footprint([CacheSpec(**spec) for spec in WINDOWED], 64).longest_sequence(20, 2048)
    assert longest == 20 * 16 * 4 - 3 * (80 + 64)
    submits = [Submit(extra, text(5 + extra, longest - 10 + extra), 10) for extra in (0, 1)]
    finished = run_checked(submits, cache=WINDOWED, kv_blocks=20).finished
    assert [finished[extra].reason for extra in (0, 1)] == ["length", "cache_too_small"]


@pytest.mark.parametrize(("cache", "reused"), [([], [0, 288, 288]), (WINDOWED, [0, 0, 288]), (MAMBA, [0, 0, 256])])
def test_a_shared_prefix_is_reused_once_a_second_prompt_has_shown_where_it_ends(cache, reused):
    assert one_by_one([text(5, 300) + text(6 + user, 100) for user in range(3)], cache) == reused


@pytest.mark.parametrize(("cache", "reused"), [([], 384), (WINDOWED, 288), (MAMBA, 384)])
def test_the_next_turn_resumes_at_the_last_prompt_with_windows_and_at_the_last_output_with_a_state(cache, reused):
    reply = run_checked([Submit(0, text(5, 300), 100)]).replies[0]
    assert one_by_one([text(5, 300), text(5, 300) + reply + text(6, 20)], cache, max_tokens=100) == [0, reused]


def test_a_prefix_whose_checkpoint_was_evicted_is_computed_again():
    prompts = [text(5, 200), text(6, 200), text(5, 200)]
    assert one_by_one(prompts, MAMBA, kv_blocks=80) == [0, 0, 192]
    assert one_by_one(prompts, MAMBA, kv_blocks=41) == [0, 0, 0]


def test_requests_with_one_system_prompt_share_its_window():
    users = [text(5, 320) + text(6 + user, 8) for user in range(6)]
    submits = [Submit(user, prompt, 8, arrival=min(user, 2) * 5.0) for user, prompt in enumerate(users)]
    last = run_checked(submits, cache=WINDOWED).steps[-1]
    assert (last.running, last.kv_used_tokens) == (4, (320 + 3 * 64 + 4 * 16 * 4) // 4)
