"""`cbench run`: one target on one workload."""

from dataclasses import replace

from cbench.harness.options.study import StudyOptions
from cbench.harness.options.vllm import translate
from cbench.harness.results.folder import check_unused, new_folder
from cbench.harness.running.measure import RunResult, RunSpec, measure
from cbench.harness.running.probe import check_consent, require_slo, resolve, run_probe
from cbench.harness.running.progress import Progress
from cbench.harness.running.run_config import run_options
from cbench.harness.studies.run import vllm as vllm_run
from cbench.harness.workload.schedule.build import build_schedule, sample_schedule


def run(
    options: StudyOptions, progress: Progress, *, repeats: int = 1, check: bool = False, advice: bool = True
) -> list[RunResult]:
    """Repeats go into subfolders, and end at the first that does not complete."""
    typed, vllm, result_flags = options, options.vllm, vllm_run.result_flags(options)
    options = translate(options, progress.log)
    workload, choice = options.workload(), options.choice()
    if check:
        require_slo(workload, "--check")
    check_unused(options.out)
    check_consent(workload, choice, may_saturate=options.may_saturate)
    choice.check(workload)
    spec = RunSpec(workload, sample_schedule(workload), run_options(options), options.out)
    if vllm.ready_check_timeout_sec and choice.urls:
        vllm_run.wait_until_ready(choice, spec, vllm.ready_check_timeout_sec)

    def measure_once(spec: RunSpec) -> RunResult:
        result = measure(target, spec, progress)
        is_whole = not (result.was_interrupted or result.target_failed)
        summary, curve = result.summary, result.summary.cache_curve
        has_questions = summary.slo.met is False or (curve and curve.unsure)
        if advice and is_whole and has_questions and summary.config.target.engine:
            from cbench.harness.studies.advice.study import add_advice  # it imports pandas

            result = replace(result, summary=add_advice(result, spec, choice, progress.log))
        vllm_run.report_like_vllm(typed, result_flags, spec, result.folder, progress.log)
        return result

    with choice.open(workload, progress.log) as target:
        if workload.has_relative_rate or workload.has_relative_limits:
            workload, probe = resolve(workload, run_probe(target, workload, progress.log), simulated=target.simulated)
            spec = RunSpec(workload, build_schedule(workload), replace(spec.options, probe=probe), options.out)
            progress.log(f"Using {'; '.join(probe.rates + probe.limits)}.")
        if vllm.num_warmups:
            vllm_run.warm_up(target, spec, vllm.num_warmups, vllm.max_concurrency, progress.log)
        if repeats == 1:
            return [measure_once(spec)]
        target.prepare(spec.schedule)
        folder, results = new_folder(options.out, workload.title), []
        for number in range(1, repeats + 1):
            repeat = replace(spec, out=folder / f"repeat-{number}", label=f"Repeat {number}/{repeats}")
            results.append(measure_once(repeat))
            if results[-1].failure:
                break
        return results
