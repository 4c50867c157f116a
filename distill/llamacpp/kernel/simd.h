// Vectors, and the few operations on them that differ between instruction sets.
//
// A port is one header that defines what `avx2.h` does. Everything else uses the compiler's own
// vector arithmetic.

#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define OPAQUE(x) __asm__("" : "+r"(x))  // The compiler forgets what it knew about the value.
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define UNROLLED _Pragma("GCC unroll 16")
#endif
#define ROLLED _Pragma("GCC unroll 1")
#define VECTOR __attribute__((vector_size(4 * LANES)))

// LANES, the number of floats in a vector, and INSTRUCTIONS come from the command line.
typedef float Floats VECTOR;
typedef int32_t Ints VECTOR;
typedef uint32_t Words VECTOR;

#include INSTRUCTIONS

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t greatest(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats as_floats(Ints x) { return __builtin_convertvector(x, Floats); }

INLINE Words load_words(const void *from) {
    Words words;
    memcpy(&words, from, sizeof words);
    return words;
}

INLINE Floats load_floats(const void *from) { return (Floats)load_words(from); }
INLINE void store_floats(void *to, Floats x) { memcpy(to, &x, sizeof x); }
