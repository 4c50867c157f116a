// AVX2, with or without AVX-VNNI.

#include "x86.h"

enum { REGISTERS = 16 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE Ints rounded(Floats x) { return (Ints)_mm256_cvtps_epi32(x); }
INLINE Floats load_halves(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE Words load_bytes(const void *at) { return (Words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(at)); }

INLINE int32_t largest_lane(Ints x) {
    __m128i four = _mm_max_epi32(
        _mm256_castsi256_si128((__m256i)x), _mm256_extracti128_si256((__m256i)x, 1));
    __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4E));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xB1)));
}

// Lane n is the sum of vector n's lanes.
INLINE Floats sum_each(const Floats *x) {
    Floats y[4];
    UNROLLED for (int n = 0; n < 4; n++)
        y[n] = _mm256_shuffle_ps(x[2 * n], x[2 * n + 1], 0x44)
             + _mm256_shuffle_ps(x[2 * n], x[2 * n + 1], 0xEE);
    UNROLLED for (int n = 0; n < 2; n++)
        y[n] = _mm256_shuffle_ps(y[2 * n], y[2 * n + 1], 0x88)
             + _mm256_shuffle_ps(y[2 * n], y[2 * n + 1], 0xDD);
    return _mm256_permute2f128_ps(y[0], y[1], 0x21) + _mm256_blend_ps(y[0], y[1], 0xF0);
}

// Converts the two float16 numbers in each word.
INLINE void split_halves(Words pairs, Floats *low, Floats *high) {
    __m128i order = _mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15);
    __m256i sorted = _mm256_shuffle_epi8((__m256i)pairs, _mm256_broadcastsi128_si256(order));
    sorted = _mm256_permute4x64_epi64(sorted, 0xD8);
    *low = _mm256_cvtph_ps(_mm256_castsi256_si128(sorted));
    *high = _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1));
}

// Stores 32 integers as bytes.
INLINE void store_bytes(void *to, const Ints *x) {
    __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)x[0], (__m256i)x[1]),
                                       _mm256_packs_epi32((__m256i)x[2], (__m256i)x[3]));
    __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    _mm256_storeu_si256(to, _mm256_permutevar8x32_epi32(bytes, order));
}

// Replaces each byte, from 0 to 15, by its entry in the table.
INLINE Words look_up(const void *table, Words bytes) {
    __m256i entries = _mm256_broadcastsi128_si256(_mm_loadu_si128(table));
    return (Words)_mm256_shuffle_epi8(entries, (__m256i)bytes);
}

// Reads four words from byte `at` of each of LANES rows. Vector k gets word k of every row.
INLINE void transpose(const char *const *rows, int64_t at, Words *out) {
    __m256i x[4];
    UNROLLED for (int i = 0; i < 4; i++)
        x[i] = _mm256_loadu2_m128i((const void *)(rows[i + 4] + at), (const void *)(rows[i] + at));
    __m256i a = _mm256_unpacklo_epi32(x[0], x[1]), b = _mm256_unpacklo_epi32(x[2], x[3]);
    __m256i c = _mm256_unpackhi_epi32(x[0], x[1]), d = _mm256_unpackhi_epi32(x[2], x[3]);
    out[0] = (Words)_mm256_unpacklo_epi64(a, b);
    out[1] = (Words)_mm256_unpackhi_epi64(a, b);
    out[2] = (Words)_mm256_unpacklo_epi64(c, d);
    out[3] = (Words)_mm256_unpackhi_epi64(c, d);
}

// `add_dots` adds four unsigned weights times four signed inputs to each lane. `scaled` gives each
// lane's sum times a factor of up to 16 bits. `add_byte_dots` takes weights that fill their bytes,
// raised by BYTE_OFFSET.

#ifdef __AVXVNNI__

enum { BYTE_OFFSET = 128 };
typedef Ints Dots;

INLINE Dots add_dots(Dots dots, Words weights, Words inputs) {
    return (Dots)_mm256_dpbusd_avx_epi32((__m256i)dots, (__m256i)weights, (__m256i)inputs);
}

INLINE Ints as_factor(Ints x) { return x; }
INLINE Ints scaled(Dots dots, Ints factor) { return dots * factor; }
#define add_byte_dots add_dots

#else

enum { BYTE_OFFSET = 0 };
typedef uint16_t Dots VECTOR;  // A lane holds two sums, which may wrap around on their way.

INLINE Dots add_dots(Dots dots, Words weights, Words inputs) {
    dots += (Dots)_mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs);
    __asm__("" : "+x"(dots));  // This keeps GCC from making a tree of sums, and spilling it.
    return dots;
}

INLINE Ints as_factor(Ints x) {
    __m128i twice = _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13);
    return (Ints)_mm256_shuffle_epi8((__m256i)x, _mm256_broadcastsi128_si256(twice));
}

INLINE Ints scaled(Dots dots, Ints factor) {
    return (Ints)_mm256_madd_epi16((__m256i)dots, (__m256i)factor);
}

// The instruction wants one side unsigned, so the weights' signs move to the inputs.
INLINE Ints add_byte_dots(Ints dots, Words weights, Words inputs) {
    __m256i flipped = _mm256_sign_epi8((__m256i)inputs, (__m256i)weights);
    __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights), flipped);
    dots += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    __asm__("" : "+x"(dots));
    return dots;
}

#endif
