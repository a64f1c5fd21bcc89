# Long prompts and short answers: prefill stalls other streams, and the token budget decides for how long. For a GPU
# or the simulator; a minute and a probe.
name: retrieval
duration: 60s
min_requests: 100
arrival: {process: poisson, rate: 60%}
prefix: 512 # instructions that every request shares
prompt_tokens: {dist: lognormal, median: 3500, sigma: 0.4, min: 1000, max: 7000}
output_tokens: {dist: lognormal, median: 100, sigma: 0.5, min: 16, max: 400}
slo: {ttft: 2s, max_itl: 100ms}
