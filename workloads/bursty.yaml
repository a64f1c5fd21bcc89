# The chat turns in bursts, which build queues that the mean rate does not show. About three minutes on 2 CPU cores.
name: bursty
duration: 30s
min_requests: 120
arrival: {process: gamma, rate: 50%, cv: 3} # Poisson has a cv of 1
prompt_tokens: {dist: lognormal, median: 96, sigma: 0.6, min: 16, max: 512}
output_tokens: {dist: lognormal, median: 32, sigma: 0.5, min: 8, max: 128}
slo: {ttft: 10x, tpot: 8x}
