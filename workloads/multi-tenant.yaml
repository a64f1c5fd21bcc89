# A noisy tenant floods the engine beside a light one; compare --policy fcfs, fair and priority. About two minutes on
# 2 CPU cores.
name: multi-tenant
duration: 30s
min_requests: 150
prompt_tokens: {dist: lognormal, median: 96, sigma: 0.6, min: 16, max: 512}
output_tokens: {dist: lognormal, median: 32, sigma: 0.5, min: 8, max: 128}
classes:
  - name: light
    tenant: app
    priority: 0
    arrival: {process: poisson, rate: 20%}
    slo: {ttft: 20x}
  - name: noisy # it has no SLO: it only has to finish
    tenant: crawler
    priority: 1
    arrival: {process: gamma, rate: 120%, cv: 2}
