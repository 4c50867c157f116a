// Multiplies F32 and F16 weights, such as the router of a mixture of experts.
//
// llama.cpp's code is as fast, but adds one token up in another order than it does several.

#include "groups.h"

enum { ROWS = 4, TOKENS = REGISTERS == 32 ? 6 : 3, ITEM_ROWS = 16, GROUP_BYTES = 1 << 18 };

typedef struct {
    const struct ggml_tensor *node;
    Groups *groups;
    int64_t items_per_group;
} Job;

INLINE float sum_lanes(Floats x) {
    float lanes[LANES];
    store_floats(lanes, x);
    UNROLLED for (int half = LANES / 2; half; half /= 2)
        UNROLLED for (int lane = 0; lane < half; lane++) lanes[lane] += lanes[lane + half];
    return lanes[0];
}

INLINE void tile(const struct ggml_tensor *node, int expert, int64_t first, const int32_t *rows,
                 int tokens, bool halves) {
    const struct ggml_tensor *weights = node->src[0];
    const char *w[ROWS];
    const float *x[TOKENS];
    Floats sums[TOKENS][ROWS] = {0};
    UNROLLED for (int r = 0; r < ROWS; r++)
        w[r] = at(weights, least(first + r, node->ne[0] - 1), expert, 0);
    UNROLLED for (int t = 0; t < tokens; t++) x[t] = input_of(node, rows[t]);
    for (int64_t i = 0; i < weights->ne[0]; i += LANES) {
        Floats inputs[TOKENS];
        UNROLLED for (int t = 0; t < tokens; t++) inputs[t] = load_floats(x[t] + i);
        __builtin_prefetch(w[ROWS - 1] + weights->nb[1] + i * ROWS * (halves ? 2 : 4));
        UNROLLED for (int r = 0; r < ROWS; r++) {
            Floats some = halves ? load_halves(w[r] + 2 * i) : load_floats(w[r] + 4 * i);
            UNROLLED for (int t = 0; t < tokens; t++)
                sums[t][r] = multiply_add(some, inputs[t], sums[t][r]);
        }
    }
    UNROLLED for (int t = 0; t < tokens; t++)
        UNROLLED for (int r = 0; r < ROWS; r++)
            if (first + r < node->ne[0])
                output_of(node, rows[t])[first + r] = sum_lanes(sums[t][r]);
}

INLINE void tiles(const struct ggml_tensor *node, Group group, int64_t first, const int32_t *rows,
                  bool halves) {
    const int32_t *end = rows + group.count;
    for (; end - rows >= TOKENS; rows += TOKENS)
        tile(node, group.expert, first, rows, TOKENS, halves);
    for (; end - rows >= 2; rows += 2) tile(node, group.expert, first, rows, 2, halves);
    if (rows < end) tile(node, group.expert, first, rows, 1, halves);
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
    for (int64_t row = first; row < least(first + ITEM_ROWS, node->ne[0]); row += ROWS) {
        if (node->src[0]->type == GGML_TYPE_F16) tiles(node, group, row, rows, true);
        else tiles(node, group, row, rows, false);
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
