"""An autoscaler's settings as a Kubernetes manifest, on the server's own gauges."""

from cbench.engine.core.config import Autoscale

_GAUGES = {  # of the running and the waiting requests
    "vllm": ("vllm:num_requests_running", "vllm:num_requests_waiting"),
    "sglang": ("sglang:num_running_reqs", "sglang:num_queue_reqs"),
    "trtllm": ("trtllm_num_requests_running", "trtllm_num_requests_waiting"),
    "cbench": ("cbench_requests_running", "cbench_requests_waiting"),
}
_NEEDS = {
    "sglang": "Start the server with --enable-metrics.",
    "trtllm": "Set return_perf_metrics and enable_iter_perf_stats, and scrape /prometheus/metrics.",
}


def autoscaler_manifest(server: str, settings: Autoscale) -> str:
    """No server has one gauge of its unfinished requests, so a rule of prometheus-adapter adds two."""
    assert settings.target
    name, metric, gauges = server, "unfinished_requests", _GAUGES[server]
    query = " + ".join(f"sum({gauge}{{<<.LabelMatchers>>}}) by (<<.GroupBy>>)" for gauge in gauges)
    target = f"{settings.target:.0f}" if settings.target.is_integer() else f"{1000 * settings.target:.0f}m"
    changed = settings.model_dump(exclude_defaults=True)
    tolerance = f", tolerance: {settings.tolerance:g}" if "tolerance" in changed else ""
    needs = [f"Put your own Deployment's name in place of {name}.", *([_NEEDS[server]] if server in _NEEDS else [])]
    needs += [f"It assumes a sync period of {settings.period:g}s."] * ("period" in changed)
    return f"""\
# {" ".join(needs)} The metric takes this rule of prometheus-adapter:
#   - seriesQuery: '{gauges[0]}{{namespace!="",pod!=""}}'
#     resources: {{overrides: {{namespace: {{resource: namespace}}, pod: {{resource: pod}}}}}}
#     name: {{matches: '.*', as: {metric}}}
#     metricsQuery: '{query}'
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{name: {name}}}
spec:
  scaleTargetRef: {{apiVersion: apps/v1, kind: Deployment, name: {name}}}
  minReplicas: {settings.min}
  maxReplicas: {settings.max}
  metrics:
    - type: Pods
      pods:
        metric: {{name: {metric}}}
        target: {{type: AverageValue, averageValue: "{target}"}}
  behavior:
    scaleUp: {{stabilizationWindowSeconds: 0{tolerance}}}
    scaleDown: {{stabilizationWindowSeconds: {settings.down_delay:.0f}{tolerance}}}"""
