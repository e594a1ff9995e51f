/* Runs a kernel over a batch: strides, broadcasting, tails, sums, threads and Ctrl-C. It follows views.c.

   A kernel sees only dense columns of whole vectors. A column that is not dense in memory goes through a buffer, a
   block of rows at a time. So does the batch's tail, which gives every row the same instructions. */
#include <fenv.h>
#include <time.h>

enum { MOST_TRAILING_AXES = 4, LONGEST_BLOCK = 256, BUFFER_BYTES = 32768, MOST_CHUNKS = 256, STACK_BYTES = 40960 };
/* Work is rows times the plan's cost. This much takes some milliseconds. */
enum { LONG_WORK = 50000000, NANOSECONDS_BETWEEN_CHECKS = 50000000 };

/* __init__.py names these and writes the three structs. */
enum { OPEN_ENDED = 1, COMPLEX = 2, ANY_WIDTH = 4, UNBATCHED = 8, SPARSE = 16, GATHERED = 32 };
enum { OUT_OF_RANGE = 1, INVALID = 2, ALWAYS = 4 };
enum { ENTRY, TABLE, INDEX, ADDEND };
typedef struct {
    int64_t flags, gradient_of, rank, shape[MOST_TRAILING_AXES];
} Port;
typedef struct {
    /* `run` counts the columns, from this one on, that lie side by side if their tensor's last axis is dense. */
    int32_t port, imaginary, role, run, index[MOST_TRAILING_AXES];
} Column;
typedef struct {
    int64_t kernel, width, lanes, scratch, cost, operands, results, reads, writes;
    Port ports[]; /* Operands, then results. After them lie the columns: those read, then those written. */
} LaunchPlan;

/* What a kernel finds in a TABLE column. gathers.py reads it. */
typedef struct {
    const char *data;
    const int64_t *shape, *stride;
    int64_t width;
    int *missed;
} TableView;

/* `count` columns that are moved in one way. Only INTERLEAVED ones, the entries of each row side by side, are several. */
typedef enum { DENSE, STRIDED, INTERLEAVED, CONSTANT, SUMMED, SCATTERED, DROPPED } Access;
typedef struct {
    const View *view;
    char *data;
    Access access;
    int32_t first, count, sum;
} Stream;

typedef void Kernel(int64_t vectors, char **columns, char *scratch);
typedef void Parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);
typedef enum { FINISHED, NO_MEMORY, INTERRUPTED, BAD_INDEX } Outcome;
typedef struct {
    const LaunchPlan *plan;
    int64_t rows, threads;
    Parallel *parallel;
    /* Asked now and then, on the calling thread alone, whether to stop. */
    int (*wants_stop)(void *context);
    void *context;
    /* The rest is `run`'s own. */
    Stream *streams, *writes, *end;
    Sum *sums;
    int64_t block, span, chunk, chunks, sum_count, shares, next_share, finished_shares, checked_at;
    const void *caller; /* The calling thread's `&current_job`. */
    int stopped, missed, alarms;
} Job;

static __thread Job *current_job;
static __thread void *workspace;

/* Zeroed memory in which a kernel keeps things from row to row, on this thread and for this job; or NULL. */
void *symnet_workspace(size_t bytes) {
    if (!current_job || current_job->rows <= current_job->plan->lanes) return NULL;
    return workspace ? workspace : (workspace = calloc(1, bytes));
}

/* The `Alarm`s that this thread's floating-point status flags have raised since it last asked. */
static int take_alarms(void) {
#ifdef __x86_64__
    /* fenv.h would also do the x87 unit's flags, which takes longer than a small kernel. */
    unsigned status = __builtin_ia32_stmxcsr(), range = 0x18, invalid = 0x01;
    if (status & (range | invalid)) __builtin_ia32_ldmxcsr(status & ~(range | invalid));
#else
    int range = FE_OVERFLOW | FE_UNDERFLOW, invalid = FE_INVALID, status = fetestexcept(range | invalid);
    if (status) feclearexcept(status);
#endif
    return (status & range ? OUT_OF_RANGE : 0) | (status & invalid ? INVALID : 0);
}

static void note_alarms(Job *job) {
    int alarms = take_alarms();
    if (alarms) __atomic_fetch_or(&job->alarms, alarms, __ATOMIC_RELAXED);
}

/* Whether to give the running job up. Kernels with loops ask too. */
int symnet_interrupted(void) {
    Job *job = current_job;
    if (!job) return 0;
    if (!job->stopped && job->caller == &current_job) {
        struct timespec time;
        timespec_get(&time, TIME_UTC);
        int64_t now = time.tv_sec * 1000000000LL + time.tv_nsec;
        if (!job->checked_at) job->checked_at = now;
        if (llabs(now - job->checked_at) > NANOSECONDS_BETWEEN_CHECKS) {
            job->checked_at = now;
            /* Signal handlers may change the flags, which the running kernel has yet to judge. */
            int alarms = take_alarms();
            __atomic_store_n(&job->stopped, job->wants_stop(job->context), __ATOMIC_RELAXED);
            take_alarms();
            volatile double huge = 1e300, zero = 0;
            if (alarms & OUT_OF_RANGE) huge *= huge;
            if (alarms & INVALID) zero /= zero;
        }
    }
    return __atomic_load_n(&job->stopped, __ATOMIC_RELAXED);
}

static const Column *columns_of(const LaunchPlan *plan) {
    return (const Column *)(plan->ports + plan->operands + plan->results);
}

/* An odd number of cache lines, so that the buffers spread over the cache's sets. */
static int64_t buffer_bytes(const Job *job) { return rounded_up(job->block * job->plan->width, 64) | 64; }

static void read_block(const Job *job, int64_t row, int64_t count, int64_t padding, char **columns, char *buffers) {
    int width = (int)job->plan->width;
    int64_t bytes = buffer_bytes(job);
    for (const Stream *stream = job->streams; stream < job->writes; stream++) {
        char *buffer = buffers + stream->first * bytes;
        int64_t stride = stream->view->walk_stride[0];
        if (stream->access == CONSTANT) continue;
        if (stream->access == DENSE) columns[stream->first] = padding ? buffer : stream->data + row * width;
        if (stream->access == INTERLEAVED)
            (width == 8 ? transpose_doubles : transpose_floats)(buffer, bytes, stream->data + row * stride, stride, stream->count, count);
        else if (stream->access == STRIDED || padding) gather(buffer, width, stream->view, stream->data, row, count);
        /* The last row again: any other filler might send a maths function down its slow path. */
        for (int k = 0; padding && k < stream->count; k++, buffer += bytes)
            copy(buffer + count * width, width, width, buffer + (count - 1) * width, width, 0, padding);
    }
}

/* Adds each row's value to the entry of a table whose indices are in the columns before it. */
static void scatter(const Stream *stream, char *const *columns, int width, int64_t count) {
    const View *view = stream->view;
    for (int64_t row = 0; row < count; row++) {
        char *entry = stream->data;
        int axis = 0;
        for (; axis < view->axes; axis++) {
            double index = number_at(columns[stream->first - view->axes + axis] + row * width, width);
            if (!(index >= 0 && index < view->shape[axis])) break;
            entry += (int64_t)index * view->stride[axis];
        }
        if (axis < view->axes) continue;
        put(entry, view->width, number_at(entry, view->width) + number_at(columns[stream->first] + row * width, width));
    }
}

static void run_block(const Job *job, int64_t row, int64_t count, char **columns, char *buffers, Sum *sums) {
    const LaunchPlan *plan = job->plan;
    int width = (int)plan->width;
    int64_t padding = -count & (plan->lanes - 1), bytes = buffer_bytes(job);
    read_block(job, row, count, padding, columns, buffers);
    for (const Stream *stream = job->writes; stream < job->end; stream++)
        if (stream->access == DENSE)
            columns[stream->first] = padding ? buffers + stream->first * bytes : stream->data + row * width;
    ((Kernel *)(intptr_t)plan->kernel)((count + padding) / plan->lanes, columns, buffers + (plan->reads + plan->writes) * bytes);
    for (const Stream *stream = job->writes; stream < job->end; stream++) {
        const char *column = columns[stream->first];
        int64_t stride = stream->view->walk_stride[0];
        if (stream->access == INTERLEAVED)
            (width == 8 ? transpose_doubles : transpose_floats)(stream->data + row * stride, stride, column, bytes, count, stream->count);
        else if (stream->access == SUMMED) add(sums + stream->sum, block_sum(column, width, count));
        else if (stream->access == SCATTERED) scatter(stream, columns, width, count);
        else if (stream->access == STRIDED || (stream->access == DENSE && padding))
            copy(stream->data + row * stride, stream->view->width, stride, column, width, width, count);
    }
}

static int run_chunk(const Job *job, int64_t chunk, char **columns, char *buffers, int64_t *work) {
    int64_t row = chunk * job->chunk, end = least(row + job->chunk, job->rows), lanes = job->plan->lanes;
    while (row < end) {
        int64_t count = least(job->span, end - row);
        if (count > job->block) count &= -lanes;
        run_block(job, row, count, columns, buffers, job->sums + chunk * job->sum_count);
        row += count;
        if ((*work += count * job->plan->cost) >= LONG_WORK / 16 && (*work = 0, symnet_interrupted())) return 0;
        if (job->stopped) return 0;
    }
    return 1;
}

static void fill_constant(Job *job, const Stream *stream, char *buffer) {
    const LaunchPlan *plan = job->plan;
    const Column *column = columns_of(plan) + stream->first;
    const View *view = stream->view;
    int64_t count = plan->ports[column->port].flags & UNBATCHED ? 1 : job->block;
    if (column->role == TABLE) *(TableView *)buffer = (TableView){view->data, view->shape, view->stride, view->width, &job->missed};
    else fill(buffer, (int)plan->width, stream->data ? entry_at(stream->data, view) : 0, count);
}

/* Each thread takes shares until none is left, so a smaller team than was asked for still does them all. */
static void run_shares(void *data) {
    Job *job = data, *outer = current_job;
    const LaunchPlan *plan = job->plan;
    int64_t all = plan->reads + plan->writes, bytes = buffer_bytes(job), share, work = 0;
    int64_t needed = all * (sizeof(char *) + bytes) + (plan->scratch + 1) * 64;
    char *few[STACK_BYTES / sizeof(char *)], **columns = needed <= STACK_BYTES ? few : malloc(needed);
    if (!columns) return;
    take_alarms();
    char *buffers = (char *)(((uintptr_t)(columns + all) + 63) & ~(uintptr_t)63);
    for (int64_t k = 0; k < all; k++) columns[k] = buffers + k * bytes;
    for (const Stream *stream = job->streams; stream < job->writes; stream++)
        if (stream->access == CONSTANT) fill_constant(job, stream, columns[stream->first]);
    void *outer_workspace = workspace;
    current_job = job, workspace = NULL;
    while ((share = __atomic_fetch_add(&job->next_share, 1, __ATOMIC_RELAXED)) < job->shares) {
        int64_t chunk = share * job->chunks / job->shares, end = (share + 1) * job->chunks / job->shares;
        while (chunk < end && run_chunk(job, chunk, columns, buffers, &work)) chunk++;
        if (chunk < end) break;
        __atomic_fetch_add(&job->finished_shares, 1, __ATOMIC_RELAXED);
    }
    note_alarms(job);
    free(workspace);
    current_job = outer, workspace = outer_workspace;
    if (columns != few) free(columns);
}

static void open_stream(Job *job, const View *views, int32_t k, Stream *stream) {
    const LaunchPlan *plan = job->plan;
    const Column *column = columns_of(plan) + k;
    const View *view = views + column->port;
    int64_t rank = plan->ports[column->port].rank;
    int is_read = k < plan->reads;
    *stream = (Stream){view, view->data, is_read ? CONSTANT : DROPPED, k, 1};
    if (column->role == ADDEND) stream->access = SCATTERED;
    if (column->role != ENTRY) return;
    if (column->imaginary && !view->is_complex) {
        stream->data = NULL;
        return;
    }
    stream->data += column->imaginary * view->width;
    for (int axis = 0; axis < rank; axis++) stream->data += column->index[axis] * view->stride[view->axes - rank + axis];
    int is_plain = view->walk_axes == 1 && view->width == plan->width && !view->is_integer;
    int has_neighbours = column->run > 1 && view->stride[view->axes - 1] == plan->width && is_plain;
    if (view->is_sum && job->rows > 1) stream->access = SUMMED;
    else if (view->walk_axes == 1 && !view->walk_stride[0] && is_read) stream->access = CONSTANT;
    else if (has_neighbours) stream->access = INTERLEAVED, stream->count = column->run;
    else stream->access = is_plain && view->walk_stride[0] == plan->width ? DENSE : STRIDED;
    /* A table's entry may get a part of its gradient from a gather too. */
    if (!is_read && plan->ports[column->port].flags & GATHERED) stream->access = SUMMED, stream->count = 1;
}

/* Chunks do not depend on the number of threads, so neither do the sums. */
static void plan_job(Job *job, const View *views) {
    const LaunchPlan *plan = job->plan;
    int64_t all = plan->reads + plan->writes, buffered = 0, rows = job->rows;
    Stream *stream = job->streams;
    for (int32_t k = 0; k < all; k += stream++->count) {
        if (k == plan->reads) job->writes = stream;
        open_stream(job, views, k, stream);
        if (stream->access == SUMMED) stream->sum = (int32_t)job->sum_count++;
        if (stream->access == SCATTERED) job->threads = 1;
        if (stream->access != DENSE && !(plan->ports[columns_of(plan)[k].port].flags & UNBATCHED)) buffered += stream->count;
    }
    job->end = stream;
    if (!plan->writes) job->writes = stream;
    job->block = buffered ? LONGEST_BLOCK : 16;
    while (job->block > 16 && (job->block * buffered * plan->width > BUFFER_BYTES || job->block >= 2 * rows)) job->block /= 2;
    if (rows <= plan->lanes) job->block = plan->lanes;
    int is_long = (double)rows * plan->cost > LONG_WORK;
    job->span = buffered ? job->block : is_long ? rounded_up(LONG_WORK / plan->cost + 1, 16) : rows;
    job->chunk = rows, job->chunks = job->shares = 1;
    if (!job->sum_count && job->threads == 1) return;
    job->chunk = rounded_up(rows / MOST_CHUNKS + 1, plan->cost > LONG_WORK / 1000 ? 16 : LONGEST_BLOCK);
    job->chunks = (rows + job->chunk - 1) / job->chunk;
    /* In small shares, the calling thread stays at work, and so hears Ctrl-C, until nearly all is done. */
    job->shares = is_long && job->threads > 1 ? job->chunks : least(job->threads, job->chunks);
}

static void store_sums(const Job *job) {
    for (const Stream *stream = job->writes; stream < job->end; stream++) {
        if (stream->access != SUMMED) continue;
        int width = stream->view->width;
        int is_gathered = job->plan->ports[columns_of(job->plan)[stream->first].port].flags & GATHERED;
        Sum sum = {is_gathered ? number_at(stream->data, width) : 0, 0};
        for (int64_t chunk = 0; chunk < job->chunks; chunk++) {
            Sum part = job->sums[chunk * job->sum_count + stream->sum];
            add(&sum, part.total);
            sum.lost += part.lost;
        }
        put(stream->data, width, settled(sum));
    }
}

static Outcome run(Job *job, const View *views) {
    int64_t all = job->plan->reads + job->plan->writes;
    Stream few[128];
    if (!(job->streams = all <= 128 ? few : malloc(all * sizeof(Stream)))) return NO_MEMORY;
    plan_job(job, views);
    job->caller = &current_job;
    if (!job->sum_count || (job->sums = calloc(job->chunks * job->sum_count, sizeof(Sum)))) {
        /* The team keeps torch's size, since changing it would end and restart threads. */
        if (job->shares > 1) job->parallel(run_shares, job, 0, 0);
        else run_shares(job);
    }
    if (job->sums) store_sums(job), free(job->sums);
    if (job->streams != few) free(job->streams);
    return job->stopped ? INTERRUPTED : job->finished_shares < job->shares ? NO_MEMORY : job->missed ? BAD_INDEX : FINISHED;
}
