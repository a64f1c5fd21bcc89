# Chat at production lengths, for a GPU or the simulator. Two minutes and a probe; seconds when simulated.
name: chat-production
duration: 2m
warmup: 10s
arrival: {process: poisson, rate: 60%}
# Medians as in the conversation trace of Azure/AzurePublicDataset (Patel et al., "Splitwise", ISCA 2024; CC BY 4.0).
prompt_tokens: {dist: lognormal, median: 1020, sigma: 0.7, min: 16, max: 6000}
output_tokens: {dist: lognormal, median: 129, sigma: 0.8, min: 8, max: 1000}
slo: {ttft: 1s, tpot: 50ms}
