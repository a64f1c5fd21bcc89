# Coding agents: long sessions with tool pauses and sub-agents, whose prompts are nine tenths cached. For the simulator
# or a large GPU; it runs for 10 minutes, or for seconds when simulated.
name: coding-agent
duration: 10m
start: steady
arrival: {process: poisson, rate: 0.1} # of sessions, each of about 27 requests
# The statistics of 28 real sessions in Weka's traces (callanjfox/kv-cache-tester; Apache-2.0), with pauses cut at 10m.
prefix: 12000 # tool definitions
prompt_tokens: # what a turn adds
  dist: empirical
  quantiles: {0: 1, 0.1: 7, 0.2: 47, 0.3: 173, 0.5: 427, 0.6: 704, 0.7: 1216, 0.8: 2282, 0.9: 4125, 0.95: 6499, 0.99: 22055, 1: 60000}
output_tokens:
  dist: empirical
  quantiles: {0: 54, 0.05: 102, 0.2: 156, 0.5: 274, 0.7: 386, 0.8: 525, 0.9: 865, 0.95: 1350, 0.99: 3023, 1: 6299}
turns:
  count: {dist: empirical, quantiles: {0: 3, 0.1: 6, 0.25: 9, 0.5: 21, 0.75: 33, 0.9: 51, 1: 66}}
  first_prompt_tokens: # some sessions resume an earlier one
    dist: empirical
    quantiles: {0: 1135, 0.05: 3161, 0.4: 4437, 0.5: 5756, 0.6: 10523, 0.7: 29721, 0.8: 82659, 0.9: 112744, 1: 148000}
  think: {0: 0s, 0.05: 4s, 0.3: 7s, 0.5: 10s, 0.7: 17s, 0.8: 26s, 0.9: 80s, 0.95: 197s, 0.975: 557s, 1: 10m}
  compact_at: 160000
  edited: 4%
  subagents:
    share: 0.6%
    count: {dist: empirical, values: [1, 2, 3], weights: [1, 1, 2]}
    turns: {dist: empirical, values: [4, 5, 7, 11, 11, 12, 13, 17, 24]}
    prefix: 11136
    first_prompt_tokens: {dist: uniform, min: 200, max: 2200}
    prompt_tokens: {dist: empirical, quantiles: {0: 25, 0.2: 323, 0.5: 2110, 0.8: 6152, 0.95: 17618, 1: 50491}}
    output_tokens: {dist: empirical, quantiles: {0: 79, 0.5: 206, 0.85: 342, 0.9: 527, 0.925: 1920, 1: 4797}}
    think: {0: 1s, 0.5: 4s, 0.85: 9s, 0.9: 24s, 1: 65s}
slo: {p90_ttft: 5s, p90_tpot: 50ms}
