/* Strided memory, and the copies between it and a kernel's dense columns. Nothing here touches Python. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_AXES = 12 };

/* A tensor or an array. Strides count bytes. `walk_*` are its batch axes, broadcast and merged, the innermost first. */
typedef struct {
    char *data;
    double number; /* Where `data` points if the operand is a plain number. */
    int width, is_complex, is_integer, axes, walk_axes, is_sum;
    int64_t shape[MOST_AXES], stride[MOST_AXES], walk_shape[MOST_AXES], walk_stride[MOST_AXES];
} View;

static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t rounded_up(int64_t a, int64_t step) { return (a + step - 1) / step * step; }
static int is_number(const View *view) { return view->data == (const char *)&view->number; }

static int64_t size_of(const View *view) {
    int64_t size = 1;
    for (int axis = 0; axis < view->axes; axis++) size *= view->shape[axis];
    return size;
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

static inline double number_at(const char *from, int width) { return width == 8 ? *(const double *)from : *(const float *)from; }

static inline double entry_at(const char *from, const View *view) {
    if (!view->is_integer) return number_at(from, view->width);
    return view->width == 8 ? (double)*(const int64_t *)from : *(const int32_t *)from;
}

static inline void put(char *to, int width, double value) {
    if (width == 8) *(double *)to = value;
    else *(float *)to = (float)value;
}

#define COPY(To, From) \
    for (; count; count--, to += to_stride, from += from_stride) *(To *)to = (To)(*(const From *)from)

/* Converts four dense numbers at a time, and leaves the rest. */
#define CONVERT(To, From) \
    for (; count >= 4; count -= 4, to += 4 * sizeof(To), from += 4 * sizeof(From)) { \
        typedef To Converted __attribute__((vector_size(4 * sizeof(To)), aligned(1), may_alias)); \
        typedef From Given __attribute__((vector_size(4 * sizeof(From)), aligned(1), may_alias)); \
        *(Converted *)to = __builtin_convertvector(*(const Given *)from, Converted); \
    }

static void copy(char *to, int to_width, int64_t to_stride, const char *from, int from_width, int64_t from_stride,
                 int64_t count) {
    int is_dense = to_stride == to_width && from_stride == from_width;
    if (is_dense && to_width > from_width) CONVERT(double, float)
    if (is_dense && to_width < from_width) CONVERT(float, double)
    if (is_dense && to_width == from_width) memcpy(to, from, count * to_width);
    else if (to_width == 8 && from_width == 8) _Pragma("GCC unroll 4") COPY(double, double);
    else if (to_width == 4 && from_width == 4) _Pragma("GCC unroll 4") COPY(float, float);
    else if (to_width == 8) COPY(double, float);
    else COPY(float, double);
}

static void copy_integers(char *to, int to_width, const char *from, int from_width, int64_t from_stride, int64_t count) {
    int64_t to_stride = to_width;
    if (to_width == 8 && from_width == 8) COPY(double, int64_t);
    else if (to_width == 8) COPY(double, int32_t);
    else if (from_width == 8) COPY(float, int64_t);
    else COPY(float, int32_t);
}

/* Fills whole cache lines, so up to 63 bytes more than asked. */
static inline void fill(char *to, int width, double value, int64_t count) {
    typedef double Doubles __attribute__((vector_size(32), may_alias));
    typedef float Floats __attribute__((vector_size(32), may_alias));
    Doubles half = value - (Doubles){0};
    if (width == 4) half = (Doubles)((float)value - (Floats){0});
    for (int64_t done = 0; done < count * width; done += 64) ((Doubles *)(to + done))[0] = ((Doubles *)(to + done))[1] = half;
}

/* `count` rows, from `row` on, of the entry of `view` that starts at `from`. */
static void gather(char *to, int width, const View *view, const char *from, int64_t row, int64_t count) {
    const int64_t *shape = view->walk_shape, *stride = view->walk_stride;
    int64_t index[MOST_AXES];
    int last = view->walk_axes - 1;
    for (int axis = 0; axis < last; row /= shape[axis++]) index[axis] = row % shape[axis];
    index[last] = row;
    for (int axis = 0; axis <= last; axis++) from += index[axis] * stride[axis];
    for (;;) {
        int64_t run = least(count, shape[0] - index[0]);
        if (view->is_integer) copy_integers(to, width, from, view->width, stride[0], run);
        else copy(to, width, width, from, view->width, stride[0], run);
        if (!(count -= run)) return;
        to += run * width;
        from -= index[0] * stride[0];
        index[0] = 0;
        for (int axis = 1; from += stride[axis], ++index[axis] == shape[axis]; index[axis++] = 0)
            from -= shape[axis] * stride[axis];
    }
}

#if defined __clang__ || __GNUC__ >= 12
#define SHUFFLE(Mask, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(Mask, a, b, ...) __builtin_shuffle(a, b, (Mask){__VA_ARGS__})
#endif

/* `to[i][j] = from[j][i]` for `lines` values of i and `length` of j, in tiles of four by four. */
#define TRANSPOSE(name, Real, Integer) \
    static void name(char *to, int64_t to_stride, const char *from, int64_t from_stride, int64_t lines, int64_t length) { \
        typedef Real Four __attribute__((vector_size(4 * sizeof(Real)), aligned(1), may_alias)); \
        typedef Integer Mask __attribute__((vector_size(4 * sizeof(Real)))); \
        int64_t i = 0; \
        for (; length >= 4 && i + 4 <= lines; i += 4) \
            for (int64_t next = 0; next < length; next += 4) { \
                /* The last tile overlaps the one before it. */ \
                int64_t j = least(next, length - 4); \
                const char *in = from + j * from_stride + i * sizeof(Real); \
                char *out = to + i * to_stride + j * sizeof(Real); \
                Four a = *(Four *)in, b = *(Four *)(in + from_stride); \
                Four c = *(Four *)(in + 2 * from_stride), d = *(Four *)(in + 3 * from_stride); \
                Four e = SHUFFLE(Mask, a, b, 0, 4, 2, 6), f = SHUFFLE(Mask, a, b, 1, 5, 3, 7); \
                Four g = SHUFFLE(Mask, c, d, 0, 4, 2, 6), h = SHUFFLE(Mask, c, d, 1, 5, 3, 7); \
                *(Four *)out = SHUFFLE(Mask, e, g, 0, 1, 4, 5); \
                *(Four *)(out + to_stride) = SHUFFLE(Mask, f, h, 0, 1, 4, 5); \
                *(Four *)(out + 2 * to_stride) = SHUFFLE(Mask, e, g, 2, 3, 6, 7); \
                *(Four *)(out + 3 * to_stride) = SHUFFLE(Mask, f, h, 2, 3, 6, 7); \
            } \
        if (lines - i > length) \
            for (int64_t j = 0; j < length; j++) \
                copy(to + i * to_stride + j * sizeof(Real), sizeof(Real), to_stride, \
                     from + j * from_stride + i * sizeof(Real), sizeof(Real), sizeof(Real), lines - i); \
        else \
            for (; i < lines; i++) \
                copy(to + i * to_stride, sizeof(Real), sizeof(Real), from + i * sizeof(Real), sizeof(Real), from_stride, length); \
    }
TRANSPOSE(transpose_doubles, double, int64_t)
TRANSPOSE(transpose_floats, float, int32_t)

typedef struct {
    double total, lost;
} Sum;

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
    for (; row < count; row++) rest += number_at(from + row * width, width);
    return (all[0] + all[1]) + (all[2] + all[3]) + rest;
}
