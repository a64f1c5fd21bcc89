# Everything at once and no SLO: the highest throughput. About a minute on 2 CPU cores; raise --requests on a GPU.
name: offline-batch
requests: 128
arrival: {process: offline}
prompt_tokens: {dist: lognormal, median: 96, sigma: 0.6, min: 16, max: 512}
output_tokens: {dist: lognormal, median: 32, sigma: 0.5, min: 8, max: 128}
