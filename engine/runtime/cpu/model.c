// The forward pass of model.py over the paged KV cache. runner.py declares the same structs for ctypes.
#include "matmul.h"
#include "reductions.h"
#include "sampler.h"

enum { KEY_CHUNK = 256 };  // keys between two updates of the online softmax

typedef struct {
    const float *input_layernorm, *qk_norm, *post_attention_layernorm;
    Linear qkv_proj, o_proj, gate_up_proj, down_proj;
} Layer;

// The weights, and the arrays of DeviceState.
typedef struct {
    long num_layers, vocab, hidden, intermediate, heads, kv_heads, head_dim, max_blocks;
    float norm_eps;
    const Layer *layers;
    Linear lm_head;
    const float *embed_tokens, *norm, *cos_sin_cache;
    float *kv_cache;
    const int32_t *block_tables;  // [slot][max_blocks]
    const SamplingParams *sampling_params;
    int32_t *last_tokens;
} Model;

// Up to TILE_ROWS queries of one sequence that share a KV head. Query i is head i % group of token i / group.
typedef struct {
    long first, rows;
} QueryTile;

// The arrays of ForwardBatch, and room for its activations.
typedef struct {
    long num_tokens, num_samples;
    const int64_t *tokens, *positions, *slots, *logits_indices, *output_slots;
    Matrix residual, hidden_states, qkv, attention_output, gate_up, logits;
    QueryTile *tiles;
    int32_t *sampled;
} Batch;

typedef struct {
    const Model *model;
    const Batch *batch;
    long layer, num_tiles;
    const float *norm_weight;
} Step;

// One head's page of a block: values as [BLOCK_SIZE][head_dim], then keys transposed, as [head_dim][BLOCK_SIZE].
// Both are then panels for matmul_tile, and one that reads past a row of values stays within the page.
INLINE float *values_at(const Step *step, long token, long kv_head, long position) {
    const Model *m = step->model;
    long block = m->block_tables[step->batch->slots[token] * m->max_blocks + position / BLOCK_SIZE];
    long page = (block * m->num_layers + step->layer) * m->kv_heads + kv_head;
    return m->kv_cache + (page * 2 * BLOCK_SIZE + position % BLOCK_SIZE) * m->head_dim;
}

INLINE float *keys_at(const Step *step, long token, long kv_head, long position) {
    long offset = position % BLOCK_SIZE;
    return values_at(step, token, kv_head, position - offset) + BLOCK_SIZE * step->model->head_dim + offset;
}

static void rms_norm(float *out, const float *x, const float *weight, long width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (long i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / width + eps);
#pragma omp simd
    for (long i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

// A negative token stands for its sequence's last sample.
static void embed(const void *arguments, long token) {
    const Step *step = arguments;
    const Model *m = step->model;
    const Batch *batch = step->batch;
    long id = batch->tokens[token] < 0 ? m->last_tokens[batch->slots[token]] : batch->tokens[token];
    memcpy(row_of(batch->residual, token), m->embed_tokens + id * m->hidden, m->hidden * sizeof(float));
    memset(row_of(batch->hidden_states, token), 0, m->hidden * sizeof(float));
}

static void add_rms_norm(const void *arguments, long token) {
    const Step *step = arguments;
    float *residual = row_of(step->batch->residual, token), *hidden_states = row_of(step->batch->hidden_states, token);
    long hidden = step->model->hidden;
#pragma omp simd
    for (long i = 0; i < hidden; i++) residual[i] += hidden_states[i];
    rms_norm(hidden_states, residual, step->norm_weight, hidden, step->model->norm_eps);
}

// The result replaces the gate.
static void silu_and_mul(const void *arguments, long token) {
    const Step *step = arguments;
    long width = step->model->intermediate;
    float *gate = row_of(step->batch->gate_up, token), *up = gate + width;
#pragma omp simd
    for (long i = 0; i < width; i++) gate[i] = gate[i] / (1 + vector_exp(-gate[i])) * up[i];
}

// Rotates the queries and keys in place, and writes the keys and values to the cache.
static void rope_and_store(const void *arguments, long token) {
    const Step *step = arguments;
    const Model *m = step->model;
    long dim = m->head_dim, half = dim / 2, position = step->batch->positions[token];
    const float *cos = m->cos_sin_cache + position * dim, *sin = cos + half, *qk_norm = m->layers[step->layer].qk_norm;
    float *qkv = row_of(step->batch->qkv, token);
    for (long head = 0; head < m->heads + m->kv_heads; head++) {
        float *x = qkv + head * dim;
        if (qk_norm) rms_norm(x, x, head < m->heads ? qk_norm : qk_norm + dim, dim, m->norm_eps);
#pragma omp simd
        for (long i = 0; i < half; i++) {
            float x1 = x[i], x2 = x[half + i];
            x[i] = x1 * cos[i] - x2 * sin[i];
            x[half + i] = x2 * cos[i] + x1 * sin[i];
        }
    }
    for (long kv_head = 0; kv_head < m->kv_heads; kv_head++) {
        const float *key = qkv + (m->heads + kv_head) * dim, *value = key + m->kv_heads * dim;
        float *keys = keys_at(step, token, kv_head, position);
        for (long i = 0; i < dim; i++) keys[i * BLOCK_SIZE] = key[i];
        memcpy(values_at(step, token, kv_head, position), value, dim * sizeof(float));
    }
}

// The keys at `position` of an attention task. Past the end of its context, the next task's keys follow.
static const float *keys_to_prefetch(const Step *step, long index, long position) {
    const Model *m = step->model;
    for (; index < m->kv_heads * step->num_tiles; index++) {
        QueryTile tile = step->batch->tiles[index % step->num_tiles];
        long token = (tile.first + tile.rows - 1) / (m->heads / m->kv_heads), last = step->batch->positions[token];
        if (position <= last) return keys_at(step, token, index / step->num_tiles, position);
        position -= (last / BLOCK_SIZE + 1) * BLOCK_SIZE;
    }
    return m->kv_cache;
}

// Causal paged attention for one tile of queries, with the online softmax of FlashAttention.
static void paged_attention(const void *arguments, long index) {
    const Step *step = arguments;
    const Batch *batch = step->batch;
    QueryTile tile = batch->tiles[index % step->num_tiles];
    long kv_head = index / step->num_tiles, group = step->model->heads / step->model->kv_heads;
    long dim = step->model->head_dim, padded_dim = CEIL_DIV(dim, PANEL) * PANEL;
    long last_token = (tile.first + tile.rows - 1) / group, last_position = batch->positions[last_token];

    _Alignas(64) float q[TILE_ROWS][padded_dim], acc[TILE_ROWS][padded_dim], scores[TILE_ROWS][KEY_CHUNK];
    float m_i[TILE_ROWS], l_i[TILE_ROWS], scale = 1 / sqrtf(dim);
    long tokens[TILE_ROWS], columns[TILE_ROWS];
    for (long r = 0; r < tile.rows; r++) {
        tokens[r] = (tile.first + r) / group;
        columns[r] = (kv_head * group + (tile.first + r) % group) * dim;
        memcpy(q[r], row_of(batch->qkv, tokens[r]) + columns[r], dim * sizeof(float));
        memset(acc[r], 0, sizeof acc[r]);
        m_i[r] = -INFINITY;
        l_i[r] = 0;
    }

    for (long start = 0; start <= last_position; start += KEY_CHUNK) {
        long keys = MIN(KEY_CHUNK, last_position + 1 - start);
        // scores = q @ keys.T, while the same tokens' values are prefetched.
        for (long j = 0; j < keys; j += PANEL) {
            const float *left = keys_at(step, last_token, kv_head, start + j);
            const float *right = j + LANES < keys ? keys_at(step, last_token, kv_head, start + j + LANES) : left;
            Panel panel = {left, right, BLOCK_SIZE * sizeof(float), -BLOCK_SIZE * dim * (long)sizeof(float)};
            Matrix out = {&scores[0][j], KEY_CHUNK};
            matmul_tile(tile.rows, FLOAT32, out, (Matrix){zeros, 0}, (Matrix){q[0], padded_dim}, panel, dim);
        }
        for (long r = 0; r < tile.rows; r++) {
            // The causal mask. A row's width depends on its position alone, and so does the order of its sum.
            long visible = MAX(0, MIN(keys, batch->positions[tokens[r]] + 1 - start));
            long width = CEIL_DIV(visible, PANEL) * PANEL;
            for (long j = visible; j < MAX(width, keys); j++) scores[r][j] = j < width ? -INFINITY : 0;
            float chunk_max = max_of(scores[r], width), m_new = MAX(m_i[r], chunk_max);
            float alpha = vector_exp((m_i[r] - m_new) * scale);
            l_i[r] = l_i[r] * alpha + exp_and_sum(scores[r], width, m_new, scale);
            m_i[r] = m_new;
#pragma omp simd
            for (long i = 0; i < padded_dim; i++) acc[r][i] *= alpha;
        }
        // acc += scores @ values, while the next chunk's keys are prefetched.
        for (long j = 0; j < keys; j += BLOCK_SIZE) {
            const float *values = values_at(step, last_token, kv_head, start + j);
            long ahead = keys_to_prefetch(step, index, start + j + KEY_CHUNK) - values;
            for (long i = 0; i < dim; i += PANEL) {
                Panel panel = {values + i, values + i + LANES, dim * sizeof(float), ahead * (long)sizeof(float)};
                Matrix out = {&acc[0][i], padded_dim}, weights = {&scores[0][j], KEY_CHUNK};
                matmul_tile(tile.rows, FLOAT32, out, out, weights, panel, MIN(BLOCK_SIZE, keys - j));
            }
        }
    }

    for (long r = 0; r < tile.rows; r++) {
        float *out = row_of(batch->attention_output, tokens[r]) + columns[r];
#pragma omp simd
        for (long i = 0; i < dim; i++) out[i] = acc[r][i] / l_i[r];
    }
}

static long split_into_tiles(const Batch *batch, long group) {
    long count = 0;
    for (long query = 0; query < batch->num_tokens * group; query++) {
        QueryTile *last = count ? &batch->tiles[count - 1] : NULL;
        if (last && last->rows < TILE_ROWS && batch->slots[last->first / group] == batch->slots[query / group])
            last->rows++;
        else
            batch->tiles[count++] = (QueryTile){query, 1};
    }
    return count;
}

// Leaves the final hidden states in batch->hidden_states.
void forward(const Model *model, const Batch *batch) {
    long tokens = batch->num_tokens;
    Matrix hidden_states = batch->hidden_states;
    Step step = {model, batch, .num_tiles = split_into_tiles(batch, model->heads / model->kv_heads)};
    parallel_for(embed, &step, tokens);
    for (step.layer = 0; step.layer < model->num_layers; step.layer++) {
        const Layer *layer = &model->layers[step.layer];
        step.norm_weight = layer->input_layernorm;
        parallel_for(add_rms_norm, &step, tokens);
        linear(&layer->qkv_proj, batch->qkv, hidden_states, tokens);
        parallel_for(rope_and_store, &step, tokens);
        parallel_for(paged_attention, &step, model->kv_heads * step.num_tiles);
        linear(&layer->o_proj, hidden_states, batch->attention_output, tokens);

        step.norm_weight = layer->post_attention_layernorm;
        parallel_for(add_rms_norm, &step, tokens);
        linear(&layer->gate_up_proj, batch->gate_up, hidden_states, tokens);
        parallel_for(silu_and_mul, &step, tokens);
        linear(&layer->down_proj, hidden_states, batch->gate_up, tokens);
    }
    step.norm_weight = model->norm;
    parallel_for(add_rms_norm, &step, tokens);
}

static void sample_task(const void *arguments, long row) {
    const Step *step = arguments;
    const Model *m = step->model;
    const Batch *batch = step->batch;
    long token = batch->logits_indices[row];
    const SamplingParams *params = &m->sampling_params[batch->slots[token]];
    batch->sampled[row] = sample_token(row_of(batch->logits, row), m->vocab, params, batch->positions[token]);
}

// Follows forward(), and leaves a token for each of logits_indices in batch->sampled.
void sample(const Model *model, const Batch *batch) {
    Matrix selected = batch->residual;  // free once forward() has ended
    for (long row = 0; row < batch->num_samples; row++)
        memcpy(row_of(selected, row), row_of(batch->hidden_states, batch->logits_indices[row]),
               model->hidden * sizeof(float));
    linear(&model->lm_head, batch->logits, selected, batch->num_samples);
    parallel_for(sample_task, &(Step){.model = model, .batch = batch}, batch->num_samples);
    for (long row = 0; row < batch->num_samples; row++)
        model->last_tokens[batch->output_slots[row]] = batch->sampled[row];
}
