// The machine's two limits: reading memory, and multiplying bytes with no other work.

#include "../distill/llamacpp/kernel/simd.h"

uint32_t read_bytes(const char *bytes, int64_t count) {
    Words sum = {0};
    for (int64_t i = 0; i < count; i += 64) {
        __builtin_prefetch(bytes + i + 2048);
        sum += load_words(bytes + i);
    }
    return sum[0];
}

// Returns how many multiply-adds it did.
int64_t multiply_bytes(int64_t rounds) {
    enum { CHAINS = 12 };
    Dots dots[CHAINS] = {0};
    Words operand = {0};
    for (int64_t round = 0; round < rounds; round++)
        UNROLLED for (int chain = 0; chain < CHAINS; chain++) {
            __asm__ volatile("" : "+v"(operand));
            dots[chain] = add_dots(dots[chain], operand, operand);
        }
    UNROLLED for (int chain = 0; chain < CHAINS; chain++) __asm__ volatile("" : : "v"(dots[chain]));
    return rounds * CHAINS * sizeof(Words);
}
