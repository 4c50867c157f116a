// Multiplies Q8_0 weights by a few tokens at once, which is what verifying a draft spends time on.
//
// The results are llama.cpp's, bit for bit: a row's sum is kept in the same eight lanes, and added
// up in the same order. Only the schedule differs. The same goes for the Q8_0 and Q4_0 weights that
// it packs for AMX, where a row's sum has one lane.

#include <immintrin.h>
#include <string.h>

#include "ggml-backend.h"
#include "ggml-cpu.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

enum { BLOCK = 32, INPUT_BLOCKS = 8192, TILE_VECTORS = 2, BLOCKS_AHEAD = 24, PACKED_ROWS = 16 };

typedef struct { uint16_t scale; int8_t values[BLOCK]; } Block;

#ifdef __AVX512BW__  // A vector holds a block from each of two rows.

enum { VECTOR_ROWS = 2, TILE_TOKENS = 8 };

#ifdef __AVX512VNNI__

// The instruction wants unsigned inputs, so they are raised by 128. `start` takes that back: for
// four weights it is 128 * (4 + the sum of their complements), or -128 times their sum.
enum { INPUT_OFFSET = 128 };

typedef struct { __m512i values, start; } Integers;

INLINE Integers prepare(__m512i values) {
    __m512i start = _mm512_dpbusd_epi32(
        _mm512_set1_epi32(4 * INPUT_OFFSET), _mm512_set1_epi8((char)INPUT_OFFSET), ~values);
    return (Integers){values, start};
}

INLINE __m512i dot(Integers weights, __m512i input) {
    return _mm512_dpbusd_epi32(weights.start, input, weights.values);
}

#else  // The instruction wants one side unsigned, so the weights' signs move to the input.

enum { INPUT_OFFSET = 0 };

typedef struct { __m512i sizes; __mmask64 negative; } Integers;

INLINE Integers prepare(__m512i values) {
    return (Integers){_mm512_abs_epi8(values), _mm512_movepi8_mask(values)};
}

INLINE __m512i dot(Integers weights, __m512i input) {
    input = _mm512_mask_sub_epi8(input, weights.negative, _mm512_setzero_si512(), input);
    return _mm512_madd_epi16(_mm512_maddubs_epi16(weights.sizes, input), _mm512_set1_epi16(1));
}

#endif

typedef __m512 Sums;
typedef struct { Integers integers; __m512 scales; } Weights;

INLINE Weights load(const Block *first, int64_t stride) {
    const Block *second = first + stride;
    __m512i values = _mm512_inserti64x4(
        _mm512_castsi256_si512(_mm256_loadu_si256((const void *)first->values)),
        _mm256_loadu_si256((const void *)second->values), 1);
    __m256i scales = _mm256_blend_epi32(
        _mm256_set1_epi16(first->scale), _mm256_set1_epi16(second->scale), 0xF0);
    return (Weights){prepare(values), _mm512_cvtph_ps(scales)};
}

INLINE Sums add_product(Sums sums, Weights weights, __m256i input, float scale) {
    __m512i dots = dot(weights.integers, _mm512_broadcast_i64x4(input));
    return _mm512_fmadd_ps(weights.scales * scale, _mm512_cvtepi32_ps(dots), sums);
}

#else  // AVX2: a vector holds one block.

enum { VECTOR_ROWS = 1, TILE_TOKENS = 4, INPUT_OFFSET = 0 };

typedef __m256 Sums;
typedef struct { __m256i values, sizes; __m256 scales; } Weights;

INLINE Weights load(const Block *block, int64_t stride) {
    (void)stride;
    __m256i values = _mm256_loadu_si256((const void *)block->values);
    __m256 scales = _mm256_cvtph_ps(_mm_set1_epi16(block->scale));
    return (Weights){values, _mm256_abs_epi8(values), scales};
}

INLINE Sums add_product(Sums sums, Weights weights, __m256i input, float scale) {
    __m256i pairs = _mm256_maddubs_epi16(weights.sizes, _mm256_sign_epi8(input, weights.values));
    __m256i dots = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    return _mm256_fmadd_ps(weights.scales * scale, _mm256_cvtepi32_ps(dots), sums);
}

#endif

enum { TILE_ROWS = TILE_VECTORS * VECTOR_ROWS };

// Quantised tokens. Each tile of them is stored block by block, as it is read.
typedef struct {
    __m256i values[INPUT_BLOCKS];
    float scales[INPUT_BLOCKS];
    int32_t starts[INPUT_BLOCKS];  // for Q4_0 only
} Inputs;

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

INLINE float total(const float *lane) {
    float even = (lane[0] + lane[4]) + (lane[2] + lane[6]);
    return even + ((lane[1] + lane[5]) + (lane[3] + lane[7]));
}

static void quantise(const float *tokens, int64_t count, int64_t blocks, bool for_q4,
                     Inputs *into) {
    ggml_from_float_t from_float = ggml_get_type_traits_cpu(GGML_TYPE_Q8_0)->from_float;
    Block row[blocks];
    for (int64_t token = 0; token < count; token++) {
        from_float(tokens + token * blocks * BLOCK, row, blocks * BLOCK);
        int64_t place = token % TILE_TOKENS, first = token - place;
        for (int64_t block = 0; block < blocks; block++) {
            int64_t at = first * blocks + block * least(count - first, TILE_TOKENS) + place;
            __m256i values = _mm256_loadu_si256((const void *)row[block].values);
            into->values[at] = _mm256_add_epi8(values, _mm256_set1_epi8(for_q4 ? 0 : INPUT_OFFSET));
            if (for_q4) {  // Its weights are stored raised by 8, which this takes back.
                __m256i raised = _mm256_add_epi8(values, _mm256_set1_epi8(-128));
                __m256i sums = _mm256_sad_epu8(raised, _mm256_setzero_si256());
                into->starts[at] = 8 * (128 * BLOCK - sums[0] - sums[1] - sums[2] - sums[3]);
            }
            into->scales[at] = _cvtsh_ss(row[block].scale);
        }
    }
}

// `tokens` is a constant wherever this is inlined, so every sum stays in a register.
INLINE void tile(const Block *rows, int64_t blocks, const __m256i *values, const float *scales,
                 int tokens, float *out, int64_t out_stride) {
    Sums sums[TILE_VECTORS][TILE_TOKENS] = {0};
    for (int64_t block = 0; block < blocks; block++, values += tokens, scales += tokens) {
        // Past its end, a row's prefetch moves on to the next tile. Past the last, it is harmless.
        int64_t ahead = block + BLOCKS_AHEAD;
        if (ahead >= blocks) ahead += (TILE_ROWS - 1) * blocks;
        UNROLLED for (int row = 0; row < TILE_ROWS; row++)
            __builtin_prefetch(rows + row * blocks + ahead);
        Weights weights[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            weights[v] = load(rows + v * VECTOR_ROWS * blocks + block, blocks);
        UNROLLED for (int t = 0; t < tokens; t++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                sums[v][t] = add_product(sums[v][t], weights[v], values[t], scales[t]);
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            float lanes[VECTOR_ROWS][8];
            memcpy(lanes, &sums[v][t], sizeof lanes);
            for (int row = 0; row < VECTOR_ROWS; row++)
                out[t * out_stride + v * VECTOR_ROWS + row] = total(lanes[row]);
        }
}

static void multiply_rows(const Block *rows, int64_t blocks, const Inputs *inputs, int64_t count,
                          float *out, int64_t out_stride) {
    for (int64_t first = 0; first < count; first += TILE_TOKENS) {
#define TILE_OF(tokens) case tokens: \
    tile(rows, blocks, inputs->values + first * blocks, inputs->scales + first * blocks, \
         least(tokens, TILE_TOKENS), out + first * out_stride, out_stride); break;
        switch (least(count - first, TILE_TOKENS)) {
            TILE_OF(1) TILE_OF(2) TILE_OF(3) TILE_OF(4) TILE_OF(5) TILE_OF(6) TILE_OF(7) TILE_OF(8)
        }
    }
}

#ifdef __AVX512VNNI__

// For AMX, llama.cpp stores a block of 16 rows together: vectors with four weights from each row,
// then the rows' scales, then for Q8_0 what raising the inputs by 128 adds to each row's sum.
enum { PACKED_Q8 = 608, PACKED_Q4 = 288, BYTES_AHEAD = 8192 };

INLINE void packed_tile(const char *packed, bool q4, int64_t blocks, const Inputs *inputs,
                        int64_t at, int tokens, float *out, int64_t out_stride) {
    const int size = q4 ? PACKED_Q4 : PACKED_Q8;
    __m512 sums[TILE_TOKENS] = {0};
    for (int64_t block = 0; block < blocks; block++, packed += size, at += tokens) {
        _Pragma("GCC unroll 10") for (int line = 0; line < size; line += 64)
            __builtin_prefetch(packed + BYTES_AHEAD + line, 0, 2);
        __m512i weights[8];
        UNROLLED for (int k = 0; k < 8; k++) {
            weights[k] = _mm512_loadu_si512(packed + 64 * (q4 ? k / 2 : k));
            if (q4) weights[k] = _mm512_srli_epi16(weights[k], k % 2 * 4) & _mm512_set1_epi8(15);
        }
        const char *rest = packed + (q4 ? 256 : 512);
        __m512 scales = _mm512_cvtph_ps(_mm256_loadu_si256((const void *)rest));
        __m512i start = _mm512_setzero_si512();
        if (!q4) start = _mm512_sub_epi32(start, _mm512_loadu_si512(rest + 32));
        UNROLLED for (int t = 0; t < tokens; t++) {
            __m512i dots = q4 ? _mm512_set1_epi32(inputs->starts[at + t]) : start;
            UNROLLED for (int k = 0; k < 8; k++) {
                int32_t four;
                memcpy(&four, (const char *)(inputs->values + at + t) + 4 * k, 4);
                __m512i input = _mm512_set1_epi32(four);
                dots = q4 ? _mm512_dpbusd_epi32(dots, weights[k], input)
                          : _mm512_dpbusd_epi32(dots, input, weights[k]);
            }
            __m512 scale = scales * inputs->scales[at + t];
            sums[t] = _mm512_fmadd_ps(_mm512_cvtepi32_ps(dots), scale, sums[t]);
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++) _mm512_storeu_ps(out + t * out_stride, sums[t]);
}

static void multiply_packed(const char *packed, bool q4, int64_t blocks, const Inputs *inputs,
                            int64_t count, float *out, int64_t out_stride) {
    for (int64_t first = 0; first < count; first += TILE_TOKENS, out += TILE_TOKENS * out_stride) {
#define PACKED_OF(tokens) case tokens: \
    if (q4) packed_tile(packed, true, blocks, inputs, first * blocks, tokens, out, out_stride); \
    else packed_tile(packed, false, blocks, inputs, first * blocks, tokens, out, out_stride); \
    break;
        switch (least(count - first, TILE_TOKENS)) {
            PACKED_OF(1) PACKED_OF(2) PACKED_OF(3) PACKED_OF(4)
            PACKED_OF(5) PACKED_OF(6) PACKED_OF(7) PACKED_OF(8)
        }
    }
}

#endif

static bool is_packed(const struct ggml_tensor *weights) {
#ifdef __AVX512VNNI__
    return weights->extra && !strcmp(ggml_backend_buffer_name(weights->buffer), "AMX")
        && (weights->type == GGML_TYPE_Q8_0 || weights->type == GGML_TYPE_Q4_0);
#endif
    (void)weights;
    return false;
}

// Each thread quantises the tokens for itself, so none waits for another.
void multiply(struct ggml_tensor *product, int thread, int threads, void *unused) {
    (void)unused;
    static _Thread_local Inputs inputs;
    const struct ggml_tensor *weights = product->src[0], *tokens = product->src[1];
    int64_t blocks = weights->ne[0] / BLOCK, rows = weights->ne[1];
    bool packed = is_packed(weights), q4 = weights->type == GGML_TYPE_Q4_0;
    int64_t height = packed ? PACKED_ROWS : TILE_ROWS, tiles = rows / height;
    int64_t group = INPUT_BLOCKS / blocks, all = ggml_nrows(tokens);
    for (int64_t first = 0; first < all; first += group) {
        int64_t count = least(group, all - first);
        quantise((const float *)tokens->data + first * blocks * BLOCK, count, blocks, q4, &inputs);
        for (int64_t i = tiles * thread / threads; i < tiles * (thread + 1) / threads; i++) {
            float *out = (float *)product->data + first * rows + i * height;
#ifdef __AVX512VNNI__
            if (packed) {
                const char *tile = (char *)weights->data + i * blocks * (q4 ? PACKED_Q4 : PACKED_Q8);
                multiply_packed(tile, q4, blocks, &inputs, count, out, rows);
                continue;
            }
#endif
            multiply_rows((const Block *)weights->data + i * height * blocks, blocks, &inputs,
                          count, out, rows);
        }
    }
}

bool suits_multiply(const struct ggml_tensor *node) {
    static const int32_t no_hints[GGML_MAX_OP_PARAMS / sizeof(int32_t)];
    const struct ggml_tensor *weights = node->src[0], *tokens = node->src[1];
    return node->op == GGML_OP_MUL_MAT
        // Weights with an `extra` were repacked for a kernel of llama.cpp's.
        && ((weights->type == GGML_TYPE_Q8_0 && !weights->extra) || is_packed(weights))
        && weights->op == GGML_OP_NONE && ggml_is_matrix(weights) && ggml_is_contiguous(weights)
        && weights->ne[0] <= BLOCK * INPUT_BLOCKS && weights->ne[1] % TILE_ROWS == 0
        && tokens->type == GGML_TYPE_F32 && ggml_is_contiguous(tokens)
        && !memcmp(node->op_params, no_hints, sizeof no_hints);
}
