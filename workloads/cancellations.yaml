# Users who leave in mid-response; shows how soon the engine frees what they held. About two minutes on 2 CPU cores.
name: cancellations
duration: 30s
min_requests: 100
arrival: {process: poisson, rate: 60%}
prompt_tokens: {dist: lognormal, median: 64, sigma: 0.5, min: 16, max: 256}
output_tokens: {dist: lognormal, median: 48, sigma: 0.4, min: 16, max: 128}
cancel: {share: 40%, after_tokens: 8}
slo: {ttft: 10x, tpot: 8x}
