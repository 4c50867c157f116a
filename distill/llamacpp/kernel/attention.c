// Attention over an F16 cache, for any number of tokens.
//
// A token's result depends neither on its batch nor on the order of the cache's cells, which side
// branches shuffle. Scores are summed along a head, where the order is fixed. Sums over cells are
// exact, because every term is first rounded to one grid.

#include <math.h>

#include "kernel.h"

// An item of work has up to so many queries and key heads, and reads the cells a chunk at a time.
enum { QUERIES = 48, KEY_HEADS = 4, CHUNK = 16 };
// The queries in a tile of scores and in a tile of sums, and the vectors in a tile of sums.
enum { DOT_TILE = REGISTERS / 8, SUM_TILE = REGISTERS == 32 ? 6 : 3, VECTORS = 4 };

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
    float *query, *weights, *sums;
    int16_t *peaks;  // The size of each cell's largest value. Queries of one key head share it.
    float origin, total;
} Query;

// Queries of one sequence, those of one key head side by side, and the cells that any of them sees.
typedef struct {
    const Job *job;
    int64_t slice, first, end;
    int count;
    Query queries[QUERIES];
    const char *keys[2 * CHUNK], *values[2 * CHUNK];  // The cells of this chunk, and of the next.
} Item;

INLINE Floats mask_at(const Job *job, const Query *query, int64_t cell) {
    return job->mask->type == GGML_TYPE_F16 ? load_halves(query->mask + 2 * cell)
                                            : load_floats(query->mask + 4 * cell);
}

INLINE bool hides_chunk(const Job *job, const Query *query, int64_t cell) {
    Ints seen = {0};
    UNROLLED for (int v = 0; v < CHUNK / LANES; v++)
        seen |= mask_at(job, query, cell + v * LANES) > -INFINITY;
    return !largest_lane(-seen);
}

INLINE const char *stream_of(const Item *item, const struct ggml_tensor *cache) {
    return at(cache, 0, 0, item->slice / (item->job->q->ne[3] / cache->ne[3]));
}

// Where a chunk's cells lie, and the next one's. With `rows`, each sequence has its own list.
static void find_cells(const Item *item, const struct ggml_tensor *cache, int64_t first,
                       const char **cells) {
    const int32_t *rows = item->job->rows ? at(item->job->rows, item->slice, 0, 0) : NULL;
    const char *stream = stream_of(item, cache);
    const int64_t stride = cache->nb[1];
    for (int i = 0; i < CHUNK; i++)
        cells[i] = stream + (rows ? greatest(rows[first + i], 0) : first + i) * stride;
}

// For each of `count` vectors, its dot products with LANES runs of float16, which start `offset`
// bytes on. Every lane's sum starts at the vector's origin, if it has one.
INLINE void dot_tile(int count, const float *const *vectors, const float *origins,
                     const char *const *runs, int64_t offset, int64_t length, Floats *out) {
    const int across = least(8, REGISTERS / 2 / count);
    Floats sums[DOT_TILE][LANES];
    UNROLLED for (int first = 0; first < LANES; first += across) {
        Floats some[DOT_TILE][8];
        UNROLLED for (int n = 0; n < count; n++)
            UNROLLED for (int r = 0; r < across; r++) some[n][r] = splat(origins ? origins[n] : 0);
        int64_t i = 0;
        ROLLED do {
            UNROLLED for (int r = 0; r < across; r++) {
                Floats run = load_halves(runs[first + r] + offset + 2 * i);
                UNROLLED for (int n = 0; n < count; n++)
                    some[n][r] = multiply_add(load_floats(vectors[n] + i), run, some[n][r]);
            }
        } while ((i += LANES) < length);
        UNROLLED for (int n = 0; n < count; n++)
            UNROLLED for (int r = 0; r < across; r++)
                sums[n][first + r] = origins ? some[n][r] - origins[n] : some[n][r];
    }
    UNROLLED for (int n = 0; n < count; n++) out[n] = sum_each(sums[n]);
}

INLINE void dots(int count, const float *const *vectors, const float *origins,
                 const char *const *runs, int64_t offset, int64_t length, Floats *out) {
#define TILES(size) for (; n + size <= count; n += size) \
    dot_tile(size, vectors + n, origins ? origins + n : NULL, runs, offset, length, out + n);
    int n = 0;
    TILES(DOT_TILE) TILES(2) TILES(1)
#undef TILES
}

// Each key head's turn fetches a share of the next chunk's cells, for all of the item's heads.
// Memory gives such long runs faster than one head of each cell.
INLINE void prefetch(const Item *item, const char *const *cells, int64_t kv_head,
                     int64_t head_bytes) {
    const int lowest = item->queries->kv_head, turn = kv_head - lowest;
    const int heads = item->queries[item->count - 1].kv_head + 1 - lowest;
    for (int cell = CHUNK * turn / heads; cell < CHUNK * (turn + 1) / heads; cell++)
        for (int64_t byte = lowest * head_bytes; byte < (lowest + heads) * head_bytes; byte += 64)
            __builtin_prefetch(cells[CHUNK + cell] + byte);
}

static void score_chunk(const Item *item, const Query *queries, int count, int64_t first) {
    const struct ggml_tensor *k = item->job->k, *v = item->job->v;
    const float *vectors[QUERIES];
    Floats scores[QUERIES];
    const int64_t head = queries->kv_head;
    prefetch(item, item->keys, head, k->nb[2]);
    for (int n = 0; n < count; n++) vectors[n] = queries[n].query;
    for (int cell = 0; cell < CHUNK; cell += LANES) {
        dots(count, vectors, NULL, item->keys + cell, head * k->nb[2], k->ne[0], scores);
        for (int n = 0; n < count; n++) store_floats(queries[n].weights + first + cell, scores[n]);
    }
    if (!item->job->settings.is_flash) return;
    prefetch(item, item->values, head, v->nb[2]);
    for (int cell = 0; cell < CHUNK; cell += 8)
        largest_halves(item->values + cell, head * v->nb[2], v->ne[0],
                       queries->peaks + first + cell);
}

static void find_transposed_peaks(const Item *item, const Query *query) {
    typedef int16_t Sizes __attribute__((vector_size(2 * CHUNK), aligned(2)));
    const struct ggml_tensor *v = item->job->v;
    const char *head = stream_of(item, v) + query->kv_head * v->nb[2];
    Sizes *peaks = (Sizes *)query->peaks;
    for (int64_t column = 0; column < v->ne[1]; column++) {
        const Sizes *run = (const Sizes *)(head + column * v->nb[1]);
        for (int64_t n = item->first / CHUNK; n < item->end / CHUNK; n++) {
            __builtin_prefetch((const char *)(run + n) + 2 * v->nb[1]);
            Sizes sizes = run[n] & INT16_MAX, stays = column ? peaks[n] > sizes : (Sizes){0};
            peaks[n] = (peaks[n] & stays) | (sizes & ~stays);
        }
    }
}

// Adds a chunk's values, by their weights, to `vectors` of the sums of `count` queries.
INLINE void sum_tile(int count, int vectors, const Query *queries, const char *const *cells,
                     int64_t offset, int64_t first, int64_t column) {
    Floats sums[SUM_TILE][VECTORS];
    UNROLLED for (int n = 0; n < count; n++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[n][v] = load_floats(queries[n].sums + column + v * LANES);
    for (int cell = 0; cell < CHUNK; cell++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            Floats values = load_halves(cells[cell] + offset + 2 * (column + v * LANES));
            UNROLLED for (int n = 0; n < count; n++) {
                Floats weight = splat(queries[n].weights[first + cell]);
                sums[n][v] = multiply_add(weight, values, sums[n][v]);
            }
        }
    UNROLLED for (int n = 0; n < count; n++)
        UNROLLED for (int v = 0; v < vectors; v++)
            store_floats(queries[n].sums + column + v * LANES, sums[n][v]);
}

INLINE void sum_tiles(int count, int vectors, const Query *queries, const char *const *cells,
                      int64_t offset, int64_t first, int64_t column) {
#define TILES(size) for (; n + size <= count; n += size) \
    sum_tile(size, vectors, queries + n, cells, offset, first, column);
    int n = 0;
    TILES(SUM_TILE) TILES(2) TILES(1)
#undef TILES
}

static void sum_chunk(const Item *item, const Query *queries, int count, int64_t first) {
    const int64_t offset = queries->kv_head * item->job->v->nb[2], width = item->job->width;
    int64_t column = 0;
    for (; column + VECTORS * LANES <= width; column += VECTORS * LANES)
        sum_tiles(count, VECTORS, queries, item->values, offset, first, column);
    for (; column < width; column += LANES)
        sum_tiles(count, 1, queries, item->values, offset, first, column);
}

// Without flash attention, the cache has one run of cells for each column of the values.
static void sum_transposed(const Item *item, const Query *queries, int count) {
    const struct ggml_tensor *v = item->job->v;
    const float *vectors[QUERIES];
    float origins[QUERIES];
    Floats sums[QUERIES];
    for (int n = 0; n < count; n++) {
        vectors[n] = queries[n].weights + item->first;
        origins[n] = queries[n].origin;
    }
    for (int64_t column = 0; column < v->ne[1]; column += LANES) {
        const char *runs[LANES];
        for (int r = 0; r < LANES; r++) runs[r] = stream_of(item, v) + (column + r) * v->nb[1];
        dots(count, vectors, origins, runs, queries->kv_head * v->nb[2] + 2 * item->first,
             item->end - item->first, sums);
        for (int n = 0; n < count; n++)
            store_floats(queries[n].sums + column, sums[n] + origins[n]);
    }
}

// How many queries from the n-th on share its key head.
INLINE int count_alike(const Item *item, int n) {
    int end = n + 1;
    while (end < item->count && item->queries[end].kv_head == item->queries[n].kv_head) end++;
    return end - n;
}

// Heads are the inner loop, since a cell holds all of them side by side.
INLINE void each_chunk(Item *item, void visit(const Item *, const Query *, int, int64_t)) {
    for (int64_t first = item->first - CHUNK; first < item->end; first += CHUNK) {
        memcpy(item->keys, item->keys + CHUNK, sizeof item->keys / 2);
        memcpy(item->values, item->values + CHUNK, sizeof item->values / 2);
        if (first + CHUNK < item->end) {
            find_cells(item, item->job->k, first + CHUNK, item->keys + CHUNK);
            find_cells(item, item->job->v, first + CHUNK, item->values + CHUNK);
        }
        for (int n = 0, count; first >= item->first && n < item->count; n += count)
            visit(item, item->queries + n, count = count_alike(item, n), first);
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
    UNROLLED for (int lane = 1; lane < LANES; lane++)
        largest = x[lane] > largest ? x[lane] : largest;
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
        Ints seen = (Ints)load_halves(query->peaks + cell) & (mask > -INFINITY);
        peaks = larger((Floats)seen, peaks);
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
    for (int64_t i = 0; i < job->width; i += LANES)
        store_floats(query->sums + i, splat(query->origin));
}

static void begin(const Job *job, int64_t number, int thread, Item *item) {
    const struct ggml_tensor *q = job->q, *mask = job->mask;
    const int64_t group = q->ne[2] / job->k->ne[2];
    const int64_t first = number % job->items_per_slice * job->queries_per_item;
    item->job = job;
    item->slice = number / job->items_per_slice;
    item->count = least(job->queries_per_item, q->ne[1] * q->ne[2] - first);
    item->first = job->cells;
    item->end = 0;
    float *free = (float *)(job->scratch + thread * job->thread_bytes);
    for (int n = 0; n < item->count; n++) {
        Query *query = item->queries + n;
        query->kv_head = (first + n) / group / q->ne[1];
        query->token = (first + n) / group % q->ne[1];
        query->head = query->kv_head * group + (first + n) % group;
        query->query = at(q, query->token, query->head, item->slice);
        query->mask = at(mask, query->token, query->head % mask->ne[2], item->slice % mask->ne[3]);
        query->sums = free;
        query->weights = query->sums + job->width;
        query->peaks = (int16_t *)(query->weights + job->cells);
        free = query->weights + 2 * job->cells + LANES;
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
    for (int n = 0, count; n < item.count; n += count) {
        count = count_alike(&item, n);
        if (!job->settings.is_flash) find_transposed_peaks(&item, item.queries + n);
        for (int i = n; i < n + count; i++) weigh(&item, item.queries + i);
        if (!job->settings.is_flash && item.first < item.end)
            sum_transposed(&item, item.queries + n, count);
    }
    if (job->settings.is_flash) each_chunk(&item, sum_chunk);
    for (const Query *query = item.queries; query < item.queries + item.count; query++) {
        int64_t row = job->settings.is_flash ? query->token * heads + query->head
                                             : query->head * tokens + query->token;
        float *out = (float *)job->out + (item.slice * tokens * heads + row) * job->width;
        const float share = 1 / query->total;
        for (int64_t i = 0; i < job->width; i += LANES)
            store_floats(out + i, (load_floats(query->sums + i) - query->origin) * share);
    }
}

// Without flash attention, the result waits in the scratch memory, before each thread's own.
static Job job_of(struct ggml_tensor *const *sources, Settings settings, int threads) {
    Job job = {sources[0], sources[1], sources[2], sources[3], sources[4], sources[5], settings};
    const int64_t queries = job.q->ne[1] * job.q->ne[2];
    job.cells = job.mask->ne[0];
    job.width = job.v->ne[settings.is_flash ? 0 : 1];
    job.queries_per_item = least(divide_up(queries * job.q->ne[3], threads), QUERIES);
    job.queries_per_item = least(job.queries_per_item, queries);
    job.queries_per_item = least(job.queries_per_item, queries / job.k->ne[2] * KEY_HEADS);
    job.items_per_slice = divide_up(queries, job.queries_per_item);
    job.thread_bytes = sizeof(float) * job.queries_per_item * (job.width + 2 * job.cells + LANES);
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
    if (!mask || ggml_is_empty(q) || q->type != GGML_TYPE_F32 || q->nb[0] != sizeof(float))
        return false;
    if (k->type != GGML_TYPE_F16 || v->type != GGML_TYPE_F16 || k->nb[0] != 2 || v->nb[0] != 2)
        return false;
    Job job = job_of(sources, settings, workspace->threads);
    if (k->ne[0] % 16 || job.width % 16 || job.cells % CHUNK || k->ne[2] != v->ne[2]) return false;
    if (!reserve(workspace, result_bytes(&job) + workspace->threads * job.thread_bytes))
        return false;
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
    struct ggml_tensor *sources[] = {
        first->src[1], first->src[0], values, softmax->src[1], softmax->src[2], NULL};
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
