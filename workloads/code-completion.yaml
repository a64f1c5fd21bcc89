# Editors send an open file again and again and want a line back at once, so the prefix cache matters. For a GPU or
# the simulator; a minute and a probe.
name: code-completion
duration: 60s
min_requests: 200
arrival: {process: gamma, rate: 50%, cv: 1.5}
prefix: {tokens: 1500, groups: 20} # the part of each of 20 files that stays the same
prompt_tokens: {dist: lognormal, median: 200, sigma: 0.8, min: 8, max: 2000}
output_tokens: {dist: lognormal, median: 14, sigma: 0.8, min: 2, max: 128}
cancel: {share: 30%, after: 150ms} # the user types on
slo: {ttft: 200ms, e2e: 1s}
