# Short chat turns at 60% of what the target can take. About two minutes on 2 CPU cores.
name: chat
duration: 30s
min_requests: 100 # a slow target runs longer, so that p99 has something to stand on
arrival: {process: poisson, rate: 60%}
prompt_tokens: {dist: lognormal, median: 96, sigma: 0.6, min: 16, max: 512}
output_tokens: {dist: lognormal, median: 32, sigma: 0.5, min: 8, max: 128}
slo: {ttft: 20x, tpot: 15x} # multiples of the latencies of an idle target
