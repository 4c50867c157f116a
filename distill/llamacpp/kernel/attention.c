// Attention over an F16 cache, for any number of tokens.
//
// A token's result depends neither on its batch nor on the order of the cache's cells, which side
// branches shuffle. Scores are summed along a head, where the order is fixed. Sums over cells are
// exact, because every term is first rounded to one grid.

#include <math.h>

#include "kernel.h"

// Cells are read a chunk at a time, and converted once for all queries of an item.
enum { VECTORS = 4, CHUNK = VECTORS * LANES, TILE = REGISTERS == 32 ? 6 : 3, QUERIES = 48 };

typedef struct {
    float scale, max_bias, cap;
    bool is_flash;  // Otherwise the values are transposed, and a later node collects the result.
} Settings;

typedef struct {
    const struct ggml_tensor *q, *k, *v, *mask, *sinks, *rows;
    Settings settings;
    int64_t cells, width, queries_per_item, items_per_slice;  // `width` is that of a value.
    char *out, *scratch;
    size_t thread_bytes;
} Job;

// One head of one token.
typedef struct {
    int64_t token, head, kv_head;
    const char *mask;
    float *query, *weights, *peaks, *sums;  // `peaks` has the largest value in each cell.
    float origin, total;
} Query;

// Queries of one sequence, those of one key head side by side, and the cells that any of them sees.
typedef struct {
    const Job *job;
    int64_t slice, first, end;
    int count;
    Query queries[QUERIES];
    Floats (*block)[VECTORS];
} Item;

INLINE int64_t whole_chunks(int64_t floats) { return divide_up(floats, CHUNK) * CHUNK; }

INLINE Floats mask_at(const Job *job, const Query *query, int64_t cell) {
    return job->mask->type == GGML_TYPE_F16 ? load_halves(query->mask + 2 * cell)
                                            : load_floats(query->mask + 4 * cell);
}

INLINE bool hides_chunk(const Job *job, const Query *query, int64_t cell) {
    Ints seen = {0};
    UNROLLED for (int v = 0; v < VECTORS; v++) seen |= mask_at(job, query, cell + v * LANES) > -INFINITY;
    return !largest_lane(-seen);
}

INLINE const char *head_of(const Item *item, const struct ggml_tensor *cache, int64_t kv_head) {
    return at(cache, 0, kv_head, item->slice / (item->job->q->ne[3] / cache->ne[3]));
}

// Where a chunk's cells lie. With `rows`, each sequence has its own list of them.
INLINE void find_cells(const Item *item, const struct ggml_tensor *cache, int64_t kv_head,
                       int64_t first, const char **cells) {
    const int32_t *rows = item->job->rows ? at(item->job->rows, item->slice, 0, 0) : NULL;
    const char *head = head_of(item, cache, kv_head);
    for (int i = 0; i < CHUNK; i++)
        cells[i] = head + (rows ? greatest(rows[first + i], 0) : first + i) * cache->nb[1];
}

// Row i of the block gets number i of each of the CHUNK runs of float16.
static void load_across(const char *const *runs, int64_t length, Floats (*block)[VECTORS]) {
    for (int v = 0; v < VECTORS; v++)
        for (int64_t i = 0; i < length; i += 8) {
            Words pairs[4];
            transpose(runs + v * LANES, 2 * i, pairs);
            UNROLLED for (int k = 0; k < 4; k++)
                split_halves(pairs[k], &block[i + 2 * k][v], &block[i + 2 * k + 1][v]);
        }
}

INLINE void add_tile(int count, float *const *factors, const Floats (*block)[VECTORS],
                     int64_t length, float *const *out, bool is_first) {
    Floats sums[TILE][VECTORS];
    UNROLLED for (int n = 0; n < count; n++)
        UNROLLED for (int v = 0; v < VECTORS; v++)
            sums[n][v] = is_first ? splat(0) : load_floats(out[n] + v * LANES);
    for (int64_t i = 0; i < length; i++)
        UNROLLED for (int v = 0; v < VECTORS; v++) {
            Floats row = block[i][v];
            UNROLLED for (int n = 0; n < count; n++)
                sums[n][v] = multiply_add(splat(factors[n][i]), row, sums[n][v]);
        }
    UNROLLED for (int n = 0; n < count; n++)
        UNROLLED for (int v = 0; v < VECTORS; v++) store_floats(out[n] + v * LANES, sums[n][v]);
}

// Adds `factors[n]` times the block to `out[n]`.
static void add_products(int count, float *const *factors, const Floats (*block)[VECTORS],
                         int64_t length, float *const *out, bool is_first) {
    int n = 0;
    for (; n + TILE <= count; n += TILE) add_tile(TILE, factors + n, block, length, out + n, is_first);
    for (; n + 2 <= count; n += 2) add_tile(2, factors + n, block, length, out + n, is_first);
    if (n < count) add_tile(1, factors + n, block, length, out + n, is_first);
}

// A float16's size grows with its bits, so these are compared as integers.
static void find_peaks(const Item *item, int64_t kv_head, int64_t first, float *peaks) {
    const Job *job = item->job;
    int16_t largest[CHUNK] = {0};
    if (job->settings.is_flash) {
        const char *cells[CHUNK];
        find_cells(item, job->v, kv_head, first, cells);
        for (int cell = 0; cell < CHUNK; cell++) largest[cell] = largest_half(cells[cell], job->width);
    } else {
        const char *row = head_of(item, job->v, kv_head) + 2 * first;
        for (int64_t i = 0; i < job->width; i++, row += job->v->nb[1])
            for (int cell = 0; cell < CHUNK; cell++) {
                int16_t size = ((const int16_t *)row)[cell] & INT16_MAX;
                largest[cell] = size > largest[cell] ? size : largest[cell];
            }
    }
    for (int i = 0; i < CHUNK; i += LANES) store_floats(peaks + first + i, load_halves(largest + i));
}

static void prefetch(const Item *item, const struct ggml_tensor *cache, int64_t kv_head, int64_t first) {
    const char *cells[CHUNK];
    find_cells(item, cache, kv_head, first, cells);
    for (int cell = 0; cell < CHUNK; cell++)
        for (int64_t byte = 0; byte < 2 * cache->ne[0]; byte += 64) __builtin_prefetch(cells[cell] + byte, 0, 2);
}

static void score_chunk(const Item *item, const Query *queries, int count, int64_t first) {
    const Job *job = item->job;
    const char *cells[CHUNK];
    float *factors[QUERIES], *out[QUERIES];
    find_cells(item, job->k, queries->kv_head, first, cells);
    if (job->settings.is_flash) prefetch(item, job->v, queries->kv_head, first);
    load_across(cells, job->k->ne[0], item->block);
    if (queries + count < item->queries + item->count) prefetch(item, job->k, queries[count].kv_head, first);
    else if (first + CHUNK < item->end) prefetch(item, job->k, item->queries->kv_head, first + CHUNK);
    for (int n = 0; n < count; n++) {
        factors[n] = queries[n].query;
        out[n] = queries[n].weights + first;
    }
    add_products(count, factors, item->block, job->k->ne[0], out, true);
    find_peaks(item, queries->kv_head, first, queries->peaks);
}

// Values past the head's width repeat its last ones, and their sums are never read.
static void load_values(const Item *item, int64_t kv_head, int64_t first, int64_t column) {
    const Job *job = item->job;
    const char *runs[CHUNK];
    if (job->settings.is_flash) {
        find_cells(item, job->v, kv_head, first, runs);
        for (int cell = 0; cell < CHUNK; cell++)
            UNROLLED for (int v = 0; v < VECTORS; v++)
                item->block[cell][v] = load_halves(runs[cell] + 2 * least(column + v * LANES, job->width - LANES));
    } else {
        const char *head = head_of(item, job->v, kv_head) + 2 * first;
        for (int i = 0; i < CHUNK; i++) runs[i] = head + least(column + i, job->width - 1) * job->v->nb[1];
        load_across(runs, CHUNK, item->block);
    }
}

static void sum_chunk(const Item *item, const Query *queries, int count, int64_t first) {
    float *factors[QUERIES], *out[QUERIES];
    for (int64_t column = 0; column < item->job->width; column += CHUNK) {
        load_values(item, queries->kv_head, first, column);
        for (int n = 0; n < count; n++) {
            factors[n] = queries[n].weights + first;
            out[n] = queries[n].sums + column;
        }
        add_products(count, factors, item->block, CHUNK, out, false);
    }
}

// Heads are the inner loop, since a cell holds all of them side by side.
INLINE void each_chunk(const Item *item, void visit(const Item *, const Query *, int, int64_t)) {
    for (int64_t first = item->first; first < item->end; first += CHUNK)
        for (int n = 0, count; n < item->count; n += count) {
            const Query *queries = item->queries + n;
            for (count = 1; n + count < item->count && queries[count].kv_head == queries->kv_head;) count++;
            visit(item, queries, count, first);
        }
}

// For x of at most zero. It gives zero where the result would be too small to matter.
INLINE Floats exponential(Floats x) {
    Floats powers = larger(splat(-64), x * 1.44269504f);
    Ints whole = rounded(powers);
    Floats rest = (powers - as_floats(whole)) * 0.69314718f, series = splat(1.f / 720);
    const float terms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    UNROLLED for (int n = 0; n < 6; n++) series = multiply_add(series, rest, splat(terms[n]));
    return (Floats)(((Words)series + ((Words)whole << 23)) & (Words)(whole > -64));
}

INLINE Floats capped(Floats x, float cap) {
    Words sign = (Words)x & 1u << 31;
    Floats decay = exponential((Floats)((Words)x | 1u << 31) * (2 / cap));
    return (Floats)((Words)(cap * (1 - decay) / (1 + decay)) | sign);
}

// ALiBi (arXiv 2108.12409), where the mask holds distances.
static float slope_of(const Job *job, int64_t head) {
    if (job->settings.max_bias <= 0) return 1;
    int64_t power = 1 << ilogb(job->q->ne[2]);
    float step = head < power ? head + 1 : head - power + 0.5f;
    return exp2f(-job->settings.max_bias * step / power);
}

INLINE float largest_float(Floats x) {
    float largest = x[0];
    UNROLLED for (int lane = 1; lane < LANES; lane++) largest = x[lane] > largest ? x[lane] : largest;
    return largest;
}

// Turns a query's scores into weights, and starts its sums.
//
// They start at an origin so large that they never leave its power of two, so each fused
// multiply-add rounds its term to the same grid. Only a tie would round by what came before, and a
// weight whose last bit is set can't make one.
static void weigh(const Item *item, Query *query) {
    typedef double Doubles __attribute__((vector_size(8 * LANES)));
    const Job *job = item->job;
    const Settings settings = job->settings;
    const float slope = slope_of(job, query->head), unit = 1 << 30;
    const float sink = job->sinks ? ((const float *)job->sinks->data)[query->head] : -1e30f;
    Floats tops = splat(sink), peaks = splat(1e-20f), *weights = (Floats *)query->weights;
    for (int64_t cell = item->first; cell < item->end; cell += LANES) {
        Floats mask = mask_at(job, query, cell), scores = weights[cell / LANES] * settings.scale;
        if (settings.cap) scores = capped(scores, settings.cap);
        weights[cell / LANES] = scores = multiply_add(mask, splat(slope), scores);
        tops = larger(scores, tops);
        peaks = larger((Floats)((Ints)load_words(query->peaks + cell) & (mask > -INFINITY)), peaks);
    }
    const float top = largest_float(tops);
    Doubles totals = {0};
    for (int64_t cell = item->first; cell < item->end; cell += LANES) {
        Floats weight = exponential(weights[cell / LANES] - top);
        totals += __builtin_convertvector(rounded(weight * unit), Doubles);
        weights[cell / LANES] = (Floats)((Ints)weight | ((weight > 0) & 1));
    }
    double total = 0;
    for (int lane = 0; lane < LANES; lane++) total += totals[lane] / unit;
    query->total = total + expf(sink - top);
    int exponent;
    frexpf(1.05f * query->total * largest_float(peaks), &exponent);
    query->origin = ldexpf(3, exponent);
    for (int64_t i = 0; i < whole_chunks(job->width); i += LANES)
        store_floats(query->sums + i, splat(query->origin));
}

static void begin(const Job *job, int64_t number, int thread, Item *item) {
    const struct ggml_tensor *q = job->q, *mask = job->mask;
    const int64_t group = q->ne[2] / job->k->ne[2], first = number % job->items_per_slice * job->queries_per_item;
    item->job = job;
    item->slice = number / job->items_per_slice;
    item->count = least(job->queries_per_item, q->ne[1] * q->ne[2] - first);
    item->block = (void *)(job->scratch + thread * job->thread_bytes);
    item->first = job->cells;
    item->end = 0;
    float *free = (float *)(item->block + greatest(q->ne[0], CHUNK));
    for (int n = 0; n < item->count; n++) {
        Query *query = item->queries + n;
        query->kv_head = (first + n) / group / q->ne[1];
        query->token = (first + n) / group % q->ne[1];
        query->head = query->kv_head * group + (first + n) % group;
        query->query = at(q, query->token, query->head, item->slice);
        query->mask = at(mask, query->token, query->head % mask->ne[2], item->slice % mask->ne[3]);
        query->sums = free;
        query->weights = query->sums + whole_chunks(job->width);
        query->peaks = query->weights + job->cells;
        free = query->peaks + job->cells + LANES;
        if (n && query[-1].kv_head == query->kv_head) query->peaks = query[-1].peaks;
        if (n && query[-1].mask == query->mask) continue;
        int64_t start = 0, end = job->cells;
        while (start < item->first && hides_chunk(job, query, start)) start += CHUNK;
        while (end > item->end && hides_chunk(job, query, end - CHUNK)) end -= CHUNK;
        item->first = start;
        item->end = end;
    }
}

static void attend_item(const void *data, int64_t number, int thread) {
    const Job *job = data;
    const int64_t tokens = job->q->ne[1], heads = job->q->ne[2];
    Item item;
    begin(job, number, thread, &item);
    each_chunk(&item, score_chunk);
    for (int n = 0; n < item.count; n++) weigh(&item, item.queries + n);
    each_chunk(&item, sum_chunk);
    for (const Query *query = item.queries; query < item.queries + item.count; query++) {
        int64_t row = job->settings.is_flash ? query->token * heads + query->head
                                             : query->head * tokens + query->token;
        float *out = (float *)job->out + (item.slice * tokens * heads + row) * job->width;
        for (int64_t i = 0; i < job->width; i += LANES)
            store_floats(out + i, (load_floats(query->sums + i) - query->origin) * (1 / query->total));
    }
}

// Without flash attention, the result waits in the scratch memory, before each thread's own.
static Job job_of(struct ggml_tensor *const *sources, Settings settings, int threads) {
    Job job = {sources[0], sources[1], sources[2], sources[3], sources[4], sources[5], settings};
    const int64_t queries = job.q->ne[1] * job.q->ne[2], group = job.q->ne[2] / job.k->ne[2];
    job.cells = job.mask->ne[0];
    job.width = job.v->ne[settings.is_flash ? 0 : 1];
    job.queries_per_item = least(divide_up(queries * job.q->ne[3], threads), least(queries, QUERIES));
    job.items_per_slice = divide_up(queries, job.queries_per_item);
    job.thread_bytes = sizeof(float) * (greatest(job.q->ne[0], CHUNK) * CHUNK
        + job.queries_per_item * (whole_chunks(job.width) + 2 * job.cells + LANES));
    return job;
}

static size_t result_bytes(const Job *job) {
    return job->settings.is_flash ? 0 : ggml_nrows(job->q) * job->width * sizeof(float);
}

static void attend(const struct ggml_tensor *node, Workspace *workspace, Member me) {
    Job job = job_of(node->src, *(const Settings *)settings_of(node), workspace->threads);
    job.out = job.settings.is_flash ? node->data : workspace->scratch;
    job.scratch = workspace->scratch + result_bytes(&job);
    share_last(me, job.q->ne[3] * job.items_per_slice, attend_item, &job);
}

static void collect(const struct ggml_tensor *node, Workspace *workspace, Member me) {
    size_t start = ggml_nbytes(node) * me.thread / me.threads;
    size_t end = ggml_nbytes(node) * (me.thread + 1) / me.threads;
    memcpy((char *)node->data + start, workspace->scratch + start, end - start);
}

// `sources` are in the order of flash attention's.
static bool take(struct ggml_tensor *node, struct ggml_tensor *const *sources, Settings settings,
                 Workspace *workspace) {
    const struct ggml_tensor *q = sources[0], *k = sources[1], *v = sources[2], *mask = sources[3];
    if (!mask || ggml_is_empty(q) || q->type != GGML_TYPE_F32 || q->nb[0] != sizeof(float)) return false;
    if (k->type != GGML_TYPE_F16 || v->type != GGML_TYPE_F16 || k->nb[0] != 2 || v->nb[0] != 2) return false;
    Job job = job_of(sources, settings, workspace->threads);
    if (k->ne[0] % 8 || job.width % 16 || job.cells % CHUNK || k->ne[2] != v->ne[2]) return false;
    if (!reserve(workspace, result_bytes(&job) + workspace->threads * job.thread_bytes)) return false;
    memmove(node->src, sources, 6 * sizeof *sources);
    replace(node, workspace, attend, &settings, sizeof settings);
    return true;
}

// Without flash attention there are three nodes: two products, and a softmax between them. All the
// work goes to the first, because the queries' memory is reused after it.
static bool take_three(struct ggml_tensor *last, Workspace *workspace) {
    struct ggml_tensor *values = last->src[0], *softmax = last->src[1], *first = softmax->src[0];
    if (softmax->op != GGML_OP_SOFT_MAX || first->op != GGML_OP_MUL_MAT) return false;
    if (!values->view_src || values->view_src->op != GGML_OP_NONE) return false;  // It is no cache.
    Settings settings = {0};
    memcpy(&settings, softmax->op_params, 2 * sizeof(float));
    struct ggml_tensor *sources[] = {first->src[1], first->src[0], values, softmax->src[1], softmax->src[2], NULL};
    if (!take(first, sources, settings, workspace)) return false;
    softmax->op = GGML_OP_NONE;
    replace(last, workspace, collect, "", 0);
    return true;
}

bool take_attention(struct ggml_tensor *node, Workspace *workspace) {
    if (node->op == GGML_OP_MUL_MAT) return take_three(node, workspace);
    if (node->op != GGML_OP_FLASH_ATTN_EXT) return false;
    Settings settings = {.is_flash = true};
    memcpy(&settings, node->op_params, 3 * sizeof(float));
    return take(node, node->src, settings, workspace);
}
