# Conversations in which each turn carries the earlier ones; try --no-prefix-cache. About two minutes on 2 CPU cores.
name: multi-turn
duration: 45s
min_requests: 100
arrival: {process: poisson, rate: 50%} # of new conversations
turns: {count: {dist: uniform, min: 2, max: 5}, think: 2s, think_cv: 1}
prefix: 64 # a system prompt
prompt_tokens: {dist: lognormal, median: 40, sigma: 0.5, min: 8, max: 200} # what each turn adds
output_tokens: {dist: lognormal, median: 24, sigma: 0.5, min: 8, max: 96}
slo: {ttft: 10x, tpot: 8x}
