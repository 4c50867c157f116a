// What all x86 instruction sets share.

#include <immintrin.h>

INLINE void relax(void) { _mm_pause(); }

// The largest size, as its bits, in each of eight runs of float16. `length` is a multiple of 16.
INLINE void largest_halves(const char *const *runs, int64_t offset, int64_t length, int16_t *out) {
    const __m256i size = _mm256_set1_epi16(INT16_MAX);
    __m256i x[8] = {0};
    for (int64_t byte = offset; byte < offset + 2 * length; byte += 32)
        UNROLLED for (int r = 0; r < 8; r++)
            x[r] = _mm256_max_epi16(x[r], size & _mm256_loadu_si256((void *)(runs[r] + byte)));
#define MERGE(bits, pairs) UNROLLED for (int r = 0; r < pairs; r++) \
    x[r] = _mm256_max_epi16(_mm256_unpacklo_epi##bits(x[2 * r], x[2 * r + 1]), \
                            _mm256_unpackhi_epi##bits(x[2 * r], x[2 * r + 1]));
    MERGE(16, 4) MERGE(32, 2) MERGE(64, 1)
#undef MERGE
    __m128i low = _mm256_castsi256_si128(x[0]), high = _mm256_extracti128_si256(x[0], 1);
    _mm_storeu_si128((void *)out, _mm_max_epi16(low, high));
}
