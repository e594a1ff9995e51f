/* Runs a kernel over a batch: strides, broadcasting, tails, sums and threads. Nothing here touches Python.

   A kernel sees only dense columns of whole vectors. A column that is not dense in memory goes through a buffer, a
   block of rows at a time. So does the batch's tail, which gives every row the same instructions. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_AXES = 12, MOST_TRAILING_AXES = 4, LONGEST_BLOCK = 256, BUFFER_BYTES = 32768, MOST_CHUNKS = 256 };
enum { OPEN_ENDED = 1, COMPLEX = 2, ANY_WIDTH = 4, UNBATCHED = 8, SPARSE = 16 };

/* driver.py writes these three. */
typedef struct {
    int64_t flags, gradient_of, rank, shape[MOST_TRAILING_AXES];
} Port;
typedef struct {
    int64_t port, imaginary, index[MOST_TRAILING_AXES];
} Column;
typedef struct {
    int64_t kernel, width, lanes, scratch, cost, operands, results, reads, writes;
    Port ports[]; /* Operands, then results. After them lie the columns: those read, then those written. */
} Plan;

/* A tensor. Strides count bytes. `walk_*` are its batch axes, broadcast and merged, the innermost first. */
typedef struct {
    char *data;
    double number; /* Where `data` points if the operand is a plain number. */
    int width, is_complex, axes, walk_axes, is_sum;
    int64_t shape[MOST_AXES], stride[MOST_AXES], walk_shape[MOST_AXES], walk_stride[MOST_AXES];
} View;

typedef enum { DENSE, STRIDED, CONSTANT, SUMMED, DROPPED } Access;
typedef struct {
    const View *view;
    char *data;
    Access access;
    int64_t sum;
} Stream;
typedef struct {
    double total, lost;
} Sum;
typedef struct {
    const Plan *plan;
    Stream *streams;
    Sum *sums;
    int64_t rows, block, chunk, chunks, sum_count, shares, next_share, finished_shares;
    int all_dense;
} Job;
typedef void Kernel(int64_t vectors, char **columns, char *scratch);
typedef void Parallel(void (*body)(void *), void *data, unsigned threads, unsigned flags);

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t rounded_up(int64_t a, int64_t step) { return (a + step - 1) / step * step; }
static const Column *columns_of(const Plan *plan) {
    return (const Column *)(plan->ports + plan->operands + plan->results);
}

static void plan_walk(View *view, int own_axes, const int64_t *batch, int batch_axes) {
    int count = 0;
    for (int back = 1; back <= batch_axes; back++) {
        int64_t size = batch[batch_axes - back];
        int64_t stride = back <= own_axes && view->shape[own_axes - back] > 1 ? view->stride[own_axes - back] : 0;
        if (size == 1) continue;
        if (count && stride == view->walk_stride[count - 1] * view->walk_shape[count - 1]) {
            view->walk_shape[count - 1] *= size;
        } else {
            view->walk_shape[count] = size;
            view->walk_stride[count++] = stride;
        }
    }
    if (!count) view->walk_shape[0] = 1, view->walk_stride[count++] = 0;
    view->walk_axes = count;
}

#define COPY(To, From) \
    for (; count; count--, to += to_stride, from += from_stride) *(To *)to = (To)(*(const From *)from)

static void copy(char *to, int to_width, int64_t to_stride, const char *from, int from_width, int64_t from_stride,
                 int64_t count) {
    if (to_width == from_width && to_stride == to_width && from_stride == to_width) memcpy(to, from, count * to_width);
    else if (to_width == 8 && from_width == 8) _Pragma("GCC unroll 4") COPY(double, double);
    else if (to_width == 4 && from_width == 4) _Pragma("GCC unroll 4") COPY(float, float);
    else if (to_width == 8) COPY(double, float);
    else COPY(float, double);
}

/* Fills whole cache lines, so up to 63 bytes more than asked. */
static void fill(char *to, int width, const char *from, int from_width, int64_t count) {
    typedef double Doubles __attribute__((vector_size(64), may_alias));
    typedef float Floats __attribute__((vector_size(64), may_alias));
    double value = from_width == 8 ? *(const double *)from : *(const float *)from;
    Doubles line = value - (Doubles){0};
    if (width == 4) line = (Doubles)((float)value - (Floats){0});
    for (int64_t done = 0; done < count * width; done += 64) *(Doubles *)(to + done) = line;
}

static void gather(char *to, int width, const Stream *stream, int64_t row, int64_t count) {
    const View *view = stream->view;
    const int64_t *shape = view->walk_shape, *stride = view->walk_stride;
    const char *from = stream->data;
    int64_t index[MOST_AXES];
    int last = view->walk_axes - 1;
    for (int axis = 0; axis < last; row /= shape[axis++]) index[axis] = row % shape[axis];
    index[last] = row;
    for (int axis = 0; axis <= last; axis++) from += index[axis] * stride[axis];
    for (;;) {
        int64_t run = least(count, shape[0] - index[0]);
        copy(to, width, width, from, view->width, stride[0], run);
        if (!(count -= run)) return;
        to += run * width;
        from -= index[0] * stride[0];
        index[0] = 0;
        for (int axis = 1; from += stride[axis], ++index[axis] == shape[axis]; index[axis++] = 0)
            from -= shape[axis] * stride[axis];
    }
}

/* Knuth's two-sum keeps what each addition rounds away. */
static void add(Sum *sum, double term) {
    double total = sum->total + term, taken = total - sum->total;
    sum->lost += (sum->total - (total - taken)) + (term - taken);
    sum->total = total;
}

static double settled(Sum sum) { return __builtin_isfinite(sum.lost) ? sum.total + sum.lost : sum.total; }

static double block_sum(const char *from, int width, int64_t count) {
    typedef double Doubles __attribute__((vector_size(32), may_alias));
    typedef float Floats __attribute__((vector_size(16), may_alias));
    Doubles parts[4] = {{0}};
    int64_t row = 0;
    for (; row + 16 <= count; row += 16)
        _Pragma("GCC unroll 4") for (int k = 0; k < 4; k++)
            parts[k] += width == 8 ? ((const Doubles *)from)[row / 4 + k]
                                   : __builtin_convertvector(((const Floats *)from)[row / 4 + k], Doubles);
    Doubles all = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    double rest = 0;
    for (; row < count; row++) rest += width == 8 ? ((const double *)from)[row] : ((const float *)from)[row];
    return (all[0] + all[1]) + (all[2] + all[3]) + rest;
}

static int64_t buffer_bytes(const Job *job) { return rounded_up(job->block * job->plan->width, 64); }

static void run_block(const Job *job, int64_t row, int64_t count, char **columns, char *buffers, Sum *sums) {
    const Plan *plan = job->plan;
    int width = (int)plan->width;
    int64_t padding = -count & (plan->lanes - 1), all = plan->reads + plan->writes, bytes = buffer_bytes(job);
    for (int64_t k = 0; k < all; k++) {
        const Stream *stream = job->streams + k;
        int direct = stream->access == DENSE && !padding;
        char *column = columns[k] = direct ? stream->data + row * width : buffers + k * bytes;
        if (direct || k >= plan->reads || stream->access == CONSTANT) continue;
        gather(column, width, stream, row, count);
        /* The last row again: any other filler might send a maths function down its slow path. */
        if (padding) copy(column + count * width, width, width, column + (count - 1) * width, width, 0, padding);
    }
    ((Kernel *)(intptr_t)plan->kernel)((count + padding) / plan->lanes, columns, buffers + all * bytes);
    for (int64_t k = plan->reads; k < all; k++) {
        const Stream *stream = job->streams + k;
        if (stream->access == SUMMED) {
            add(sums + stream->sum, block_sum(columns[k], width, count));
        } else if (stream->access == STRIDED || (stream->access == DENSE && padding)) {
            int64_t stride = stream->view->walk_stride[0];
            copy(stream->data + row * stride, stream->view->width, stride, columns[k], width, width, count);
        }
    }
}

static void run_chunk(const Job *job, int64_t chunk, char **columns, char *buffers) {
    int64_t row = chunk * job->chunk, end = least(row + job->chunk, job->rows), lanes = job->plan->lanes;
    while (row < end) {
        int64_t count = job->all_dense ? end - row : least(job->block, end - row);
        if (count > lanes) count &= -lanes;
        run_block(job, row, count, columns, buffers, job->sums + chunk * job->sum_count);
        row += count;
    }
}

static int is_unbatched(const Plan *plan, int64_t column) {
    return plan->ports[columns_of(plan)[column].port].flags & UNBATCHED;
}

/* Each thread takes shares until none is left, so a smaller team than was asked for still does them all. */
static void run_shares(void *data) {
    Job *job = data;
    const Plan *plan = job->plan;
    int64_t all = plan->reads + plan->writes, bytes = buffer_bytes(job), share;
    char *memory = malloc(all * (sizeof(char *) + bytes) + (plan->scratch + 1) * 64);
    if (!memory) return;
    char *buffers = (char *)(((uintptr_t)memory + all * sizeof(char *) + 63) & ~(uintptr_t)63);
    for (int64_t k = 0; k < plan->reads; k++)
        if (job->streams[k].access == CONSTANT)
            fill(buffers + k * bytes, (int)plan->width, job->streams[k].data, job->streams[k].view->width,
                 is_unbatched(plan, k) ? 1 : job->block);
    while ((share = __atomic_fetch_add(&job->next_share, 1, __ATOMIC_RELAXED)) < job->shares) {
        int64_t end = (share + 1) * job->chunks / job->shares;
        for (int64_t chunk = share * job->chunks / job->shares; chunk < end; chunk++)
            run_chunk(job, chunk, (char **)memory, buffers);
        __atomic_fetch_add(&job->finished_shares, 1, __ATOMIC_RELAXED);
    }
    free(memory);
}

static Stream open_stream(const Plan *plan, const View *views, int64_t k) {
    static double zero;
    const Column *column = columns_of(plan) + k;
    const View *view = views + column->port;
    int64_t rank = plan->ports[column->port].rank;
    int is_read = k < plan->reads;
    if (column->imaginary && !view->is_complex) return (Stream){view, (char *)&zero, is_read ? CONSTANT : DROPPED, 0};
    Stream stream = {view, view->data + column->imaginary * view->width, STRIDED, 0};
    for (int axis = 0; axis < rank; axis++) stream.data += column->index[axis] * view->stride[view->axes - rank + axis];
    if (view->is_sum) stream.access = SUMMED;
    else if (view->walk_axes == 1 && !view->walk_stride[0] && is_read) stream.access = CONSTANT;
    else if (view->walk_axes == 1 && view->walk_stride[0] == plan->width && view->width == plan->width)
        stream.access = DENSE;
    return stream;
}

/* Gives 0 if memory ran out. Chunks do not depend on the number of threads, so neither do the sums. */
static int run(const Plan *plan, const View *views, int64_t rows, Parallel *parallel, int64_t threads) {
    int64_t all = plan->reads + plan->writes, buffered = 1;
    Job job = {.plan = plan, .streams = malloc((all + 1) * sizeof(Stream)), .rows = rows, .all_dense = 1};
    if (!job.streams) return 0;
    for (int64_t k = 0; k < all; k++) {
        Stream *stream = job.streams + k;
        *stream = open_stream(plan, views, k);
        if (stream->access == SUMMED) stream->sum = job.sum_count++;
        if (stream->access != DENSE && !is_unbatched(plan, k)) job.all_dense = 0, buffered++;
    }
    job.block = job.all_dense ? 16 : LONGEST_BLOCK;
    while (job.block > 16 && (job.block * buffered * plan->width > BUFFER_BYTES || job.block >= 2 * rows)) job.block /= 2;
    job.chunk = job.sum_count || threads > 1 ? rounded_up(rows / MOST_CHUNKS + 1, LONGEST_BLOCK) : rows;
    job.chunks = (rows + job.chunk - 1) / job.chunk;
    job.shares = least(threads, job.chunks);
    if (!job.sum_count || (job.sums = calloc(job.chunks * job.sum_count, sizeof(Sum)))) {
        /* The team keeps torch's size, since changing it would end and restart threads. */
        if (job.shares > 1) parallel(run_shares, &job, 0, 0);
        else run_shares(&job);
    }
    for (int64_t k = plan->reads; job.sums && k < all; k++) {
        const Stream *stream = job.streams + k;
        if (stream->access != SUMMED) continue;
        Sum sum = {0, 0};
        for (int64_t chunk = 0; chunk < job.chunks; chunk++) {
            Sum part = job.sums[chunk * job.sum_count + stream->sum];
            add(&sum, part.total);
            sum.lost += part.lost;
        }
        double total = settled(sum);
        copy(stream->data, stream->view->width, 0, (const char *)&total, 8, 0, 1);
    }
    free(job.sums);
    free(job.streams);
    return job.finished_shares == job.shares;
}
