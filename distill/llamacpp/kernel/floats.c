// Multiplies F32 and F16 weights, such as the router of a mixture of experts.
//
// llama.cpp's code is about as fast, but adds one token up in another order than it does several.

#include "groups.h"

enum { ROWS = 4, TOKENS = REGISTERS == 32 ? 6 : 3, ITEM_ROWS = 16, GROUP_BYTES = 1 << 18 };
enum { STRIP = 512 };  // So many columns of a tile's tokens stay in the nearest cache.

typedef struct {
    const struct ggml_tensor *node;
    Groups *groups;
    int64_t items_per_group;
} Job;

// Adds a strip of columns to the sums of ROWS rows and some tokens, and fetches from `ahead` on.
INLINE void tile(const char *const *w, const float *const *x, int64_t from, int64_t to, int tokens,
                 bool halves, int64_t ahead, Floats (*kept)[TOKENS]) {
    Floats sums[ROWS][TOKENS];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int t = 0; t < tokens; t++) sums[r][t] = from ? kept[r][t] : splat(0);
    for (int64_t i = from; i < to; i += LANES) {
        Floats inputs[TOKENS];
        UNROLLED for (int t = 0; t < tokens; t++) inputs[t] = load_floats(x[t] + i);
        UNROLLED for (int r = 0; r < ROWS; r++) {
            const char *place = w[r] + i * (halves ? 2 : 4);
            if (ahead) __builtin_prefetch(place + ahead, 0, 2);
            Floats some = halves ? load_halves(place) : load_floats(place);
            UNROLLED for (int t = 0; t < tokens; t++)
                sums[r][t] = multiply_add(some, inputs[t], sums[r][t]);
        }
    }
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int t = 0; t < tokens; t++) kept[r][t] = sums[r][t];
}

// A group's tokens take turns at an item's rows, and each turn fetches a share of the next item's.
INLINE void take_turn(const struct ggml_tensor *node, const char *const *w, const float *const *x,
                      int tokens, int turn, int turns, Floats (*sums)[TOKENS]) {
    const struct ggml_tensor *weights = node->src[0];
    const int64_t columns = weights->ne[0], strip = turns > 1 || tokens > 2 ? STRIP : columns;
    int tiles = 0;
    for (int64_t from = 0; from < columns; from += strip)
        for (int r = 0; r < ITEM_ROWS; r += ROWS) {
            int64_t to = least(from + strip, columns);
            int64_t ahead = tiles++ % turns == turn ? ITEM_ROWS * weights->nb[1] : 0;
            if (weights->type == GGML_TYPE_F16)
                tile(w + r, x, from, to, tokens, true, ahead, sums + r);
            else tile(w + r, x, from, to, tokens, false, ahead, sums + r);
        }
}

static void sort_item(const void *data, int64_t item, int thread) {
    const Job *job = data;
    int64_t cached = GROUP_BYTES / sizeof(float) / job->node->src[0]->ne[0];
    sort_rows(job->node, greatest(cached, 16), job->groups);
}

static void multiply_item(const void *data, int64_t item, int thread) {
    const Job *job = data;
    const struct ggml_tensor *node = job->node;
    Group group = job->groups->groups[item / job->items_per_group];
    const int32_t *rows = job->groups->rows + group.first;
    int64_t first = item % job->items_per_group * ITEM_ROWS;
    const int count = least(ITEM_ROWS, node->ne[0] - first), turns = divide_up(group.count, TOKENS);
    const char *w[ITEM_ROWS];
    for (int r = 0; r < ITEM_ROWS; r++)
        w[r] = at(node->src[0], first + least(r, count - 1), group.expert, 0);
    for (int turn = 0; turn < turns; turn++) {
        int start = group.count * turn / turns, tokens = group.count * (turn + 1) / turns - start;
        const float *x[TOKENS];
        Floats sums[ITEM_ROWS][TOKENS];
        for (int t = 0; t < tokens; t++) x[t] = input_of(node, rows[start + t]);
        UNROLLED for (int known = 1; known <= TOKENS; known++)
            if (known == tokens) take_turn(node, w, x, known, turn, turns, sums);
        for (int t = 0; t < tokens; t++) {
            Floats each[ITEM_ROWS], totals[ITEM_ROWS / LANES];
            for (int r = 0; r < ITEM_ROWS; r++) each[r] = sums[r][t];
            for (int v = 0; v < ITEM_ROWS / LANES; v++) totals[v] = sum_each(each + v * LANES);
            memcpy(output_of(node, rows[start + t]) + first, totals, count * sizeof(float));
        }
    }
}

static void multiply(const struct ggml_tensor *node, Workspace *workspace, Member me) {
    Job job = {node, (Groups *)workspace->scratch, divide_up(node->ne[0], ITEM_ROWS)};
    share(&me, 1, sort_item, &job);
    share_last(me, job.groups->count * job.items_per_group, multiply_item, &job);
}

bool take_float_product(struct ggml_tensor *node, Workspace *workspace) {
    const struct ggml_tensor *weights = node->src[0];
    if (!is_product(node) || (weights->type != GGML_TYPE_F32 && weights->type != GGML_TYPE_F16))
        return false;
    if (weights->ne[0] % LANES || !reserve(workspace, groups_bytes(node))) return false;
    replace(node, workspace, multiply, "", 0);
    return true;
}
