// Attention for the few tokens of a step. Each cached key and value is read once for all of them.
//
// A token's result does not depend on its batch, or on the order of the cache's cells, which side
// branches shuffle: weights are rescaled only by powers of two, and summed in double precision.

#include <immintrin.h>
#include <math.h>
#include <string.h>

#include "ggml.h"

#define INLINE static inline __attribute__((always_inline))
#define EACH_CELL _Pragma("GCC unroll 16") for (int cell = 0; cell < LANES; cell++)

#ifdef __AVX512BW__

enum { LANES = 16 };
typedef __m512 Floats;
typedef __m512d Doubles;

INLINE Floats as_floats(const void *halves) { return _mm512_cvtph_ps(_mm256_loadu_si256(halves)); }
INLINE Doubles as_doubles(const void *floats) { return _mm512_cvtps_pd(_mm256_loadu_ps(floats)); }
INLINE bool any_above(Floats x, float y) { return _mm512_cmplt_ps_mask(_mm512_set1_ps(y), x); }
INLINE __m512i as_integers(Floats x) { return _mm512_cvttps_epi32(x); }
INLINE Floats at_least(Floats x, float y) { return _mm512_max_ps(x, _mm512_set1_ps(y)); }

INLINE Floats pair_sums(Floats a, Floats b) {
    const __m512i even = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    return _mm512_permutex2var_ps(a, even, b)
         + _mm512_permutex2var_ps(a, even | _mm512_set1_epi32(1), b);
}

#else

enum { LANES = 8 };
typedef __m256 Floats;
typedef __m256d Doubles;

INLINE Floats as_floats(const void *halves) { return _mm256_cvtph_ps(_mm_loadu_si128(halves)); }
INLINE Doubles as_doubles(const void *floats) { return _mm256_cvtps_pd(_mm_loadu_ps(floats)); }
INLINE bool any_above(Floats x, float y) { return _mm256_movemask_ps((Floats)(x > y)); }
INLINE __m256i as_integers(Floats x) { return _mm256_cvttps_epi32(x); }
INLINE Floats at_least(Floats x, float y) { return _mm256_max_ps(x, _mm256_set1_ps(y)); }

INLINE Floats pair_sums(Floats a, Floats b) {
    return (Floats)_mm256_permute4x64_pd((__m256d)_mm256_hadd_ps(a, b), 0xD8);
}

#endif

enum { WIDEST = 256, QUERIES = 128, PROMPT_TOKENS = 64, FAINTEST = -100 };

typedef int32_t Integers __attribute__((vector_size(sizeof(Floats))));

// One head's keys and values in LANES cells.
typedef struct {
    Floats keys[WIDEST / LANES][LANES];
    Doubles values[2 * WIDEST / LANES][LANES];
} Cells;

// Where one head's keys and values lie. A batch has a slice for each of its sequences, or just one.
typedef struct { const char *keys, *values; const int32_t *rows; } Source;

// One head of one token. Its weights are in units of 2 to the power of `unit`.
typedef struct {
    const float *query;
    const uint16_t *mask;
    float *out, unit;
    Source source;
    Doubles total, sums[2 * WIDEST / LANES];
} Query;

INLINE int64_t row_of(Source source, int64_t column) {
    return !source.rows ? column : source.rows[column] < 0 ? 0 : source.rows[column];
}

static void load(const struct ggml_tensor *node, Source source, int64_t column, Cells *into) {
    const struct ggml_tensor *k = node->src[1], *v = node->src[2];
    int64_t next = column + LANES < node->src[3]->ne[0] ? column + LANES : column;
    for (int cell = 0; cell < LANES; cell++) {
        int64_t row = row_of(source, column + cell), ahead = row_of(source, next + cell);
        const char *key = source.keys + row * k->nb[1], *value = source.values + row * v->nb[1];
        for (int64_t byte = 0; byte < 2 * k->ne[0]; byte += 64) {
            __builtin_prefetch(source.keys + ahead * k->nb[1] + byte, 0, 2);
            __builtin_prefetch(source.values + ahead * v->nb[1] + byte, 0, 2);
        }
        for (int64_t part = 0; part < k->ne[0] / LANES; part++) {
            Floats values = as_floats(value + 2 * LANES * part);
            into->keys[part][cell] = as_floats(key + 2 * LANES * part);
            into->values[2 * part][cell] = as_doubles(&values);
            into->values[2 * part + 1][cell] = as_doubles((float *)&values + LANES / 2);
        }
    }
}

INLINE Floats scores_of(const float *query, const Cells *cells, int parts) {
    Floats sums[LANES] = {0}, numbers;
    for (int part = 0; part < parts; part++) {
        memcpy(&numbers, query + part * LANES, sizeof numbers);
        EACH_CELL sums[cell] += numbers * cells->keys[part][cell];
    }
    _Pragma("GCC unroll 4") for (int left = LANES / 2; left; left /= 2)
        EACH_CELL if (cell < left) sums[cell] = pair_sums(sums[2 * cell], sums[2 * cell + 1]);
    return sums[0];
}

static void raise_unit(Query *query, Floats exponents, int parts) {
    float unit = query->unit;
    EACH_CELL unit = exponents[cell] > unit ? exponents[cell] : unit;
    double factor = ldexp(1, query->unit - unit);
    query->unit = unit;
    query->total *= factor;
    for (int part = 0; part < 2 * parts; part++) query->sums[part] *= factor;
}

INLINE Floats weights_of(Query *query, Floats scores, int parts) {
    const float rounder = 3 << 22, ln2 = 0.69314718f;
    Floats powers = at_least(scores * (1 / ln2), -rounder / 4);
    Floats whole = (powers + rounder) - rounder, x = (powers - whole) * ln2;
    if (any_above(whole, query->unit)) raise_unit(query, whole, parts);
    Floats series = 1 + x * (1 + x * (1.f / 2 + x * (1.f / 6 + x * (1.f / 24 + x * (1.f / 120
                  + x * (1.f / 720))))));
    Integers exponents = (Integers)as_integers(whole - query->unit);
    return (Floats)(((Integers)series + exponents * (1 << 23)) & (exponents > (int)FAINTEST));
}

INLINE void add(Query *query, Floats weights, const Cells *cells, int parts) {
    Doubles wide[2] = {as_doubles(&weights), as_doubles((float *)&weights + LANES / 2)};
    double weight[LANES];
    memcpy(weight, wide, sizeof weight);
    query->total += wide[0] + wide[1];
    for (int part = 0; part < 2 * parts; part++) {
        Doubles sum = query->sums[part];
        EACH_CELL sum += weight[cell] * cells->values[part][cell];
        query->sums[part] = sum;
    }
}

INLINE void *at(const struct ggml_tensor *tensor, int64_t i, int64_t j, int64_t k) {
    return (char *)tensor->data + i * tensor->nb[1] + j * tensor->nb[2] + k * tensor->nb[3];
}

// Queries are numbered so that those of one key head are neighbours.
static void begin(const struct ggml_tensor *node, int64_t number, Query *query) {
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2];
    const struct ggml_tensor *mask = node->src[3], *rows = node->src[5];
    int64_t token = number % q->ne[1], head = number / q->ne[1] % q->ne[2];
    int64_t slice = number / q->ne[1] / q->ne[2];
    int64_t kv_head = head / (q->ne[2] / k->ne[2]), stream = slice / (q->ne[3] / k->ne[3]);
    query->query = at(q, token, head, slice);
    query->mask = at(mask, token, 0, slice % mask->ne[3]);
    query->out = at(node, head, token, slice);
    query->source = (Source){
        at(k, 0, kv_head, stream), at(v, 0, kv_head, stream), rows ? at(rows, slice, 0, 0) : NULL};
    query->unit = -(1 << 22);
    query->total = (Doubles){0};
    memset(query->sums, 0, q->ne[0] * sizeof(double));
}

static void finish(const Query *query, int64_t width) {
    double total = 0;
    for (int lane = 0; lane < LANES / 2; lane++) total += query->total[lane];
    double share = total ? 1 / total : 0;
    for (int64_t i = 0; i < width; i++)
        query->out[i] = query->sums[i / (LANES / 2)][i % (LANES / 2)] * share;
}

void attend(struct ggml_tensor *node, int thread, int threads, void *bits_of_scale) {
    static _Thread_local struct { Cells cells; Query queries[QUERIES]; } memory;
    Cells *cells = &memory.cells;
    Query *queries = memory.queries;
    float scale;
    memcpy(&scale, &bits_of_scale, sizeof scale);
    int parts = node->ne[0] / LANES;
    int64_t all = ggml_nrows(node), end = all * (thread + 1) / threads;
    for (int64_t first = all * thread / threads; first < end; first += QUERIES) {
        int count = end - first < QUERIES ? end - first : QUERIES;
        for (int i = 0; i < count; i++) begin(node, first + i, queries + i);
        for (int64_t column = 0; column < node->src[3]->ne[0]; column += LANES) {
            Source loaded = {0};
            for (Query *query = queries; query < queries + count; query++) {
                Floats mask = as_floats(query->mask + column);
                if (!any_above(mask, -INFINITY)) continue;
                if (memcmp(&loaded, &query->source, sizeof loaded))
                    load(node, loaded = query->source, column, cells);
                Floats scores = scores_of(query->query, cells, parts) * scale + mask;
                add(query, weights_of(query, scores, parts), cells, parts);
            }
        }
        for (int i = 0; i < count; i++) finish(queries + i, node->ne[0]);
    }
}

// llama.cpp has good code for prompts, and keeps biases, caps and sinks.
bool suits_attend(const struct ggml_tensor *node) {
    if (node->op != GGML_OP_FLASH_ATTN_EXT) return false;
    const struct ggml_tensor *q = node->src[0], *k = node->src[1], *v = node->src[2];
    const struct ggml_tensor *mask = node->src[3], *sinks = node->src[4];
    int32_t max_bias = node->op_params[1], cap = node->op_params[2];
    return q->type == GGML_TYPE_F32 && q->ne[1] < PROMPT_TOKENS
        && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16 && ggml_are_same_shape(k, v)
        && k->ne[0] % LANES == 0 && k->ne[0] <= WIDEST
        && mask && mask->type == GGML_TYPE_F16 && mask->ne[0] % LANES == 0 && mask->ne[2] == 1
        && !sinks && !max_bias && !cap;
}
