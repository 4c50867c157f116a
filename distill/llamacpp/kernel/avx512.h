// AVX-512, with or without VNNI. `avx2.h` says what each function does.

#include "x86.h"

enum { REGISTERS = 32 };

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats larger(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Ints larger_ints(Ints a, Ints b) { return (Ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE Ints rounded(Floats x) { return (Ints)_mm512_cvtps_epi32(x); }
INLINE Floats load_halves(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE Words load_bytes(const void *at) { return (Words)_mm512_cvtepu8_epi32(_mm_loadu_si128(at)); }
INLINE int32_t largest_lane(Ints x) { return _mm512_reduce_max_epi32((__m512i)x); }

INLINE Floats sum_each(const Floats *x) {
    const __m512i even = _mm512_setr_epi32(
        0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    const __m512i odd = even | _mm512_set1_epi32(1);
    Floats y[LANES];
    UNROLLED for (int n = 0; n < LANES; n++) y[n] = x[n];
    UNROLLED for (int level = 1; level <= 4; level++)
        UNROLLED for (int n = 0; n < LANES / 2; n++)
            if (n < LANES >> level)
                y[n] = _mm512_permutex2var_ps(y[2 * n], even, y[2 * n + 1])
                     + _mm512_permutex2var_ps(y[2 * n], odd, y[2 * n + 1]);
    return y[0];
}

INLINE void split_halves(Words pairs, Floats *low, Floats *high) {
    *low = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)pairs));
    *high = _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)(pairs >> 16)));
}

INLINE void store_bytes(void *to, const Ints *x) {
    _mm_storeu_si128(to, _mm512_cvtsepi32_epi8((__m512i)x[0]));
    _mm_storeu_si128((__m128i *)to + 1, _mm512_cvtsepi32_epi8((__m512i)x[1]));
}

INLINE Words look_up(const void *table, Words bytes) {
    __m512i entries = _mm512_broadcast_i32x4(_mm_loadu_si128(table));
    return (Words)_mm512_shuffle_epi8(entries, (__m512i)bytes);
}

INLINE void transpose(const char *const *rows, int64_t at, Words *out) {
    __m512i x[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        x[i] = _mm512_castsi128_si512(_mm_loadu_si128((const void *)(rows[i] + at)));
        x[i] = _mm512_inserti32x4(x[i], _mm_loadu_si128((const void *)(rows[i + 4] + at)), 1);
        x[i] = _mm512_inserti32x4(x[i], _mm_loadu_si128((const void *)(rows[i + 8] + at)), 2);
        x[i] = _mm512_inserti32x4(x[i], _mm_loadu_si128((const void *)(rows[i + 12] + at)), 3);
    }
    __m512i a = _mm512_unpacklo_epi32(x[0], x[1]), b = _mm512_unpacklo_epi32(x[2], x[3]);
    __m512i c = _mm512_unpackhi_epi32(x[0], x[1]), d = _mm512_unpackhi_epi32(x[2], x[3]);
    out[0] = (Words)_mm512_unpacklo_epi64(a, b);
    out[1] = (Words)_mm512_unpackhi_epi64(a, b);
    out[2] = (Words)_mm512_unpacklo_epi64(c, d);
    out[3] = (Words)_mm512_unpackhi_epi64(c, d);
}

#ifdef __AVX512VNNI__

enum { BYTE_OFFSET = 128 };
typedef Ints Dots;

INLINE Dots add_dots(Dots dots, Words weights, Words inputs) {
    return (Dots)_mm512_dpbusd_epi32((__m512i)dots, (__m512i)weights, (__m512i)inputs);
}

INLINE Ints as_factor(Ints x) { return x; }
INLINE Ints scaled(Dots dots, Ints factor) { return dots * factor; }
#define add_byte_dots add_dots

#else

enum { BYTE_OFFSET = 0 };
typedef uint16_t Dots VECTOR;

INLINE Dots add_dots(Dots dots, Words weights, Words inputs) {
    return dots + (Dots)_mm512_maddubs_epi16((__m512i)weights, (__m512i)inputs);
}

INLINE Ints as_factor(Ints x) {
    __m128i twice = _mm_setr_epi8(0, 1, 0, 1, 4, 5, 4, 5, 8, 9, 8, 9, 12, 13, 12, 13);
    return (Ints)_mm512_shuffle_epi8((__m512i)x, _mm512_broadcast_i32x4(twice));
}

INLINE Ints scaled(Dots dots, Ints factor) {
    return (Ints)_mm512_madd_epi16((__m512i)dots, (__m512i)factor);
}

INLINE Ints add_byte_dots(Ints dots, Words weights, Words inputs) {
    __mmask64 negative = _mm512_movepi8_mask((__m512i)weights);
    __m512i flipped = _mm512_mask_sub_epi8(
        (__m512i)inputs, negative, _mm512_setzero_si512(), (__m512i)inputs);
    __m512i pairs = _mm512_maddubs_epi16(_mm512_abs_epi8((__m512i)weights), flipped);
    return dots + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
}

#endif
