# Responses outgrow a small KV cache, so requests are preempted; compare the --on-full choices. About a minute on 2 CPU
# cores.
name: kv-pressure
requests: 32
arrival: {process: closed, concurrency: 16}
prompt_tokens: {dist: lognormal, median: 48, sigma: 0.3, min: 16, max: 128}
output_tokens: {dist: lognormal, median: 96, sigma: 0.3, min: 32, max: 192}
slo: {ttft: 60x, max_itl: 60x}
engine: {kv_tokens: 1536} # sixteen prompts fit, and sixteen whole responses do not
