// The tiling loop, which multiplies a panel of LANES rows by a group of tokens.
//
// Each part of the weights is unpacked once for the whole group. Every token takes the same steps
// in the same order, so its result does not depend on the group that it is in.

#pragma once

#include "types.h"

enum { GROUP = 256 / LANES, STRIPE = 8 };  // A stripe has eight parts.
enum { BYTES_AHEAD = 12288 };  // With much less, memory stands idle while a stripe is scaled.

// What goes with the bytes of one part of a token.
typedef struct {
    float scale;
    union { uint32_t start; float sum; } spans[2];  // These take out an offset or a minimum.
} Scales;

// A group's tokens in eight bits. Bytes go by part and token; scales by stripe, token and part.
typedef struct { uint32_t (*fours)[PART / 4]; Scales *scales; int64_t tokens; } Inputs;

typedef void Unpack(Block block, int part, Part *out);

INLINE int64_t token_bytes(int64_t columns) {
    return columns + divide_up(columns, STRIPE * PART) * STRIPE * sizeof(Scales);
}

INLINE Inputs inputs_at(char *memory, int64_t columns, int tokens) {
    return (Inputs){(void *)memory, (void *)(memory + columns * tokens), tokens};
}

INLINE Words repeat(uint32_t four) { return (Words){0} + four; }
INLINE Ints total(Dots dots) { return scaled(dots, as_factor((Ints)repeat(1))); }

// Sizes are compared as integers, so that a NaN reaches the result.
INLINE float largest_size(const float *x, int count) {
    Ints sizes = (Ints)splat(1e-30f);
    UNROLLED for (int i = 0; i < count; i += LANES)
        sizes = larger_ints(sizes, (Ints)load_words(x + i) & INT32_MAX);
    return ((Floats)repeat(largest_lane(sizes)))[0];
}

INLINE void quantise(Type type, const float *x, int64_t columns, Inputs into, int token) {
    for (int64_t first = 0; first < columns / PART; first += type.run) {
        int64_t place = first / STRIPE * into.tokens + token;
        Scales *scales = into.scales + place * STRIPE + first % STRIPE;
        float largest = largest_size(x + first * PART, type.run * PART);
        float scale = scales->scale = largest * (1.f / 127);
        for (int64_t part = first; part < first + type.run; part++, scales++) {
            uint32_t *fours = into.fours[part * into.tokens + token];
            Ints integers[PART / LANES];
            UNROLLED for (int v = 0; v < PART / LANES; v++)
                integers[v] = rounded(load_floats(x + part * PART + v * LANES) * (127 / largest));
            store_bytes(fours, integers);
            UNROLLED for (int span = 0; span < type.spans; span++) {
                Words weights = repeat(ONES * (type.has_minimum ? 1 : type.offset));
                Dots dots = {0};
                if (!type.has_minimum && !type.offset) break;
                EACH_FOUR if (k * type.spans / 8 == span)
                    dots = add_dots(dots, weights, repeat(fours[k]));
                if (type.has_minimum) scales->spans[span].sum = -scale * total(dots)[0];
                else scales->spans[span].start = ((Words)-dots)[0];
            }
        }
    }
}

INLINE Ints span_dots(Type type, const Part *part, const uint32_t *fours, int span) {
    Ints wide = {0};
    Dots dots = {0};
    EACH_FOUR {
        if (type.wide) wide = add_byte_dots(wide, part->values[k], repeat(fours[k]));
        else if (k * type.spans / 8 == span)
            dots = add_dots(dots, part->values[k], repeat(fours[k]));
    }
    return type.wide ? wide : (Ints)dots;
}

// Half of what `unpack` does is unused by each caller, and so is compiled away.
INLINE Part part_of(Type type, Unpack unpack, const char *stripe, int index) {
    const int per_block = type.columns / PART;
    const char *words = stripe + index / per_block * type.bytes * LANES;
    Part part = {.factors = {(Ints)repeat(1), (Ints)repeat(1)}};
    unpack((Block){words, words + type.bytes / 4 * sizeof(Words)}, index % per_block, &part);
    return part;
}

// One token's share of a stripe, from its dot products, which lie a group apart.
INLINE Floats add_stripe(Type type, const Part *parts, int count, const Ints *dots,
                         const Scales *scales, Floats sum) {
    Floats minimums = {0};
    Ints run = {0};
    UNROLLED for (int p = 0; p < count; p++) {
        UNROLLED for (int span = 0; span < type.spans; span++, dots += GROUP) {
            Words start = repeat(type.offset ? scales[p].spans[span].start : 0);
            if (type.wide) run += *dots + (Ints)start;
            else run += scaled((Dots)*dots + (Dots)start, as_factor(parts[p].factors[span]));
            if (!type.has_minimum) continue;
            Floats minimum = as_floats(parts[p].minimums[span]);
            if (type.columns == PART) minimum *= parts[p].minimum_scale;
            minimums = multiply_add(minimum, splat(scales[p].spans[span].sum), minimums);
        }
        if ((p + 1) % type.run) continue;
        Floats scale = splat(scales[p + 1 - type.run].scale);
        sum = multiply_add(as_floats(run) * parts[p].scale, scale, sum);
        run = (Ints){0};
    }
    if (!type.has_minimum) return sum;
    if (type.columns == PART) return sum + minimums;
    return multiply_add(minimums, parts->minimum_scale, sum);
}

// Integer sums come first, and scaling after them: two short loops overlap better than a long one.
INLINE void stripe(Type type, Unpack unpack, const char *weights, int count, Inputs inputs,
                   Floats *restrict sums) {
    const int part_bytes = type.bytes * LANES * PART / type.columns;
    const char *fours = (const char *)inputs.fours;
    Ints dots[2 * STRIPE][GROUP];
    UNROLLED for (int p = 0; p < count; p++) {
        UNROLLED for (int n = 0; n < (part_bytes + 63) / 64; n++) {
            int byte = ((p * part_bytes + 63) / 64 + n) * 64;
            if (byte < (p + 1) * part_bytes) __builtin_prefetch(weights + BYTES_AHEAD + byte);
        }
        Part part = part_of(type, unpack, weights, p);
        OPAQUE(weights);  // Reading a word again is cheaper than keeping it.
        // One counter, which runs up to zero, addresses both the inputs and the results.
        int64_t byte = -PART * inputs.tokens;
        fours -= byte;
        OPAQUE(fours);
        ROLLED do {
            OPAQUE(byte);
            UNROLLED for (int span = 0; span < type.spans; span++) {
                Ints *out = (Ints *)((char *)dots[p * type.spans + span + 1] + byte * (LANES / 8));
                *out = span_dots(type, &part, (const uint32_t *)(fours + byte), span);
            }
        } while (byte += PART);
    }
    Part parts[STRIPE];
    UNROLLED for (int p = 0; p < count; p++) parts[p] = part_of(type, unpack, weights, p);
    int64_t token = 0;
    ROLLED do {
        sums[token] = add_stripe(type, parts, count, dots[1] - inputs.tokens + token,
                                 inputs.scales + token * STRIPE, sums[token]);
    } while (++token != inputs.tokens);
}

INLINE void tile(Type type, Unpack unpack, const char *panel, int64_t columns, Inputs inputs,
                 Floats *restrict sums) {
    for (int token = 0; token < inputs.tokens; token++) sums[token] = splat(0);
    for (; columns >= STRIPE * PART; columns -= STRIPE * PART) {
        stripe(type, unpack, panel, STRIPE, inputs, sums);
        panel += STRIPE * PART / type.columns * type.bytes * LANES;
        inputs.fours += STRIPE * inputs.tokens;
        inputs.scales += STRIPE * inputs.tokens;
    }
    for (; type.columns == PART && columns; columns -= PART, panel += type.bytes * LANES) {
        stripe(type, unpack, panel, 1, inputs, sums);
        inputs.fours += inputs.tokens;
        inputs.scales++;
    }
}
