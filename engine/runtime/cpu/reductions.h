// The parts of a softmax, in loops that the compiler vectorizes.
#pragma once
#include <math.h>

#include "matmul.h"

// libm's expf does not vectorize. This is 2^n * exp(r) with |r| <= ln(2) / 2, and is within 3e-7 of it.
INLINE float vector_exp(float x) {
    float clamped = MIN(x, 88.0f);
    float n = clamped * 1.44269504f + 0x1.8p23f - 0x1.8p23f;  // the addition rounds to an integer
    float r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    union { int32_t bits; float value; } power = {((int32_t)MAX(n, -127.0f) + 127) << 23};
    return x < -87.0f ? 0 : series * power.value;
}

INLINE float max_of(const float *x, long count) {
    float max = -INFINITY;
#pragma omp simd reduction(max : max)
    for (long i = 0; i < count; i++) max = MAX(max, x[i]);
    return max;
}

// Replaces x with exp((x - max) * scale), and returns the sum.
INLINE float exp_and_sum(float *x, long count, float max, float scale) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (long i = 0; i < count; i++) {
        x[i] = vector_exp((x[i] - max) * scale);
        sum += x[i];
    }
    return sum;
}
