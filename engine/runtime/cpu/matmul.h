// Matrix products in float32, from weights in the checkpoint's own format. One register-tiled microkernel serves the
// linear layers and both products of attention. It is written in the vector types of GCC and Clang.
#pragma once
#include <string.h>

#include "thread_pool.h"

// A tile is TILE_ROWS x 2 vectors of accumulators: as many as leave registers for the operands.
#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, TILE_ROWS = 12 };
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, TILE_ROWS = 6 };
#else
enum { LANES = 4, TILE_ROWS = 4 };
#endif
enum { PANEL = 2 * LANES, BLOCK_ROWS = 96, PREFETCH_BYTES = 16384 };

#define INLINE static inline __attribute__((always_inline))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

typedef enum { FLOAT32, BFLOAT16, FLOAT16 } Format;

typedef struct {
    float *data;
    long stride;
} Matrix;

// PANEL columns of a right-hand matrix, as two halves of one vector each. Distances are in bytes.
typedef struct {
    const void *left, *right;
    long stride, prefetch_distance;
} Panel;

// Weights are packed as [panel][input][PANEL], so that a product reads them from first byte to last.
typedef struct {
    const char *weight;
    float *bias;
    long inputs, outputs, format;
} Linear;

static float zeros[PANEL];

INLINE float *row_of(Matrix matrix, long row) { return matrix.data + row * matrix.stride; }

INLINE Matrix submatrix(Matrix matrix, long row, long column) {
    return (Matrix){row_of(matrix, row) + column, matrix.stride};
}

INLINE Floats load_float16(const void *source) {
#if defined(__AVX512F__)
    return (Floats)_mm512_cvtph_ps(_mm256_loadu_si256(source));
#elif defined(__AVX2__)
    return (Floats)_mm256_cvtph_ps(_mm_loadu_si128(source));
#else  // move the fields to their places in a float32, then correct the exponent's bias
    return (Floats)((Bits)__builtin_convertvector(*(const Halves *)source, Ints) << 13 & 0x8FFFE000) * 0x1p112f;
#endif
}

// `rows` and `format` are constants wherever this is inlined, so the accumulators stay in registers.
INLINE void microkernel(int rows, Format format, Matrix out, Matrix addend, Matrix x, Panel panel, long depth) {
    Floats acc[TILE_ROWS][2];
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        acc[r][0] = *(Floats *)row_of(addend, r);
        acc[r][1] = *(Floats *)(row_of(addend, r) + LANES);
    }
    const char *left = panel.left, *right = panel.right;
    for (long k = 0; k < depth; k++, left += panel.stride, right += panel.stride) {
        Floats w0, w1;
        // Beside arithmetic on several rows, the hardware prefetcher falls behind. With fewer, it is faster alone.
        if (rows > 2 || format == FLOAT32) __builtin_prefetch(left + panel.prefetch_distance, 0, 2);
        if (format == BFLOAT16) {  // a word holds one column of each half: a shift and a mask widen them
            w0 = (Floats)(*(const Bits *)left << 16);
            w1 = (Floats)(*(const Bits *)left & 0xFFFF0000);
        } else if (format == FLOAT16) {
            w0 = load_float16(left);
            w1 = load_float16(left + 2 * LANES);
        } else {
            __builtin_prefetch(right + panel.prefetch_distance, 0, 2);
            w0 = *(const Floats *)left;
            w1 = *(const Floats *)right;
        }
#pragma GCC unroll 12
        for (int r = 0; r < rows; r++) {
            acc[r][0] += row_of(x, r)[k] * w0;
            acc[r][1] += row_of(x, r)[k] * w1;
        }
    }
#pragma GCC unroll 12
    for (int r = 0; r < rows; r++) {
        *(Floats *)row_of(out, r) = acc[r][0];
        *(Floats *)(row_of(out, r) + LANES) = acc[r][1];
    }
}

// out[rows][PANEL] = addend + x[rows][depth] @ panel[depth][PANEL], for up to TILE_ROWS rows.
// Each sum runs in the same order for any number of rows, so a token's result does not depend on its batch.
static void matmul_tile(long rows, Format format, Matrix out, Matrix addend, Matrix x, Panel panel, long depth) {
#define CASE(ROWS)                                                                         \
    case ROWS:                                                                             \
        if (ROWS > TILE_ROWS) break;                                                       \
        if (format == BFLOAT16) microkernel(ROWS, BFLOAT16, out, addend, x, panel, depth); \
        if (format == FLOAT16) microkernel(ROWS, FLOAT16, out, addend, x, panel, depth);   \
        if (format == FLOAT32) microkernel(ROWS, FLOAT32, out, addend, x, panel, depth);   \
        break;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12) }
}

typedef struct {
    const Linear *layer;
    Matrix out, x;
    long rows;
} Product;

// One panel times one block of rows. Neighbouring tasks share the rows, which stay in the core's cache.
static void linear_task(const void *arguments, long index) {
    const Product *p = arguments;
    const Linear *layer = p->layer;
    long panels = CEIL_DIV(layer->outputs, PANEL), column = index % panels * PANEL;
    long first = index / panels * BLOCK_ROWS, rows = MIN(BLOCK_ROWS, p->rows - first);
    long value_bytes = layer->format == FLOAT32 ? 4 : 2;
    const char *weight = layer->weight + column * layer->inputs * value_bytes;
    Panel panel = {weight, weight + LANES * value_bytes, PANEL * value_bytes, PREFETCH_BYTES};
    Matrix bias = {layer->bias ? layer->bias + column : zeros, 0};
    for (long tile = 0, tiles = CEIL_DIV(rows, TILE_ROWS); tile < tiles; tile++) {
        long start = first + rows * tile / tiles, end = first + rows * (tile + 1) / tiles;
        Matrix out = submatrix(p->out, start, column), x = submatrix(p->x, start, 0);
        matmul_tile(end - start, layer->format, out, bias, x, panel, layer->inputs);
    }
}

// out = x @ weight.T + bias. Rows of `out` must have room for a whole number of panels.
void linear(const Linear *layer, Matrix out, Matrix x, long rows) {
    Product product = {layer, out, x, rows};
    parallel_for(linear_task, &product, CEIL_DIV(rows, BLOCK_ROWS) * CEIL_DIV(layer->outputs, PANEL));
}

long panel_width(void) { return PANEL; }
