// The quantisation types: for each, a function that unpacks it and a row of `EACH_TYPE`.
//
// Packing interleaves the blocks of LANES rows and changes nothing else. So each function reads
// ggml's own layout of a block, with one row in each lane.

#pragma once

#include "ggml.h"
#include "simd.h"

enum { PART = 32 };  // Columns are unpacked this many at a time.

// A weight is `scale * factor * (value - offset) - minimum_scale * minimum`. A part is one span, or
// two of 16 columns, and each span has its own factor and minimum.
typedef struct {
    Words values[PART / 4];  // Each holds four columns.
    Floats scale, minimum_scale;
    Ints factors[2], minimums[2];
} Part;

// A block's words, and the one or two bytes that are left over, which are always its scale.
typedef struct { const char *words, *rest; } Block;

typedef struct {
    enum ggml_type id;
    int columns, bytes;  // of one row's block
    bool rest_is_last;
    // Without VNNI, a span is summed in 16 bits. So `value - offset` must stay within 16 of zero in
    // a part of one span, and within 32 in a part of two. Anything larger is `wide`.
    int spans, offset;
    bool wide, has_minimum;
    int run;  // This many parts share one scale of the inputs, and are summed as integers.
} Type;

#define ONES 0x01010101u
#define EACH_FOUR UNROLLED for (int k = 0; k < PART / 4; k++)
#define EACH_SPAN UNROLLED for (int span = 0; span < 2; span++)

INLINE Words word(Block block, int n) { return load_words(block.words + n * sizeof(Words)); }

INLINE Ints field(Words words, int from, int count) {
    return (Ints)(words >> from & ((1 << count) - 1));
}

// In each byte, `count` bits move from position `from` to position `to`, and the rest are cleared.
INLINE Words bits(Words bytes, int from, int count, int to) {
    Words moved = from < to ? bytes << (to - from) : bytes >> (from - to);
    return moved & (ONES * ((1 << count) - 1) << to);
}

// Small blocks keep columns 0 to 15 in the low nibbles of four words, and the rest above them.
INLINE Words nibbles(Block block, int first, int k) {
    return bits(word(block, first + k % 4), k / 4 * 4, 4, 0);
}

// Bit n of `all` is the fifth bit of column n. The product spreads four bits over four bytes.
INLINE Words fifth_bits(Words all, int k) { return (all >> 4 * k & 15) * 0x2040810 & ONES << 4; }

INLINE void unpack_q4_0(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = nibbles(block, 0, k);
    out->scale = load_halves(block.rest);
}

INLINE void unpack_q4_1(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = nibbles(block, 1, k);
    split_halves(word(block, 0), &out->scale, &out->minimum_scale);
    out->minimums[0] = (Ints){0} - 1;
}

INLINE void unpack_q5_0(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = nibbles(block, 1, k) | fifth_bits(word(block, 0), k);
    out->scale = load_halves(block.rest);
}

INLINE void unpack_q5_1(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = nibbles(block, 2, k) | fifth_bits(word(block, 1), k);
    split_halves(word(block, 0), &out->scale, &out->minimum_scale);
    EACH_SPAN out->minimums[span] = (Ints){0} - 1;
}

INLINE void unpack_q8_0(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = word(block, k) ^ ONES * BYTE_OFFSET;
    out->scale = load_halves(block.rest);
}

INLINE void unpack_q2_k(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = bits(word(block, 4 + part / 4 * 8 + k), part % 4 * 2, 2, 0);
    split_halves(word(block, 20), &out->scale, &out->minimum_scale);
    EACH_SPAN out->factors[span] = field(word(block, part / 2), part % 2 * 16 + span * 8, 4);
    EACH_SPAN out->minimums[span] = field(word(block, part / 2), part % 2 * 16 + span * 8 + 4, 4);
}

INLINE void unpack_q3_k(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = bits(word(block, 8 + part / 4 * 8 + k), part % 4 * 2, 2, 0)
                             | bits(word(block, k), part, 1, 2);
    out->scale = load_halves(block.rest);
    Words factors = bits(word(block, 24 + part / 2 % 2), part / 4 * 4, 4, 0)
                  | bits(word(block, 26), part / 2 * 2, 2, 4);
    EACH_SPAN out->factors[span] = field(factors, part % 2 * 16 + span * 8, 8) - 32;
}

// Q4_K and Q5_K start alike: two scales, then six bits for each factor and each minimum.
INLINE void unpack_k_scales(Block block, int part, Part *out) {
    split_halves(word(block, 0), &out->scale, &out->minimum_scale);
    Words factors = word(block, 1), minimums = word(block, 2);
    if (part >= 4) {
        factors = bits(word(block, 3), 0, 4, 0) | bits(factors, 6, 2, 4);
        minimums = bits(word(block, 3), 4, 4, 0) | bits(minimums, 6, 2, 4);
    }
    EACH_SPAN out->factors[span] = field(factors, part % 4 * 8, 6);
    EACH_SPAN out->minimums[span] = field(minimums, part % 4 * 8, 6);
}

INLINE void unpack_q4_k(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = bits(word(block, 4 + part / 2 * 8 + k), part % 2 * 4, 4, 0);
    unpack_k_scales(block, part, out);
}

INLINE void unpack_q5_k(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = bits(word(block, 12 + part / 2 * 8 + k), part % 2 * 4, 4, 0)
                             | bits(word(block, 4 + k), part, 1, 4);
    unpack_k_scales(block, part, out);
}

INLINE void unpack_q6_k(Block block, int part, Part *out) {
    int half = part / 4, quarter = part % 4, low = half * 16 + part % 2 * 8;
    EACH_FOUR out->values[k] = bits(word(block, low + k), quarter / 2 * 4, 4, 0)
                             | bits(word(block, 32 + half * 8 + k), quarter * 2, 2, 4);
    out->scale = load_halves(block.rest);
    Words factors = word(block, 48 + part / 2);  // These are signed bytes.
    EACH_SPAN out->factors[span] = (Ints)(factors << (24 - part % 2 * 16 - span * 8)) >> 24;
}

INLINE Words iq4_levels(Words indices) {
    enum { O = BYTE_OFFSET };
    static const uint8_t levels[16] = {O - 127, O - 104, O - 83, O - 65, O - 49, O - 35, O - 22,
        O - 10, O + 1, O + 13, O + 25, O + 38, O + 53, O + 69, O + 89, O + 113};
    return look_up(levels, indices);
}

INLINE void unpack_iq4_nl(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = iq4_levels(nibbles(block, 0, k));
    out->scale = load_halves(block.rest);
}

INLINE void unpack_iq4_xs(Block block, int part, Part *out) {
    EACH_FOUR out->values[k] = iq4_levels(nibbles(block, 2 + 4 * part, k));
    split_halves(word(block, 0), &out->scale, &out->minimum_scale);
    Ints factor = field(word(block, 1), 4 * part, 4) | field(word(block, 0), 16 + 2 * part, 2) << 4;
    out->scale *= as_floats(factor - 32);
}

// The levels are doubled to make them whole, and raised by 12. The scale is a bare exponent.
INLINE void unpack_mxfp4(Block block, int part, Part *out) {
    static const uint8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    EACH_FOUR out->values[k] = look_up(levels, nibbles(block, 0, k));
    out->scale = (Floats)(load_bytes(block.rest) << 23) * 0.5f;
}

#define WIDE .spans = 1, .run = 1, .wide = true, .offset = BYTE_OFFSET

// The name of the unpacking function, and then the fields of a `Type`.
#define EACH_TYPE(ROW) \
    ROW(q4_0, GGML_TYPE_Q4_0, 32, 18, .spans = 1, .run = 1, .offset = 8) \
    ROW(q4_1, GGML_TYPE_Q4_1, 32, 20, .spans = 1, .run = 1, .has_minimum = true) \
    ROW(q5_0, GGML_TYPE_Q5_0, 32, 22, .spans = 1, .run = 1, .offset = 16) \
    ROW(q5_1, GGML_TYPE_Q5_1, 32, 24, .spans = 2, .run = 1, .has_minimum = true) \
    ROW(q8_0, GGML_TYPE_Q8_0, 32, 34, WIDE) \
    ROW(q2_k, GGML_TYPE_Q2_K, 256, 84, .spans = 2, .run = 4, .has_minimum = true) \
    ROW(q3_k, GGML_TYPE_Q3_K, 256, 110, .spans = 2, .run = 4, .offset = 4, .rest_is_last = true) \
    ROW(q4_k, GGML_TYPE_Q4_K, 256, 144, .spans = 1, .run = 4, .has_minimum = true) \
    ROW(q5_k, GGML_TYPE_Q5_K, 256, 176, .spans = 2, .run = 4, .has_minimum = true) \
    ROW(q6_k, GGML_TYPE_Q6_K, 256, 210, .spans = 2, .run = 2, .offset = 32, .rest_is_last = true) \
    ROW(iq4_nl, GGML_TYPE_IQ4_NL, 32, 18, WIDE) \
    ROW(iq4_xs, GGML_TYPE_IQ4_XS, 256, 136, WIDE) \
    ROW(mxfp4, GGML_TYPE_MXFP4, 32, 17, .spans = 1, .run = 1, .offset = 12)
