// Sampling without a sort. It draws the same noise as sampler.py, which describes it.
#pragma once
#include <float.h>

#include "reductions.h"

typedef struct {
    double temperature, top_k, top_p, seed;
} SamplingParams;

// MurmurHash3's 32-bit finalizer.
INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

// The number, or the sum, of the weights at or above a cutoff.
INLINE float total_above(const float *weights, long vocab, float cutoff, int by_count) {
    float total = 0;
#pragma omp simd reduction(+ : total)
    for (long i = 0; i < vocab; i++) total += weights[i] < cutoff ? 0 : by_count ? 1 : weights[i];
    return total;
}

// The highest cutoff in [0, 1] that keeps `target`, found bit by bit: such floats are ordered as their bits are.
INLINE float find_cutoff(const float *weights, long vocab, float target, int by_count) {
    union { uint32_t bits; float value; } cutoff = {0}, higher;
    for (int bit = 29; bit >= 0; bit--) {
        higher.bits = cutoff.bits | 1u << bit;
        if (higher.value <= 1 && total_above(weights, vocab, higher.value, by_count) >= target) cutoff = higher;
    }
    return cutoff.value;
}

// Overwrites the logits.
int32_t sample_token(float *logits, long vocab, const SamplingParams *params, long position) {
    float max = max_of(logits, vocab);
    int32_t token = 0;
    if (params->temperature == 0) {
        while (token < vocab - 1 && logits[token] != max) token++;
        return token;
    }
    float *weights = logits, cutoff = 0, best = 0;
    exp_and_sum(weights, vocab, max, MIN(1 / params->temperature, FLT_MAX));
    if (params->top_k > 0) cutoff = find_cutoff(weights, vocab, params->top_k, 1);
    if (params->top_p < 1) {
        float nucleus = find_cutoff(weights, vocab, params->top_p * total_above(weights, vocab, cutoff, 0), 0);
        cutoff = MAX(cutoff, nucleus);
    }
    // The Gumbel-max trick, exponentiated: the largest weight / -log(u) wins. As -log(u) >= 1 - u, few need the log.
    uint32_t key = mix(mix((uint32_t)params->seed) + (uint32_t)position);
    for (int32_t i = 0; i < vocab; i++) {
        if (weights[i] < cutoff) continue;
        float uniform = ((mix(key ^ mix(i)) >> 9) + 0.5f) * 0x1p-23f;
        if (weights[i] > best * (1 - uniform) && weights[i] / -logf(uniform) > best) {
            best = weights[i] / -logf(uniform);
            token = i;
        }
    }
    return token;
}
